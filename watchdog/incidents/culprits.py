"""Names in an outage the request that caused it, and reads that back after a restart."""

import time
from collections.abc import Iterator, Sequence

from ..common.culprits import REFUSE_FOR, Culprit, RequestLabel
from ..common.durations import describe_duration
from ..store.records import Incident, IncidentKind
from .ledger import Ledger


def name_culprit(ledger: Ledger, engines: Sequence[str], relay: str, request: RequestLabel) -> None:
    """`engines` are the one whose `relay` has found it, and those behind that."""
    if not (incident := _latest_outage(ledger, engines)):
        return
    known_as = f", X-Request-Id {request.request_id}" if request.request_id else ""
    told = (
        f"One request was at the engine in this failure and the one before, and is refused for "
        f"{describe_duration(REFUSE_FOR)}: fingerprint {request.fingerprint}, {request.path}, "
        f"{request.size:,} bytes{known_as}."
    )
    incident.figures |= {
        "culprit": request.fingerprint,
        "culprit_relay": relay,
        "culprit_route": request.path,
        "culprit_bytes": request.size,
        "culprit_found_at": round(time.time()),
        **({"culprit_request_id": request.request_id} if request.request_id else {}),
    }
    ledger.add_to_summary(incident, told)


def stored_culprits(ledger: Ledger, relay: str) -> Iterator[Culprit]:
    for figures in (incident.figures for incident in ledger.recent()):
        if figures.get("culprit_relay") == relay:
            age = max(time.time() - float(figures["culprit_found_at"] or 0), 0.0)
            request = RequestLabel(
                str(figures["culprit"]),
                str(figures["culprit_route"]),
                int(figures["culprit_bytes"] or 0),
                str(figures.get("culprit_request_id", "")),
            )
            if age < REFUSE_FOR:
                yield Culprit(request, time.monotonic() + REFUSE_FOR - age)


def _latest_outage(ledger: Ledger, engines: Sequence[str]) -> Incident | None:
    """A failure of the fallback has no incident, so it is told with the engine's own."""
    kinds = IncidentKind.WEDGE, IncidentKind.DOWN
    since = time.time() - REFUSE_FOR
    outages = [
        incident
        for incident in ledger.recent()
        if incident.engine in engines and incident.kind in kinds
        if (incident.resolved_at or since) >= since
    ]
    return min(outages, key=lambda incident: incident.resolved_at is not None, default=None)
