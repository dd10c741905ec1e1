"""Paces cancellations toward the engine, and notices storms. No I/O; the time is passed in."""

from collections import deque
from typing import Generic, TypeVar

from ...common.token_bucket import TokenBucket
from ...common.traffic import CancelStorm
from ..settings import RelaySettings

T = TypeVar("T")

BURST = 4
"""Cancellations that pass at once after a quiet period."""
TICK = 0.025
REMEMBERED = 4096
STORM_WINDOW = 1.0


class CancelPacer(Generic[T]):
    """A token bucket whose rate rises as far as `cancel_within` demands."""

    def __init__(self, settings: RelaySettings) -> None:
        self.settings = settings
        self.waiting: deque[tuple[float, T]] = deque()
        self._bucket = TokenBucket(BURST, 0.0)

    def add(self, item: T, now: float) -> None:
        self.waiting.append((now + self.settings.cancel_within, item))

    def due(self, now: float) -> list[T]:
        waiting, bucket = self.waiting, self._bucket
        rate = self.settings.cancel_rate
        if waiting:
            rate = max(rate, len(waiting) / max(waiting[0][0] - now, TICK))
        # The cap keeps a stalled event loop from saving up a burst.
        bucket.refill(now, rate=rate, capacity=max(BURST, 2 * rate * TICK))
        items = []
        while waiting and (bucket.tokens >= 1 or waiting[0][0] <= now):
            bucket.take(min(bucket.tokens, 1))  # One that is overdue leaves no debt.
            items.append(waiting.popleft()[1])
        return items


class CancelStormDetector:
    def __init__(self) -> None:
        self.times: deque[float] = deque(maxlen=REMEMBERED)
        self.last: CancelStorm | None = None

    def add(self, now: float, storm_size: int) -> bool:
        """Note a hang-up. True if it is the one that makes a new storm."""
        self.times.append(now)
        size = min(storm_size, REMEMBERED)
        if len(self.times) < size or now - self.times[-size] > STORM_WINDOW:
            return False
        if self.last and now - self.last.ended_at <= STORM_WINDOW:
            self.last = CancelStorm(self.last.began_at, now, self.last.cancelled + 1)
            return False
        self.last = CancelStorm(self.times[-size], now, size)
        return True
