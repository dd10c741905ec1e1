"""A test page for every receiver."""

import asyncio
import socket
import time

from msgspec.structs import replace

from ..store.records import Severity, new_id
from .delivery import deliver, send_heartbeat
from .links import runbook_url
from .page import TEST, Page
from .settings import PagingSettings, ReceiverSettings


async def try_receivers(settings: PagingSettings, engine: str) -> dict[str, str | None]:
    """Send the page. Return each receiver's name with its problem, or None if it had none."""
    summary = "This is a test page from sglang-watchdog."
    page = Page(
        incident=new_id(TEST),
        kind=TEST,
        status="firing",
        severity=Severity.CRITICAL,  # The receiver then routes it like a real wedge.
        engine=engine,
        host=socket.gethostname(),
        reason=summary,
        reason_code=TEST,
        summary=summary,
        action="Nothing is wrong.",
        next_step="Nothing needs doing.",
        figures={},
        labels=settings.labels,
        runbook=runbook_url(settings),
        status_url=settings.status_url,
        opened_at=time.time(),
    )

    async def try_one(receiver: ReceiverSettings) -> str | None:
        if problem := (await deliver(page, receiver, settings)).problem:
            return problem
        if receiver.type == "alertmanager":
            return None  # Let it expire: an alert resolved within group_wait notifies nobody.
        resolved = replace(
            page, status="resolved", resolved_at=time.time(), resolution="The test is over."
        )
        return (await deliver(resolved, receiver, settings)).problem

    receivers = settings.named_receivers()
    results = await asyncio.gather(*map(try_one, receivers.values()))
    problems = dict(zip(receivers, results, strict=True))
    if settings.heartbeat_url:
        problems["heartbeat URL"] = (await send_heartbeat(settings)).problem
    return problems
