"""Makes one attempt to reach a receiver, and says whether another is worthwhile."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

from ..common.address import is_loopback
from ..common.http import ConnectionFailure, HttpClient, HttpError, Response
from .page import Page, Post
from .receivers import alertmanager, pagerduty, slack, webhook
from .settings import PagingSettings, ReceiverSettings

MAX_RETRY_AFTER = 3600.0

FORMATS: dict[str, Callable[[Page, ReceiverSettings, PagingSettings, float], Post]] = {
    "webhook": webhook.post,
    "alertmanager": alertmanager.post,
    "pagerduty": pagerduty.post,
    "slack": slack.post,
}

# These statuses reject the request as it is, so it is useless to repeat it unchanged. Any other,
# even 401 or 404, may end when someone fixes the receiver.
_REJECTIONS = (400, 413, 422)
_BAD_SIGNATURE = (400, 401, 403)
_PLAIN_SECRET = "; a Standard Webhooks library needs a signing_secret that begins with whsec_"

# Slack and PagerDuty explain a refusal in a few words, such as `no_service` or `Invalid routing
# key`. Any other body is never shown, since it may repeat the URL or a header.
_EXPLANATION = re.compile(rb"[a-z]{2,12}(?:_[a-z]{2,12}){1,5}|Invalid routing key")


@dataclass(frozen=True, slots=True)
class DeliveryResult:
    problem: str | None = None
    """Why the attempt failed, or None if it succeeded. It never holds the URL."""
    status: int | None = None
    retry_after: float = 0.0

    @property
    def rejected(self) -> bool:
        return self.status in _REJECTIONS


async def deliver(
    page: Page, receiver: ReceiverSettings, settings: PagingSettings
) -> DeliveryResult:
    post = FORMATS[receiver.type](page, receiver, settings, time.time())
    own = {name: value.get_secret_value() for name, value in receiver.headers.items()}
    result = await _request("POST", post.url, post.body, own | post.headers, settings.timeout)
    if result.status in _BAD_SIGNATURE and receiver.has_plain_secret:
        return replace(result, problem=f"{result.problem}{_PLAIN_SECRET}")
    return result


async def send_heartbeat(settings: PagingSettings) -> DeliveryResult:
    assert settings.heartbeat_url is not None
    url = settings.heartbeat_url.get_secret_value()
    return await _request("GET", url, None, {}, settings.timeout)


def parse_retry_after(value: str, now: float) -> float:
    """Seconds to wait, from either form of the header; 0 when it cannot be read."""
    try:
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value.strip()):
            wait = float(value)
        else:
            wait = parsedate_to_datetime(value).timestamp() - now
    except (ValueError, OverflowError):
        return 0.0
    return min(max(wait, 0.0), MAX_RETRY_AFTER)


async def _request(
    method: str, url: str, body: bytes | None, headers: Mapping[str, str], timeout: float
) -> DeliveryResult:
    # A proxy from the environment cannot reach this host's loopback.
    use_proxy = not is_loopback(urlsplit(url).hostname or "")
    # Pages are rare, so each gets a new connection: a pooled one would only be stale.
    client = HttpClient({"User-Agent": "sglang-watchdog"}, use_proxy=use_proxy)
    try:
        async with (
            aclosing(client),
            client.stream(method, url, body, timeout=timeout, headers=headers) as response,
        ):
            accepted = 200 <= response.status < 300
            return DeliveryResult() if accepted else await _refusal(response, url)
    except HttpError as error:
        timed_out = error.failure is ConnectionFailure.SILENT
        return DeliveryResult(f"no answer within {timeout:g}s" if timed_out else str(error))


async def _refusal(response: Response, url: str) -> DeliveryResult:
    problem = f"HTTP {response.status}"
    if (response.content_length or 0) in range(1, 80):
        words = (await response.content.read(80)).strip()
        sent = url + str(list(response.request_info.headers.values()))
        if _EXPLANATION.fullmatch(words) and words.decode() not in sent:
            problem += f" ({words.decode()})"
    if 300 <= response.status < 400:
        problem += ", a redirect; give the final URL"
    wait = parse_retry_after(response.headers.get("Retry-After", ""), time.time())
    return DeliveryResult(problem, response.status, wait)
