"""PagerDuty's Events API v2. An update is another trigger, which joins the open alert."""

from typing import Any

import msgspec

from ...store.records import timestamp
from ..links import is_link
from ..page import Page, Post
from ..settings import PagingSettings, ReceiverSettings

# The API allows 1,024 characters; counting bytes is safe however it counts them. A page's other
# fields are bounded, and stay far below the 512 KB that an event may have.
_MAX_SUMMARY = 1024


def post(page: Page, receiver: ReceiverSettings, _: PagingSettings, __: float) -> Post:
    assert receiver.routing_key is not None
    event: dict[str, Any] = {
        "routing_key": receiver.routing_key.get_secret_value(),
        "dedup_key": page.incident,
        "event_action": "resolve" if page.resolved_at else "trigger",
    }
    if not page.resolved_at:
        event |= _trigger(page)
    return Post(receiver.endpoint(), msgspec.json.encode(event))


def _trigger(page: Page) -> dict[str, Any]:
    # A phone call or a text message carries only the summary, so it includes the action, and the
    # host, without which replicas of one name would read alike.
    summary = f"{page.host}: {page.summary} {page.action}".encode()
    if len(summary) > _MAX_SUMMARY:
        summary = summary[: _MAX_SUMMARY - 3] + b"..."
    return {
        "client": "sglang-watchdog",
        "links": [{"href": url, "text": text} for text, url in page.links.items() if is_link(url)],
        "payload": {
            "summary": summary.decode(errors="ignore"),
            "source": page.host,
            "severity": page.severity,
            "timestamp": timestamp(page.opened_at),
            "component": page.engine,
            "class": page.kind,
            "custom_details": {
                "summary": page.summary,  # An alert's title stays as it first was.
                "reason": page.reason,
                "reason_code": page.reason_code,
                "action": page.action,
                "next_step": page.next_step,
                "figures": page.figures,
                "labels": page.labels,
                "runbook": page.runbook,
            },
        },
    }
