"""Gets a capture's request: from its file, or else from the running watchdog's memory."""

import asyncio
import json
from contextlib import suppress

from msgspec.structs import replace

from ..common.errors import UserError
from ..store.reader import Store
from ..store.records import Capture, Incident
from .trials.workload import Workload, repeated_request

_TIME_LIMIT = 60.0
_KEEP = (
    "Use a newer capture while the watchdog runs, or start it with --keep-prompts, which writes "
    "the prompts of later bad responses to disk"
)


class PromptGone(UserError):
    """Says why a capture's request cannot be had, and what to do."""


def with_request(store: Store, incident: Incident | None, capture: Capture) -> Capture:
    """The capture with its request. For an incident, the first of its captures that has one."""
    others = (store.capture(each.id) for each in store.captures_of(incident)) if incident else ()
    gone, ask = "", True
    for each in filter(None, others if incident else [capture]):
        if each.request is not None:
            return each
        if each.held and ask:
            try:
                if (request := _ask_watchdog(store, f"captures/{each.id}")) is not None:
                    return replace(each, request=request)
            except PromptGone as error:
                gone, ask = str(error), False
    raise PromptGone(f"the prompt of {capture.id} is gone: {gone or _why(capture)}")


def wrong_turn(store: Store, incident: Incident) -> Workload | None:
    """A request of a corruption whose answer an audit showed to be wrong, if one is in memory."""
    with suppress(PromptGone, ValueError, LookupError):
        found = json.loads(_ask_watchdog(store, f"incidents/{incident.id}") or "")
        return repeated_request(incident.id, found["path"], json.dumps(found["request"]))
    return None


def _why(capture: Capture) -> str:
    if capture.held:
        return (
            "the watchdog no longer holds it in memory, since newer ones took its place or the "
            f"watchdog was restarted or upgraded. {_KEEP}"
        )
    if not capture.has_text:
        return "captures.keep_text was false. Turn that on, and use a later capture"
    return "its request was too large to keep. Use another capture"


def _ask_watchdog(store: Store, subject: str) -> str | None:
    from ..common.holder import read_holder
    from ..common.http import ConnectionFailure, HttpError, request

    if (holder := read_holder(store.state_dir)) is None:
        return None
    url = f"{holder.url}/api/{subject}/request"
    try:
        asked = request("GET", url, timeout=_TIME_LIMIT, token=holder.key, tls=holder.tls)
        reply = asyncio.run(asked)
    except HttpError as error:
        refused = error.failure is ConnectionFailure.REFUSED
        state = "is not running" if refused else f"cannot be asked ({error})"
        raise PromptGone(
            f"it was held only in memory, and the watchdog at {holder.url} {state}. {_KEEP}"
        ) from None
    return reply.body.decode(errors="replace") if reply.ok else None
