"""The content of a page, before it is put in a receiver's format."""

import shlex
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ..store.records import Figures, Incident, IncidentKind, Severity
from .links import incident_url, runbook_url
from .settings import PagingSettings

TEST = "test"
_MAX_COVERED = 4

_NEXT_STEPS = {
    IncidentKind.WEDGE: "If no resolve follows, kill and restart the engine. "
    "For the evidence: {report}",
    IncidentKind.DOWN: "If no resolve follows, read the engine's log and start it. "
    "For more: {report}",
    IncidentKind.LEAK_SPIKE: "See a bad response, its likely cause and what to try: {report}",
    IncidentKind.CORRUPTION: "Clients may be getting wrong answers that look correct. {stop}"
    "For who was exposed: {affected}\nFor the evidence and what to try: {report}",
    IncidentKind.DEGRADED: "It is not restarted. Read its log, and move traffic if you can. "
    "For more: {report}",
    IncidentKind.PAUSED: "Find out who paused it, and resume it or move the traffic. "
    "For more: {report}",
    IncidentKind.GAVE_UP: "Restarts have stopped. Find the cause, then restart by hand. "
    "For more: {report}",
}


class Page(Struct, frozen=True, kw_only=True):
    """Pages are stored in the outbox, so never rename a field, and give a new one a default."""

    incident: str
    kind: str
    status: Literal["firing", "resolved"]
    severity: Severity
    engine: str
    host: str
    reason: str
    reason_code: str
    summary: str
    action: str
    next_step: str
    figures: Figures
    labels: dict[str, str]
    runbook: str
    status_url: str | None
    opened_at: float
    resolved_at: float | None = None
    resolution: str | None = None
    related: list[str] = []
    """The ids of the other incidents that it covers."""
    update: int = 0
    """For an update of a firing page its number, from 1."""
    updated_at: float | None = None
    incident_url: str | None = None

    @property
    def links(self) -> dict[str, str]:
        """Each address by its title, the most useful first."""
        own = {"Incident": self.incident_url, "Status page": self.status_url}
        return {title: url for title, url in (own | {"Runbook": self.runbook}).items() if url}

    @property
    def at(self) -> float:
        return self.resolved_at or self.updated_at or self.opened_at

    @property
    def key(self) -> str:
        """Unique among the pages of its incident."""
        return f"update-{self.update}" if self.update else self.status

    @property
    def stage(self) -> str:
        """`firing`, `updated` or `resolved`."""
        return "updated" if self.update else self.status


@dataclass(frozen=True, slots=True)
class Post:
    """A page in one service's format. Every part of it may hold a secret."""

    url: str = field(repr=False)
    body: bytes = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)


def next_step(incident: Incident, state_dir: Path, admin: str) -> str:
    """Its commands work as they are on the watchdog's host, without a config file."""

    def command(*words: str) -> str:
        return shlex.join(["sglang-watchdog", *words])

    state, stop = ("--state-dir", str(state_dir)), ""
    if incident.kind is IncidentKind.CORRUPTION and incident.reason_code == "cache":
        where = ("--engine", incident.engine, *(("--admin", admin) if admin else ()))
        stop = f"To stop the damage: {command('remedy', 'bypass_cache', *where)}\n"
    return _NEXT_STEPS[incident.kind].format(
        report=command("report", incident.id, *state),
        affected=command("affected", incident.id, *state),
        stop=stop,
    )


def page_for(
    incident: Incident,
    sharing: Sequence[Incident],
    settings: PagingSettings,
    state_dir: Path,
    admin: str = "",
) -> Page:
    """`sharing` are all the incidents with the same fault, oldest first, including `incident`.

    The page covers them all, and fires until the last has ended. The fields by which a receiver
    identifies it (id, kind, severity and engine) are those of `incident`, and never change.
    """
    latest = {(each.kind, each.engine): each for each in sharing}.values()
    covered = sorted(latest, key=lambda each: each.kind is not IncidentKind.CORRUPTION)[
        :_MAX_COVERED
    ]
    ends = [each.resolved_at for each in sharing if each.resolved_at is not None]
    is_over = len(ends) == len(sharing)
    cause = covered[0]
    ended = [each.resolution for each in covered if each.resolution]
    acted = [each for each in covered if each.remedies] or covered[-1:]
    return Page(
        incident=incident.id,
        kind=incident.kind.value,
        status="resolved" if is_over else "firing",
        severity=incident.severity,
        engine=incident.engine,
        host=socket.gethostname(),
        reason=incident.reason,
        reason_code=incident.reason_code,
        summary=" ".join([each.summary for each in covered] + ([] if is_over else ended)),
        action=" ".join(dict.fromkeys(each.action for each in acted)),
        next_step=next_step(cause, state_dir, admin),
        figures={name: value for each in reversed(covered) for name, value in each.figures.items()},
        labels=settings.labels,
        runbook=f"{runbook_url(settings)}#{cause.kind}",
        status_url=settings.status_url,
        incident_url=incident_url(settings, incident.id),
        opened_at=incident.opened_at,
        resolved_at=max(ends) if is_over else None,
        resolution=" ".join(ended) if is_over else None,
        related=[each.id for each in covered if each is not incident],
    )
