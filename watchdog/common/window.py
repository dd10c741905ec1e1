"""A sliding window of counts. The time is passed in."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from .rate import Rate

BUCKETS = 300


@dataclass(slots=True)
class TimeBucket:
    began_at: float
    ends_at: float
    bad: int = 0
    total: int = 0
    labels: dict[str, int] = field(default_factory=dict)


class Window:
    """Counts what was bad in the last `seconds`, to within one bucket. Adding takes fixed time."""

    def __init__(self, seconds: float, buckets: int = BUCKETS) -> None:
        self.seconds = seconds
        self._size = buckets
        self._buckets: deque[TimeBucket] = deque(maxlen=buckets + 1)

    def add(self, now: float, bad: int, total: int = 1, label: str | None = None) -> None:
        """`label` says in what way they were bad. There must be only a few different ones."""
        if not self._buckets or now >= self._buckets[-1].ends_at:
            self._buckets.append(TimeBucket(now, now + self.seconds / self._size))
        bucket = self._buckets[-1]
        bucket.bad += bad
        bucket.total += total
        if label:
            bucket.labels[label] = bucket.labels.get(label, 0) + bad

    def clear(self) -> None:
        self._buckets.clear()

    def buckets(self, now: float, since: float = -math.inf) -> list[TimeBucket]:
        """Oldest first. The bucket that `since` falls into is among them."""
        start = now - self.seconds
        return [each for each in self._buckets if each.began_at > start and each.ends_at > since]

    def rate(self, now: float, since: float = -math.inf) -> Rate:
        buckets = self.buckets(now, since)
        return Rate(sum(each.bad for each in buckets), sum(each.total for each in buckets))

    def labels(self, now: float, since: float = -math.inf) -> Counter[str]:
        counts: Counter[str] = Counter()
        for bucket in self.buckets(now, since):
            counts.update(bucket.labels)
        return counts
