"""Chooses which changes of an engine's state are logged. No I/O; the time is passed in."""

from collections import Counter

from .assessment import OUT_STATES, Assessment, State
from .facts import NEVER

QUIET_FOR = 600.0


class StateLog:
    """A slow engine is `suspect` or `busy` for a moment again and again, which is no news.

    So `suspect`, and each reason for `busy`, is logged once in `QUIET_FOR`. The return to
    `healthy` is logged only after a line that said something else.
    """

    def __init__(self) -> None:
        self._last: State | None = None
        self._logged_at: dict[str, float] = {}
        self._skipped = Counter[str]()

    def admit(self, assessment: Assessment, now: float) -> int | None:
        """None if the change is not to be logged, or else how many like it have been left out."""
        state = assessment.state
        kind = assessment.reason if state is State.BUSY else state
        if state is State.HEALTHY and self._last is State.HEALTHY:
            return None
        passing = state in (State.SUSPECT, State.BUSY) and self._last not in OUT_STATES
        if passing and now - self._logged_at.get(kind, NEVER) < QUIET_FOR:
            self._skipped[kind] += 1
            return None
        self._last, self._logged_at[kind] = state, now
        return self._skipped.pop(kind, 0)
