"""Decides whether the bad share of a window is too high. `common.cure` decides when that ends."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...common.rate import Rate
from ...common.window import TimeBucket, Window

CALM = 0.75
"""By default, a share must fall to this part of the threshold before its incident can end."""


class AlarmLimits(NamedTuple):
    threshold: float
    confidence: float = 0.99
    min_bad: int = 5
    burst_confidence: float = 0.99
    min_burst: int = 5
    min_span: float = 0.0
    """If set, the bad cases must go on for this long, and their worst moment does not count."""


class Rise(NamedTuple):
    rate: Rate
    began_at: float
    """When the first bad case that it counts came."""
    is_burst: bool


class RateAlarm:
    """Tests the whole window, and then its latest parts, the bursts.

    A burst shows a sudden rise long before a window full of clean traffic would.
    """

    def __init__(self, seconds: float) -> None:
        self.window = Window(seconds)
        self._has_new_bad = False
        self._bursts_since = -math.inf

    def add(self, now: float, bad: int, total: int = 1, label: str | None = None) -> None:
        self.window.add(now, bad, total, label)
        self._has_new_bad |= bad > 0

    def forget_bursts(self, now: float) -> None:
        self._bursts_since = now

    def judge(self, now: float, limits: AlarmLimits) -> Rise | None:
        """Only a new bad case can raise the alarm. Clean ones that leave the window cannot."""
        if not self._has_new_bad:
            return None
        self._has_new_bad = False
        if rise := _rise(self.window.buckets(now), limits, is_burst=False):
            return rise
        bursts = _bursts(self.window.buckets(now, self._bursts_since), limits.min_burst)
        return next(filter(None, (_rise(each, limits, is_burst=True) for each in bursts)), None)


def _bursts(buckets: Sequence[TimeBucket], min_burst: int) -> Iterator[Sequence[TimeBucket]]:
    """Ever longer runs of the latest buckets, each with twice as many bad cases."""
    bad, wanted = 0, min_burst
    for start in reversed(range(len(buckets))):
        bad += buckets[start].bad
        if bad >= wanted:
            yield buckets[start:]
            wanted = 2 * bad


def _rise(buckets: Sequence[TimeBucket], limits: AlarmLimits, *, is_burst: bool) -> Rise | None:
    with_bad = [each for each in buckets if each.bad]
    rate = tested = Rate(sum(each.bad for each in with_bad), sum(each.total for each in buckets))
    if rate.bad < limits.min_bad:
        return None
    if limits.min_span:
        if len(with_bad) < 3 or with_bad[-1].began_at - with_bad[0].began_at < limits.min_span:
            return None
        worst = max(with_bad, key=lambda each: each.bad)
        tested = Rate(rate.bad - worst.bad, rate.total - worst.total)
    confidence = limits.burst_confidence if is_burst else limits.confidence
    is_high = tested.exceeds(limits.threshold, confidence)
    return Rise(rate, with_bad[0].began_at, is_burst) if is_high else None
