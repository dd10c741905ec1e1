"""Decides when a fault that hits a share of the work has ended. The time is passed in."""

import math

from .rate import Rate
from .statistics import interval

_FALSE_CURE = 1e-6
"""The chance of ending a fault that goes on. It is small because the test is repeated so often."""
_REMEMBERED_BAD = 30
"""The fault's share is estimated from about this many of its latest bad cases."""
_MOST_CREDIT = 10.0
"""This many bad cases beyond the calm share end a lull, however long it has lasted."""
_IDLE_AFTER = 10.0
_RELAPSE_WITHIN, _LONGEST_LULL = 900.0, 1800.0


class Cure:
    """Give it all work that could show the fault, whether or not a fault is known.

    A lull is a run of work whose bad share is below `calm`. It shows a cure once the fault, at its
    own share, could not have given it, and it has lasted twice as long as any lull that the fault
    came back from. Idle time does not count towards that.
    """

    def __init__(self) -> None:
        self.lull = Rate()
        self._fault = (0.0, 0.0)
        """The bad and total counts from before the lull, scaled down to `_REMEMBERED_BAD`."""
        self._credit = 0.0
        """How many more bad cases the lull can take."""
        self._lull_seconds = self._longest_lull = self._lull_began = 0.0
        self._added_at = self._ended_at = -math.inf

    def begin(self, now: float, fault: Rate) -> None:
        """A fault has been found in these counts."""
        is_relapse = now - self._ended_at < _RELAPSE_WITHIN
        self._longest_lull = max(self._longest_lull, self._lull_seconds) if is_relapse else 0.0
        self._ended_at = -math.inf
        self._begin_lull(now, fault.bad, fault.total)

    def add(self, now: float, work: Rate, calm: float) -> None:
        if not work.total:
            return
        if self._added_at > -math.inf:
            self._lull_seconds += min(now - self._added_at, _IDLE_AFTER)
        self._added_at = now
        self.lull += work
        self._credit = min(self._credit + calm * work.total - work.bad, _MOST_CREDIT)
        if self._credit < 0:
            self._longest_lull = max(self._longest_lull, self._lull_seconds)
            self._begin_lull(now, self._fault[0] + self.lull.bad, self._fault[1] + self.lull.total)

    def try_to_end(self, now: float, threshold: float, hold: float) -> bool:
        """End the fault if a lull of at least `hold` seconds shows that it is gone.

        The fault's share is taken to be `threshold`, unless it is surely more.
        """
        too_short = self._lull_seconds < 2 * min(self._longest_lull, _LONGEST_LULL)
        if too_short or now - self._lull_began < hold:
            return False
        at_least, _ = interval(round(self._fault[0]), round(self._fault[1]), 0.99)
        clean = Rate(self.lull.total - self.lull.bad, self.lull.total)
        if not clean.exceeds(1 - max(at_least, threshold), 1 - 2 * _FALSE_CURE):
            return False
        self._ended_at = now
        return True

    def _begin_lull(self, now: float, bad: float, total: float) -> None:
        weight = min(1.0, _REMEMBERED_BAD / max(bad, 1))
        self._fault = bad * weight, total * weight
        self.lull = Rate()
        self._credit, self._lull_seconds, self._lull_began = 0.0, 0.0, now
