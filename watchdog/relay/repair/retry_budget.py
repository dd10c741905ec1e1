"""Keeps repair's retries to a share of recent requests. No I/O; the time is passed in."""

from collections import deque
from dataclasses import dataclass

WINDOW = 60


@dataclass(slots=True)
class _Second:
    at: int
    requests: int = 0
    retries: int = 0


class RetryBudget:
    def __init__(self) -> None:
        self._seconds: deque[_Second] = deque(maxlen=WINDOW)

    def note_request(self, now: float) -> None:
        self._second(now).requests += 1

    def spend(self, now: float, share: float, floor: int) -> bool:
        """Uses up one retry and returns True, if the budget of the last minute allows it."""
        current = self._second(now)
        recent = [second for second in self._seconds if second.at > current.at - WINDOW]
        allowed = max(floor, share * sum(second.requests for second in recent))
        if sum(second.retries for second in recent) + 1 > allowed:
            return False
        current.retries += 1
        return True

    def _second(self, now: float) -> _Second:
        if not self._seconds or self._seconds[-1].at != int(now):
            self._seconds.append(_Second(int(now)))
        return self._seconds[-1]
