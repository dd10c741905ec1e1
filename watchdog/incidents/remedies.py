"""Keeps the action of a spike or a corruption: what is in force, and whether it worked. No I/O."""

from collections.abc import Sequence

from ..recovery.interfaces import EventKind
from ..store.records import Event

MAX_STEPS = 6
MAX_LENGTH = 900

REMEDY_EVENTS = (
    EventKind.REMEDY_APPLIED,
    EventKind.REMEDY_FAILED,
    EventKind.REMEDY_CHECKED,
    EventKind.CAP_LIFTED,
    EventKind.BYPASS_LIFTED,
)
_PASSING = (EventKind.WITHHELD, EventKind.RESTART_STARTED, EventKind.RESTART_DONE)
"""Whatever happens next makes these untrue."""
STEP_EVENTS = (
    *REMEDY_EVENTS,
    *_PASSING,
    EventKind.RESTART_FAILED,
    EventKind.RECOVERED,
    EventKind.GAVE_UP,
)


def with_step(steps: Sequence[Event], step: Event) -> list[Event]:
    """The steps that still hold, in order. For room, old checks go before remedies do."""
    kept = [each for each in steps if each.kind not in _PASSING]
    if kept and kept[-1].kind == step.kind == EventKind.REMEDY_CHECKED:
        kept.pop()
    while kept and (len(kept) >= MAX_STEPS or len(action_of([*kept, step])) > MAX_LENGTH):
        checks = (each for each in kept if each.kind == EventKind.REMEDY_CHECKED)
        kept.remove(next(checks, kept[0]))
    return [*kept, step]


def action_of(steps: Sequence[Event]) -> str:
    return " ".join(step.text for step in steps)
