"""Decides when a fault that hits a share of the work is shown to be gone. The time is passed in."""

import math

from .statistics import exceeds, interval

_FLUKE = 1e-6
"""The chance that a fault which goes on looks as sound as ends it. It gets many such chances."""
_REMEMBERED_BAD = 30
_MOST_CREDIT = 10.0
"""This many bad ones beyond the calm share are the fault again, however long it has been away."""
_IDLE_AFTER = 10.0
_RELAPSE_WITHIN, _LONGEST_LULL = 900.0, 1800.0


class Cure:
    """Give it all work that could show the fault, whether or not a fault is known.

    A lull is a run of work whose bad share is below `calm`. It shows a cure once the fault, at its
    own share, could not have given it, and it has lasted twice as long as any lull that the fault
    came back from. Idle time does not count towards that.
    """

    def __init__(self) -> None:
        self.bad = self.total = 0
        """The counts of the present lull."""
        self._fault = (0.0, 0.0)
        self._credit = self._lull = self._longest_lull = self._lull_began = 0.0
        self._added_at = self._shown_at = -math.inf

    def begin(self, now: float, bad: int, total: int) -> None:
        """A fault has been found in these counts."""
        is_relapse = now - self._shown_at < _RELAPSE_WITHIN
        self._longest_lull = max(self._longest_lull, self._lull) if is_relapse else 0.0
        self._shown_at = -math.inf
        self._restart(now, bad, max(bad, total))

    def add(self, now: float, bad: int, total: int, calm: float) -> None:
        if not total:
            return
        self._lull += min(now - self._added_at, _IDLE_AFTER) if self._added_at > -math.inf else 0
        self._added_at = now
        self.bad, self.total = self.bad + bad, self.total + total
        self._credit = min(self._credit + calm * total - bad, _MOST_CREDIT)
        if self._credit < 0:
            self._longest_lull = max(self._longest_lull, self._lull)
            self._restart(now, self._fault[0] + self.bad, self._fault[1] + self.total)

    def is_shown(self, now: float, threshold: float, hold: float) -> bool:
        """The fault's share is taken to be `threshold`, unless it is surely more."""
        if now - self._lull_began < hold or self._lull < 2 * min(self._longest_lull, _LONGEST_LULL):
            return False
        surely, _ = interval(round(self._fault[0]), round(self._fault[1]), 0.99)
        sound_share = 1 - max(surely, threshold)
        return exceeds(self.total - self.bad, self.total, sound_share, 1 - 2 * _FLUKE)

    def end(self, now: float) -> None:
        self._shown_at = now

    def _restart(self, now: float, bad: float, total: float) -> None:
        weight = min(1.0, _REMEMBERED_BAD / max(bad, 1))
        self._fault = bad * weight, total * weight
        self.bad = self.total = 0
        self._credit, self._lull, self._lull_began = 0.0, 0.0, now
