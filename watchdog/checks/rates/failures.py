"""The share of requests that the engine fails."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ...common.cure import Cure
from ...common.statistics import exceeds

_WINDOWS = (60.0, 300.0)
"""The short one finds a sudden rise soon, and the long one finds it under light traffic."""
_MAX_COUNTS = 1024
_CONFIDENCE, _FEWEST_FAILED = 0.99, 5
_SHORTEST_SPAN = 10.0
"""One bad batch fails many requests at once. Only failures that go on are a state of the engine."""
_RESOLVE_TIME, _RESOLVE_REQUESTS, _RESOLVE_SHARE = 30.0, 50, 0.75


class Count(NamedTuple):
    at: float
    failed: int
    total: int


class Failing(NamedTuple):
    failed: int
    total: int
    since: float


class Failures:
    def __init__(self) -> None:
        self._counts: deque[Count] = deque(maxlen=_MAX_COUNTS)
        self.cure = Cure()

    def add(self, count: Count, threshold: float) -> None:
        if count.total:
            self._counts.append(count)
            self.cure.add(*count, _RESOLVE_SHARE * threshold)

    def clear(self) -> None:
        self._counts.clear()

    def share(self, now: float) -> float:
        failed, total = _sums(self._since(now - _WINDOWS[0]))
        return failed / total if total else 0.0

    def failing(self, threshold: float, now: float) -> Failing | None:
        for window in _WINDOWS:
            times = [count.at for count in self._since(now - window) if count.failed]
            if len(times) < 3 or times[-1] - times[0] < _SHORTEST_SPAN:
                continue
            # The requests before the first failure say nothing of the rise.
            failed, total = _sums(counts := self._since(times[0]))
            # The worst moment is left out of the test, for the same reason as a short span is.
            worst = max(counts, key=lambda count: count.failed)
            rest = failed - worst.failed, total - worst.total
            if failed >= _FEWEST_FAILED and exceeds(*rest, threshold, _CONFIDENCE):
                return Failing(failed, total, times[0])
        return None

    def recovered(self, threshold: float, now: float) -> bool:
        is_enough = self.cure.total >= _RESOLVE_REQUESTS
        return is_enough and self.cure.is_shown(now, threshold, _RESOLVE_TIME)

    def _since(self, start: float) -> list[Count]:
        return [count for count in self._counts if count.at >= start]


def _sums(counts: Iterable[Count]) -> tuple[int, int]:
    every = list(counts)
    return sum(count.failed for count in every), sum(count.total for count in every)
