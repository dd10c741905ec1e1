"""Keeps repair's retries to a share of recent requests. No I/O; the time is passed in."""

from ...common.window import Window


class RetryBudget:
    def __init__(self) -> None:
        self._retried = Window(60.0, buckets=60)

    def note_request(self, now: float) -> None:
        self._retried.add(now, bad=0)

    def spend(self, now: float, share: float, floor: int) -> bool:
        """Uses up one retry and returns True, if the budget of the last minute allows it."""
        retried = self._retried.rate(now)
        if retried.bad + 1 > max(floor, share * retried.total):
            return False
        self._retried.add(now, bad=1, total=0)
        return True
