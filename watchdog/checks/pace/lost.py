"""Finds the requests that an engine no longer has, from its schedulers' counts. No I/O.

A count says how many requests run, but not which. So it is compared afterwards with the requests
that have since shown, by their output, that they ran at that moment. If those account for all of
it, the silent ones were not there.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ...common.traffic import LONG_SILENCE, RankCount, Stay

_LONG_PREPARATION = 300.0
"""Takes the place of `LONG_SILENCE` for a request that may wait where it is not counted."""
_TOKENIZED_A_SECOND = 1 << 20
_IN_TRANSIT = 0.05
"""Seconds from the relay to a scheduler."""
_OUTPUT_LAGS = (0.05, 0.5)
"""Seconds from a scheduler to the relay. The first suits short requests, and the second a busy HTTP
server. Counts contradict one that is too short."""
_UNKNOWN_PREFILL = 1.0
_MAY_LINGER = 0.1
"""A request may still be counted for this long after its end."""
_MAX_READINGS, _LEAST_SPAN = 256, 5.0
_FEWEST_EMPTY, _FEWEST_BUSY = 4, 16
"""The readings that must agree. A busy one may do so by chance, if a request is in transit."""


class _EngineCount(NamedTuple):
    ranks: Sequence[RankCount]
    earliest: float
    latest: float
    running: int | None
    """None if there is a queue, from which requests go into a prefill that nothing counts."""
    served_sent_at: float
    """When the newest request had been sent that the engine had answered by then."""


class _Balance(NamedTuple):
    reading: _EngineCount
    unexplained: int
    """The running requests, less those that are known to have been among them."""


class Losses(NamedTuple):
    gone: Sequence[int] = ()
    """The places, among the open requests, of those that the engine does not have."""
    missing: int = 0
    """How many more are gone, while the counts do not show which."""
    in_doubt: bool = False
    """The counts do not cover the open requests, so more may yet be found."""


class LostFinder:
    def __init__(self) -> None:
        self._readings: deque[_EngineCount] = deque(maxlen=_MAX_READINGS)
        self._missing = 0

    def forget(self) -> None:
        self._readings.clear()
        self._missing = 0

    def add(self, ranks: Sequence[RankCount], served_sent_at: float) -> None:
        """It is a reading only if every rank has been counted anew."""
        earliest, latest = min(r.earliest for r in ranks), max(r.latest for r in ranks)
        last = self._readings[-1].latest if self._readings else -math.inf
        if all(rank.latest > last for rank in ranks) and earliest >= last:
            queued = any(rank.has_queue for rank in ranks)
            running = None if queued else sum(rank.running for rank in ranks)
            self._readings.append(_EngineCount(ranks, earliest, latest, running, served_sent_at))

    def judge(self, stays: Sequence[Stay], ended: Iterable[Stay]) -> Losses:
        if not self._readings:
            return Losses(in_doubt=True)
        everyone = [*stays, *ended]
        if not (self._missing or self._falls_short(everyone)):
            return Losses()  # This is the usual case, and the rest takes milliseconds.
        due, before = [_due_at(stay) for stay in stays], -math.inf
        for lag in _OUTPUT_LAGS:
            balances = self._balances(everyone, lag)
            agree = [balance.reading for balance in balances if not balance.unexplained]
            empty = [reading for reading in agree if not reading.running]
            before = max(before, _covered(empty, _FEWEST_EMPTY), _covered(agree, _FEWEST_BUSY))
        gone = [place for place, at in enumerate(due) if at < before]
        self._missing = max(max(_shortfalls(balances, sorted(due)), default=0) - len(gone), 0)
        return Losses(gone, self._missing, in_doubt=True)

    def _falls_short(self, stays: Iterable[Stay]) -> bool:
        """Whether the latest count is below the requests that were open then."""
        newest = self._readings[-1]
        since, until = newest.earliest - _IN_TRANSIT, newest.latest + _IN_TRANSIT
        were_open = sum(stay.sent_at < since and stay.ended_at > until for stay in stays)
        return sum(rank.running + rank.waiting for rank in newest.ranks) < were_open

    def _balances(self, stays: Sequence[Stay], lag: float) -> list[_Balance]:
        """One for each reading without a queue, as far back as they bear out the method."""
        readings = list(self._readings)
        earliest, latest = [r.earliest for r in readings], [r.latest for r in readings]
        past_prefill = _past_prefill(readings)
        surely, possibly = _Tally(len(readings)), _Tally(len(readings))
        for stay in stays:
            if stay.output and (stay.streamed or not stay.may_wait_unseen):
                first, last = stay.output
                if stay.streamed:
                    start = bisect_left(earliest, first)
                else:
                    start, last = bisect_left(past_prefill, _tokenized_at(stay)), first
                surely.add(start, bisect_right(latest, last - lag))
            if stay.ended_at < math.inf or stay.quiet_since > readings[-1].latest - LONG_SILENCE:
                end = bisect_right(earliest, stay.ended_at + _MAY_LINGER)
                possibly.add(bisect_left(latest, stay.sent_at), end)
        balances: list[_Balance] = []
        for reading, least, most in zip(readings, surely.sums(), possibly.sums(), strict=True):
            if reading.running is None:
                continue
            if reading.running < least:  # The counts miss requests that are alive.
                balances.clear()
                continue
            if reading.running > most:
                # It may have counted a silent one. Then the earlier readings took a request in
                # transit for one that ran, which cannot happen if none ran.
                balances = [b for b in balances if b.unexplained or not b.reading.running]
            balances.append(_Balance(reading, reading.running - least))
        return balances


class _Tally:
    """Counts how many ranges cover each index."""

    def __init__(self, size: int) -> None:
        self._changes = [0] * (size + 1)

    def add(self, start: int, end: int) -> None:
        if start < end:
            self._changes[start] += 1
            self._changes[end] -= 1

    def sums(self) -> Iterable[int]:
        return accumulate(self._changes[:-1])


def _tokenized_at(stay: Stay) -> float:
    return stay.sent_at + stay.size / _TOKENIZED_A_SECOND + _IN_TRANSIT


def _due_at(stay: Stay) -> float:
    """If the engine answers a request that is sent after this, it has had time for this one."""
    patience = _LONG_PREPARATION if stay.may_wait_unseen else LONG_SILENCE
    return max(stay.quiet_since, _tokenized_at(stay)) + patience


def _past_prefill(readings: Sequence[_EngineCount]) -> list[float]:
    """For each reading, a time such that what reached the scheduler before it was running.

    The prefill that was under way has ended by the next reading, so the last has no such time. No
    time is later than the next, so that the list can be searched.
    """
    times, earlier = [], [readings[0], *readings]
    for before, reading, after in zip(earlier, readings, readings[1:], strict=False):
        spent = (
            _UNKNOWN_PREFILL
            if a.prefill_seconds is None or b.prefill_seconds is None
            else abs(b.prefill_seconds - a.prefill_seconds)
            for a, b in zip(before.ranks, after.ranks, strict=False)
        )
        times.append(reading.earliest - max(spent))
    return list(accumulate(reversed(times), min))[::-1]


def _shortfalls(balances: Sequence[_Balance], due: Sequence[float]) -> Iterator[int]:
    """For each run of readings, how many of the silent requests none of them had room for."""
    for end in range(len(balances), _FEWEST_BUSY - 1, -_FEWEST_BUSY):
        readings, unexplained = zip(*balances[end - _FEWEST_BUSY : end], strict=True)
        yield bisect_left(due, _covered(readings, len(readings))) - max(unexplained)


def _covered(readings: Sequence[_EngineCount], fewest: int) -> float:
    """At least `fewest` of these readings should have had any request that was due before this.

    They count for a request from when a later one had been answered, so that no pause or lock held
    it in the HTTP server. Another must have been sent and answered after the first of them, so that
    its own last output is not still on the way.
    """
    for reading in reversed(readings[: 1 - fewest]):
        if readings[-1].served_sent_at > reading.latest + _LEAST_SPAN:
            return reading.served_sent_at
    return -math.inf
