"""Compares the time between tokens with the engine's record: its usual time at a similar load."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from ...common.cure import Cure
from ...common.rate import Rate

_FASTEST = 0.002
"""Below this many seconds, a step cannot be told from the delays of the host."""
_MAX_BANDS, _BAND_SAMPLES, _FEWEST_SAMPLES = 256, 64, 2
_QUICK_SAMPLES, _SLOW_LEARNING = 16, 60.0
"""After its first samples a band takes one a minute, so that a creeping slowdown stands out."""
_MAX_RECENT, _FEWEST_RECENT, _MOSTLY = 256, 3, 0.8
_FORGET_AFTER = 600.0
_STILL_SLOW = 0.5
"""The least share of samples that are not nearly normal, while a slowdown goes on."""


class BatchLoad(NamedTuple):
    """Each figure is at least 1. Its unit does not matter, since only ratios are used."""

    batch: float
    context: float
    """The size of the prompts that are being decoded."""
    prefill: float = 1.0
    """The size of the prompts that have no output yet."""

    @property
    def band(self) -> tuple[int, ...]:
        """Loads within about a factor of two are in one band, and share a record."""
        return tuple(round(math.log2(figure)) for figure in self)

    def allowance(self, lighter: "BatchLoad") -> float:
        """How many times longer a step may take under this load than under another.

        Decoding has a large fixed cost, so it grows far more slowly than its batch. Prefill that
        shares its steps costs in full.
        """
        decoding = max(self.batch / lighter.batch, self.context / lighter.context, 1.0)
        return math.sqrt(decoding) * max(self.prefill / lighter.prefill, 1.0)


class PaceSample(NamedTuple):
    at: float
    load: BatchLoad
    step: float
    """The seconds between two tokens of one request."""


class Slow(NamedTuple):
    since: float
    step: float
    usual: float
    load: BatchLoad


@dataclass(slots=True)
class _Band:
    load: BatchLoad
    steps: deque[float] = field(default_factory=lambda: deque(maxlen=_BAND_SAMPLES))
    learned_at: float = -math.inf


class Pace:
    """One series of samples: those of a DP rank, or those of the relay's streams."""

    def __init__(self) -> None:
        self._bands: dict[tuple[int, ...], _Band] = {}
        self._recent: deque[tuple[PaceSample, float]] = deque(maxlen=_MAX_RECENT)
        """Each sample with the step that was usual for it."""
        self.found: Slow | None = None
        """The slowdown, until steps that could have shown it are seen to be normal."""
        self._cure = Cure()

    def resume(self, found: Slow, now: float) -> None:
        """Start from what an earlier process knew, or a slow engine would become the record."""
        self.found = found
        self._remember(found)
        self._cure.begin(now, Rate())

    def add(self, sample: PaceSample, slowdown: float) -> None:
        usual = self._usual(sample.load)
        is_slow = usual is not None and sample.step >= usual * _nearly_normal(slowdown)
        if usual is not None:
            self._recent.append((sample, usual))
        if is_slow or not self.found or _shows_cure(sample, self.found, slowdown):
            self._cure.add(sample.at, Rate(is_slow, 1), 1 - _MOSTLY)
        if not self.found and (usual is None or sample.step < usual * slowdown):
            self._learn(sample, usual, slowdown)

    def forget_record(self) -> None:
        """The record of an open slowdown is kept, or the slow pace would become the new record."""
        self._bands.clear()
        self._recent.clear()
        if self.found:
            self._remember(self.found)

    def clear_recent(self) -> None:
        self._recent.clear()

    def ratio(self, now: float) -> float | None:
        """How many times longer than usual the last steps took."""
        last = [pair for pair in list(self._recent)[-_FEWEST_RECENT:] if _is_recent(pair[0], now)]
        return median(sample.step / usual for sample, usual in last) if last else None

    def judge(self, slowdown: float, seconds: float, now: float) -> Slow | None:
        """Update `found`, and return it if the latest steps show it."""
        if slow := self._slow(slowdown, seconds, now):
            if not self.found:
                count = sum(sample.at >= slow.since for sample, _ in self._recent)
                self._cure.begin(now, Rate(round(_MOSTLY * count), count))
            self.found = slow
        elif self.found and self._cure.try_to_end(now, _STILL_SLOW, seconds):
            self.found = None
        return slow

    def _slow(self, slowdown: float, seconds: float, now: float) -> Slow | None:
        last = self._spanning(seconds, now)
        slow = [(sample, usual) for sample, usual in last if sample.step >= usual * slowdown]
        if not slow or len(slow) < _MOSTLY * len(last) or slow[-1] != last[-1]:
            return None
        sample, usual = sorted(slow, key=lambda pair: pair[0].step / pair[1])[len(slow) // 2]
        return Slow(slow[0][0].at, sample.step, usual, sample.load)

    def _remember(self, found: Slow) -> None:
        steps = deque([found.usual] * _BAND_SAMPLES, _BAND_SAMPLES)
        self._bands[found.load.band] = _Band(found.load, steps)

    def _spanning(self, seconds: float, now: float) -> list[tuple[PaceSample, float]]:
        """The fewest last samples that span this time, or none if there are too few."""
        last: list[tuple[PaceSample, float]] = []
        for pair in reversed(self._recent):
            if not _is_recent(pair[0], now):
                break
            last.insert(0, pair)
            spans = last[-1][0].at - pair[0].at >= seconds or len(last) == _MAX_RECENT
            if spans and len(last) >= _FEWEST_RECENT:
                return last
        return []

    def _usual(self, load: BatchLoad) -> float | None:
        """The record at this load, or else the least that the records at other loads allow."""
        known = {key: b for key, b in self._bands.items() if len(b.steps) >= _FEWEST_SAMPLES}
        like = [known[load.band]] if load.band in known else known.values()
        allowed = (max(median(b.steps), _FASTEST) * load.allowance(b.load) for b in like)
        return min(allowed, default=None)

    def _learn(self, sample: PaceSample, usual: float | None, slowdown: float) -> None:
        band = self._bands.pop(sample.load.band, None) or _Band(sample.load)
        self._bands[sample.load.band] = band
        if len(self._bands) > _MAX_BANDS:
            del self._bands[next(iter(self._bands))]
        if len(band.steps) >= _QUICK_SAMPLES:
            doubtful = usual is not None and sample.step >= usual * _nearly_normal(slowdown)
            if doubtful or sample.at - band.learned_at < _SLOW_LEARNING:
                return
        band.steps.append(sample.step)
        band.learned_at = sample.at


def _shows_cure(sample: PaceSample, slow: Slow, slowdown: float) -> bool:
    """Whether this step is fast enough, for its load, to be evidence that the slowdown has ended.

    A heavier load gets no allowance. A lighter one is faster even on a slow engine, so it must meet
    a stricter limit. A cure shrinks the batch by about the factor of the slowdown, so only a batch
    that is smaller still is no evidence.
    """
    lighter, margin = slow.load.batch / sample.load.batch, _nearly_normal(slowdown)
    if lighter > 2 * slow.step / slow.usual:
        return False
    return sample.step < slow.usual * (margin if lighter <= 2 else math.sqrt(margin))


def _nearly_normal(slowdown: float) -> float:
    return (1 + slowdown) / 2


def _is_recent(sample: PaceSample, now: float) -> bool:
    return now - sample.at < _FORGET_AFTER
