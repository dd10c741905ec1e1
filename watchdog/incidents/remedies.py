"""Tells on a spike or a corruption which remedies are in force, and whether they worked."""

import time
from collections.abc import Sequence
from itertools import islice

from ..recovery.interfaces import EventKind, RecoveryEvent
from ..store.records import Event, Incident, IncidentKind
from .joining import Joining
from .ledger import Ledger

MAX_STEPS = 6
MAX_LENGTH = 900

REMEDY_EVENTS = (
    EventKind.REMEDY_APPLIED,
    EventKind.REMEDY_FAILED,
    EventKind.REMEDY_CHECKED,
    EventKind.CAP_LIFTED,
    EventKind.BYPASS_LIFTED,
)
_TRANSIENT = (EventKind.WITHHELD, EventKind.RESTART_STARTED, EventKind.RESTART_DONE)
"""Whatever happens next makes these untrue."""
_STEPS = (
    *REMEDY_EVENTS,
    *_TRANSIENT,
    EventKind.RESTART_FAILED,
    EventKind.RECOVERED,
    EventKind.GAVE_UP,
)


def note_recovery(ledger: Ledger, joining: Joining, event: RecoveryEvent) -> None:
    for incident in _concerned_by(ledger, joining, event):
        ledger.note(incident, "recovery", f"{event.summary} {event.output}")
        if event.kind in _STEPS:
            step = Event(time.time(), str(event.kind), ledger.as_sentence(event.summary))
            before, incident.remedies = incident.action, _with_step(incident.remedies, step)
            ledger.set_action(incident, _action_of(incident.remedies))
            if incident.action != before:
                ledger.update(incident)


def _concerned_by(ledger: Ledger, joining: Joining, event: RecoveryEvent) -> list[Incident]:
    kinds = IncidentKind.LEAK_SPIKE, IncidentKind.CORRUPTION
    own = ledger.unresolved(event.engine, *kinds)
    if own or event.kind not in REMEDY_EVENTS:
        return own
    # A remedy may be applied at the router for a fault behind it, or the other way round.
    near = (*joining.serving(event.engine), *joining.served_by(event.engine))
    if found := joining.open_on(near, *kinds):
        return found
    # A remedy outlasts its incident, whose report should still say how it ended.
    treated = (each for each in ledger.recent() if each.remedies and each.engine in near)
    return [] if event.kind is EventKind.REMEDY_APPLIED else list(islice(treated, 1))


def _with_step(steps: Sequence[Event], step: Event) -> list[Event]:
    """The steps that still hold, in order. To make room, old checks are dropped first."""
    kept = [each for each in steps if each.kind not in _TRANSIENT]
    if kept and kept[-1].kind == step.kind == EventKind.REMEDY_CHECKED:
        kept.pop()
    while kept and (len(kept) >= MAX_STEPS or len(_action_of([*kept, step])) > MAX_LENGTH):
        checks = (each for each in kept if each.kind == EventKind.REMEDY_CHECKED)
        kept.remove(next(checks, kept[0]))
    return [*kept, step]


def _action_of(steps: Sequence[Event]) -> str:
    return " ".join(step.text for step in steps)
