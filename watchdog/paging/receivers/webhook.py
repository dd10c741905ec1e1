"""The watchdog's own JSON, signed by the Standard Webhooks scheme when a secret is set."""

import base64
import hmac

import msgspec

from ...store.records import timestamp
from ..page import Page, Post
from ..settings import PagingSettings, ReceiverSettings


def post(page: Page, receiver: ReceiverSettings, _: PagingSettings, now: float) -> Post:
    body = msgspec.json.encode(
        {
            "id": page.incident,
            "kind": page.kind,
            "status": page.stage,
            "update": page.update,
            "related": page.related,
            "summary": page.resolution or page.summary,
            "severity": page.severity,
            "engine": page.engine,
            "host": page.host,
            "reason": page.reason,
            "reason_code": page.reason_code,
            "action": page.action,
            "next_step": None if page.resolved_at else page.next_step,
            "figures": page.figures,
            "labels": page.labels,
            "runbook": page.runbook,
            "status_url": page.status_url,
            "incident_url": page.incident_url,
            "opened_at": timestamp(page.opened_at),
            "resolved_at": page.resolved_at and timestamp(page.resolved_at),
        }
    )
    message_id, sent_at = f"{page.incident}-{page.key}", str(int(now))
    headers = {"webhook-id": message_id, "webhook-timestamp": sent_at}
    if (key := receiver.signing_key()) is not None:
        digest = hmac.digest(key, f"{message_id}.{sent_at}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
    return Post(receiver.endpoint(), body, headers)
