"""Keeps repair's retries to a share of recent requests. No I/O; the time is passed in."""

from ...common.window import Window


class RetryBudget:
    def __init__(self) -> None:
        self._retried = Window(60.0, buckets=60)

    def note_request(self, now: float) -> None:
        self._retried.add(now, bad=0)

    def allows(self, now: float, share: float, floor: int) -> bool:
        """Whether the budget of the last minute has room for one more retry."""
        retried = self._retried.rate(now)
        return retried.bad + 1 <= max(floor, share * retried.total)

    def spend(self, now: float) -> None:
        self._retried.add(now, bad=1, total=0)
