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
_QUICK_SAMPLES, _FILLING_GAP, _FULL_GAP = 16, 60.0, 6 * 3600.0
"""After its first samples a band takes one a minute. Once it is full it takes four a day, so it
needs over a week to follow a drift."""
_OUTDATED = 0.5
"""Below this ratio, the record is that of a slow engine, and takes one sample a minute again."""
_CREEP, _CREEP_TIME, _CREEP_SAMPLES = 2.25, 300.0, 16
"""A median this many times the record, for this long and over this many samples, is slow too. The
factor is a tenth below 2.5, so that noise does not hide a growth of that size."""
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
    samples: deque[PaceSample] = field(default_factory=lambda: deque(maxlen=_BAND_SAMPLES))
    load: BatchLoad = field(init=False)
    step: float = field(init=False)
    """These two are the medians of the samples."""

    def add(self, *samples: PaceSample) -> None:
        self.samples += samples
        _, loads, steps = zip(*self.samples, strict=True)
        self.load, self.step = BatchLoad(*map(median, zip(*loads, strict=True))), median(steps)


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
        if self.found:  # A mild slowdown has not ended while it is nearly as it was.
            slowdown = min(slowdown, self.found.step / self.found.usual)
        is_slow = usual is not None and sample.step >= usual * _nearly_normal(slowdown)
        if usual is not None:
            self._recent.append((sample, usual))
        if is_slow or not self.found or _shows_cure(sample, self.found, slowdown):
            self._cure.add(sample.at, Rate(is_slow, 1), 1 - _MOSTLY)
        if not self.found and (usual is None or sample.step < usual * slowdown):
            self._learn(sample, is_slow=is_slow)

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
        creep = max(_CREEP, 0.9 * _nearly_normal(slowdown))
        slow = _slow(self._spanning(seconds, _FEWEST_RECENT, now), slowdown, _MOSTLY) or _slow(
            self._spanning(max(seconds, _CREEP_TIME), _CREEP_SAMPLES, now), creep, _STILL_SLOW
        )
        if slow:
            if not self.found:
                count = sum(sample.at >= slow.since for sample, _ in self._recent)
                self._cure.begin(now, Rate(round(_MOSTLY * count), count))
            self.found = slow
        elif self.found and self._cure.try_to_end(now, _STILL_SLOW, seconds):
            self.found = None
            while len(self._recent) > _FEWEST_RECENT:  # The slow ones must not open it again.
                self._recent.popleft()
        return slow

    def _remember(self, found: Slow) -> None:
        band = self._bands[found.load.band] = _Band()
        band.add(*[PaceSample(-math.inf, found.load, found.usual)] * _BAND_SAMPLES)

    def _spanning(self, seconds: float, fewest: int, now: float) -> list[tuple[PaceSample, float]]:
        """The fewest last samples that span this time, or none if there are too few."""
        last: list[tuple[PaceSample, float]] = []
        for pair in reversed(self._recent):
            if not _is_recent(pair[0], now):
                break
            last.insert(0, pair)
            spans = last[-1][0].at - pair[0].at >= seconds or len(last) == _MAX_RECENT
            if spans and len(last) >= fewest:
                return last
        return []

    def _usual(self, load: BatchLoad) -> float | None:
        """The record at this load, or else the least that the records at other loads allow."""
        known = {key: b for key, b in self._bands.items() if len(b.samples) >= _FEWEST_SAMPLES}
        like = [known[load.band]] if load.band in known else known.values()
        allowed = (max(b.step, _FASTEST) * load.allowance(b.load) for b in like)
        return min(allowed, default=None)

    def _learn(self, sample: PaceSample, *, is_slow: bool) -> None:
        band = self._bands.pop(sample.load.band, None) or _Band()
        self._bands[sample.load.band] = band
        if len(self._bands) > _MAX_BANDS:
            del self._bands[next(iter(self._bands))]
        if len(band.samples) >= _QUICK_SAMPLES:
            waited = sample.at - band.samples[-1].at
            if is_slow or waited < _FILLING_GAP:
                return
            if len(band.samples) == _BAND_SAMPLES and waited < _FULL_GAP:
                last = self._spanning(_CREEP_TIME, _CREEP_SAMPLES, sample.at)
                if not last or median(each.step / usual for each, usual in last) >= _OUTDATED:
                    return
        band.add(sample)


def _slow(last: list[tuple[PaceSample, float]], factor: float, share: float) -> Slow | None:
    """The median sample, if this share of them is slow, and the latest is too."""
    slow = [(sample, usual) for sample, usual in last if sample.step >= usual * factor]
    if not slow or len(slow) < share * len(last) or slow[-1] != last[-1]:
        return None
    sample, usual = sorted(last, key=lambda pair: pair[0].step / pair[1])[len(last) // 2]
    return Slow(slow[0][0].at, sample.step, usual, sample.load)


def _shows_cure(sample: PaceSample, slow: Slow, slowdown: float) -> bool:
    """Whether this step is fast enough, for its load, to be evidence that the slowdown has ended.

    A heavier load gets no allowance. A lighter one is faster even on a slow engine, so it must meet
    a stricter limit. A cure shrinks the batch by about the factor of the slowdown, so only a batch
    that is smaller still is no evidence.
    """
    lighter, margin = slow.load.batch / sample.load.batch, _nearly_normal(slowdown)
    if lighter > 2 * slow.step / slow.usual:
        return False
    lighter = max(lighter, slow.load.context / sample.load.context)
    return sample.step < slow.usual * (margin if lighter <= 2 else math.sqrt(margin))


def _nearly_normal(slowdown: float) -> float:
    return (1 + slowdown) / 2


def _is_recent(sample: PaceSample, now: float) -> bool:
    return now - sample.at < _FORGET_AFTER
