"""Sends a generation request to an engine, and judges the answer as the relay would."""

from typing import Any, NamedTuple, Self

from ...common.http import HttpClient, HttpError
from ...inspection.settings import InspectionSettings
from ...judging.judgement import Judgement
from ...judging.observer import Judge
from ...wire.cache_salt import REPLAY_HEADER, SALT_HEADER, own_salt, with_fresh_salt
from ...wire.decoding import encode
from ...wire.routes import api_for


class Sent(NamedTuple):
    judgement: Judgement | None = None
    problem: str = ""
    """Why there is no verdict. It never quotes the engine's response."""


class Sender:
    def __init__(self, api_key: str | None, timeout: float, settings: InspectionSettings) -> None:
        self._api_key = api_key
        self._timeout = timeout
        self._judge = Judge(settings)
        # If the requests pass through a relay, it neither counts them in a spike nor repairs them.
        self._http = HttpClient(
            {"X-Watchdog-Replay": "1", "X-Watchdog-Repair": "off", REPLAY_HEADER.decode(): "1"}
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def send(
        self, upstream: str, path: str, request: dict[str, Any], *, salted: bool = False
    ) -> Sent:
        """A `salted` request asks to bypass the prefix cache. Its usage says whether it did."""
        api, url, body = api_for("POST", path), upstream + path, encode(request)
        assert api is not None
        headers = {}
        if salted:
            body = with_fresh_salt(body)
            headers[SALT_HEADER.decode()] = (own_salt(body) or b"").decode()
        try:
            async with self._http.stream(
                "POST", url, body, timeout=self._timeout, token=self._api_key, headers=headers
            ) as response:
                if response.status != 200:
                    hint = "; set SGLANG_WATCHDOG_API_KEY" if response.status in (401, 403) else ""
                    return Sent(problem=f"HTTP {response.status}{hint}")
                observer = self._judge.observer(api, body, response.content_type)
                async for data in response.content.iter_any():
                    observer.feed(data)
        except HttpError as error:
            return Sent(problem=str(error))
        judgement = observer.finish(complete=True)
        if not judgement.verdict:
            return Sent(problem=str(judgement.skipped).replace("_", " "))
        return Sent(judgement)
