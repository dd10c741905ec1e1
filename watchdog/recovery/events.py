"""What recovery reports, for incidents' timelines and for pages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class EventKind(StrEnum):
    WITHHELD = "withheld"
    """Nothing is done, or not yet: `details["reason"]` says why. Sent when the reason changes."""
    RESTART_STARTED = "restart_started"
    RESTART_DONE = "restart_done"
    """The action has ended well. The engine has yet to prove that it serves."""
    RESTART_FAILED = "restart_failed"
    """The action failed, hung or is missing, or it cured nothing."""
    RECOVERED = "recovered"
    """A canary completed after a restart."""
    GAVE_UP = "gave_up"
    GAVE_UP_ENDED = "gave_up_ended"
    """The engine serves again."""
    REMEDY_APPLIED = "remedy_applied"
    REMEDY_FAILED = "remedy_failed"
    CAP_LIFTED = "cap_lifted"
    PAUSED = "paused"
    RESUMED = "resumed"
    DRAINED = "drained"
    UNDRAINED = "undrained"
    HISTORY_UNSAVED = "history_unsaved"


@dataclass(frozen=True, slots=True)
class RecoveryEvent:
    engine: str
    kind: EventKind
    summary: str
    """One sentence, fit for a page: no key, no command arguments and no output of a hook."""
    at: float
    """Seconds since the epoch."""
    details: Mapping[str, str | int | float | bool] = field(default_factory=dict)
    """For the timeline only. `output` holds the last lines that a failed hook wrote."""
