"""Finds the responses that an incident touched."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..checks.cache.audit import AuditOutcome
from ..checks.cache.reads import Fault
from ..store import clients
from ..store.reader import Exposure, Selection, Store
from ..store.records import Incident, IncidentKind, ResponseRow, timestamp

_AFTERMATH = 3 * 3600.0
"""For how long a conversation is taken to read what a corruption has spoilt."""
_WRONG = tuple(outcome.value for outcome in AuditOutcome if outcome.is_wrong)
NO_CLIENT = "unnamed"


@dataclass(frozen=True, slots=True)
class Affected:
    incident: Incident
    exposure: Exposure
    by_client: dict[str, dict[str, int]]
    """Each client's counts of `exposed`, `bad`, `audited` and `wrong` responses."""

    def total(self, name: str) -> int:
        return sum(counts[name] for counts in self.by_client.values())

    @property
    def sentence(self) -> str:
        exposed, since = self.total("exposed"), timestamp(self.exposure.since)
        if not exposed:
            return f"No response since {since} is in the store. A request that got none has no row."
        found = (
            f"{exposed:,} responses since {since} were exposed, and {self.total('bad'):,} look bad."
        )
        audits = f"Audits showed {self.total('wrong'):,} of {self.total('audited'):,} to be wrong."
        if self.incident.kind is IncidentKind.CORRUPTION:
            return f"{found} {audits} Any of the others may be wrong too."
        return f"{found} {audits}" if self.total("audited") else found

    def to_json(self) -> dict[str, Any]:
        return {
            "incident": self.incident.id,
            "since": self.exposure.since,
            "sentence": self.sentence,
            "clients": [{"client": name, **counts} for name, counts in self.by_client.items()],
        }

    def responses(self, store: Store) -> Iterator[dict[str, Any]]:
        """By client. Those shown wrong come first, and then the oldest."""
        return map(_described, store.exposed(self.exposure))


def affected_by(store: Store, incident: Incident) -> Affected:
    exposure = _exposure(store, incident)
    by_client: dict[str, dict[str, int]] = defaultdict(
        lambda: dict.fromkeys(("exposed", "bad", "audited", "wrong"), 0)
    )
    for client, audit, bad, total in store.exposed_counts(exposure):
        counts = by_client[_name(client)]
        counts["exposed"] += total
        counts["bad"] += bad
        counts["audited"] += total * (audit not in (None, AuditOutcome.UNKNOWN))
        counts["wrong"] += total * (audit in _WRONG)
    return Affected(incident, exposure, dict(by_client))


def exposed_since(store: Store, incident: Incident) -> float:
    """A corruption may have begun long before its first wrong read."""
    if incident.kind is not IncidentKind.CORRUPTION:
        return incident.began_at
    if (unseen := incident.figures.get("unseen_seconds")) is not None:
        return incident.began_at - float(unseen)
    epoch = store.epoch_at(incident.engine, incident.began_at)
    return epoch.began_at if epoch else incident.began_at


def _exposure(store: Store, incident: Incident) -> Exposure:
    since, until = exposed_since(store, incident), incident.resolved_at or math.inf
    has_rows = next(store.responses(Selection(incident.engine, since)), None)
    engines = [incident.engine] if has_rows else store.routers_before(incident.engine)
    is_corruption = incident.kind is IncidentKind.CORRUPTION
    return Exposure(
        engines,
        since,
        until,
        margin=_AFTERMATH * is_corruption,
        wrong=_WRONG,
        only_cached=is_corruption and incident.reason_code == Fault.CACHE,
    )


def _name(client: int | None) -> str:
    return NO_CLIENT if client is None else clients.spelled(client)


def _described(row: ResponseRow) -> dict[str, Any]:
    fields = ("at", "engine", "response_id", "request_id", "trace_id", "verdict", "audit")
    described = {name: getattr(row, name) for name in fields}
    return described | {"client": _name(row.client), "shown_wrong": row.audit in _WRONG}
