"""A fault that goes on for hours is one incident, and ends only on what could have shown it."""

import math
from random import Random

import pytest

from sglang_watchdog.checks.cache.reads import Corruption, Fault, Read, Source
from sglang_watchdog.checks.cache.verdict import Circumstances, judge
from sglang_watchdog.checks.pace.detector import STREAMS, Detector
from sglang_watchdog.checks.pace.pace import BatchLoad, PaceSample
from sglang_watchdog.checks.pace.settings import DegradedSettings
from sglang_watchdog.checks.rates.settings import SpikeSettings
from sglang_watchdog.checks.rates.spikes import SpikeDetector, TrafficKind
from sglang_watchdog.common.rate import Rate
from support.scoring_engine import Rig, ScoringEngine

HOUR, STEP = 3600, 2
LEAK = "unparsed_call"
TRAFFIC = {
    "sparse": lambda now: 0.2,
    "even": lambda now: 2,
    "bursts": lambda now: 10 * (now % 2700 < 240),
}
"""Requests a second."""


class Watched:
    def __init__(self, seed=0):
        self.random, self.now, self.opened = Random(seed), 0, 0

    def run(self, seconds, **conditions):
        """Whether an incident is open at the end."""
        for _ in range(seconds // STEP):
            self.now, was_open = self.now + STEP, self.is_open
            self.step(**conditions)
            self.opened += self.is_open and not was_open
        return self.is_open

    def time_to_resolve(self, **conditions):
        began = self.now
        while self.is_open and self.now - began < 24 * HOUR:
            self.run(STEP, **conditions)
        return self.now - began

    def outcomes(self, share, traffic):
        count = int(traffic(self.now) * STEP + self.random.random())
        share = share(self.now) if callable(share) else share
        return [self.random.random() < share for _ in range(count)]


class Degraded(Watched):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.detector = Detector(DegradedSettings())

    @property
    def is_open(self):
        return self.detector.degradation is not None

    def restart(self):
        found, self.detector = self.detector.degradation, Detector(DegradedSettings())
        self.detector.resume(found, self.now)

    def step(self, share=0, traffic=TRAFFIC["even"], steps=None, batch=8, noise=0.2):
        bad = self.outcomes(share, traffic)
        self.detector.add_requests(self.now, Rate(sum(bad), len(bad)))
        for series, step in (steps or {}).items():
            if series == STREAMS or self.now % 10 == 0:
                noisy = step * self.random.lognormvariate(0, noise)
                self.detector.add_sample(
                    series, PaceSample(self.now, BatchLoad(batch, 8000), noisy)
                )
        self.detector.judge(self.now)


class Spiking(Watched):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.detector = SpikeDetector(SpikeSettings())

    @property
    def is_open(self):
        return self.detector.uncured is not None

    def step(self, share=0, traffic=TRAFFIC["even"], tools=True, dp_rank=None, **more):
        for bad in self.outcomes(share, traffic):
            self.detector.add(self.now, TrafficKind(tools, dp_rank), LEAK if bad else None, **more)
        self.detector.judge(self.now)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Degraded, Spiking])
@pytest.mark.parametrize(
    ("share", "traffic"),
    [(0.025, "even"), (0.05, "even"), (0.1, "sparse"), (0.03, "bursts"), (0.2, "bursts")],
)
def test_a_steady_share_is_one_incident_which_a_cure_ends(kind, share, traffic):
    engine = kind()
    assert engine.run(6 * HOUR, share=share, traffic=TRAFFIC[traffic]) and engine.opened == 1
    assert engine.time_to_resolve(share=0.002) < 900 + HOUR * (share < 0.03)


@pytest.mark.parametrize("kind", [Degraded, Spiking])
def test_silence_resolves_nothing(kind):
    engine = kind()
    assert engine.run(60, share=0.5) and engine.run(6 * HOUR, traffic=lambda now: 0)
    assert engine.time_to_resolve() < 120


@pytest.mark.parametrize("kind", [Degraded, Spiking])
def test_a_fault_that_comes_and_goes_is_waited_out_once_it_has_come_back(kind):
    engine = kind()
    assert engine.run(6 * HOUR, share=lambda now: 0.5 * (now % 600 < 40)) and engine.opened <= 2
    assert engine.time_to_resolve() < 1200


def test_failures_are_one_incident_however_often_the_watchdog_restarts():
    engine = Degraded()
    assert engine.run(1200, share=0.05)
    for _ in range(50):
        engine.restart()
        engine.run(300, share=0.05)
    assert engine.opened == 1


@pytest.mark.parametrize("others", [{"tools": False}, {"dp_rank": 1}, {"excused": True}])
def test_a_spike_is_not_ended_by_responses_that_could_not_have_shown_it(others):
    engine = Spiking()
    assert engine.run(60, share=0.3, dp_rank=2) and engine.run(HOUR, **others)
    assert not engine.detector.firing and engine.time_to_resolve(dp_rank=2) < 300


@pytest.mark.parametrize("series", [STREAMS, 0])
def test_a_slowdown_near_the_threshold_is_one_incident(series):
    engine = Degraded()
    engine.run(600, steps={series: 0.02})
    assert engine.run(6 * HOUR, steps={series: 0.08}, noise=0.4) and engine.opened == 1
    assert engine.time_to_resolve(steps={series: 0.02}) < 300


@pytest.mark.parametrize(("batch", "step"), [(512, 0.11), (1, 0.02), (12, 0.045)])
def test_a_slowdown_is_not_ended_by_another_load(batch, step):
    engine = Degraded()
    engine.run(600, steps={STREAMS: 0.02}, batch=64)
    for _ in range(6):
        assert engine.run(600, steps={STREAMS: 0.1}, batch=64)
        assert engine.run(1200, steps={STREAMS: step}, batch=batch, noise=0.05)
    assert engine.time_to_resolve(steps={STREAMS: 0.02}, batch=16) < 60


def test_each_slow_rank_must_be_seen_at_its_pace_after_a_restart_and_with_other_flags():
    engine = Degraded()
    engine.run(600, steps=dict.fromkeys(range(4), 0.02))
    assert engine.run(60, steps={0: 0.02, 1: 0.2, 2: 0.3, 3: 0.02})
    engine.restart()
    engine.detector.forget_record()
    assert engine.run(HOUR, steps={0: 0.02, 2: 0.02, 3: 0.02})
    assert engine.time_to_resolve(steps=dict.fromkeys(range(4), 0.02)) < 300


@pytest.mark.parametrize("now_runs", [("other", [0, 1]), ("first", [0])])
def test_a_slowdown_ends_with_its_model_or_its_rank(now_runs):
    engine = Degraded()
    engine.detector.note_engine("first", [0, 1])
    engine.run(600, steps={1: 0.02})
    assert engine.run(60, steps={1: 0.2})
    engine.restart()
    engine.detector.note_engine(*now_runs)
    assert not engine.is_open and "no longer runs" in engine.detector.resolution


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1))
def test_a_rarely_stale_cache_is_one_incident(seed):
    rig = Rig(engine := ScoringEngine(seed))
    engine.stale = lambda source, _: source is not Source.UNCACHED and engine.random.random() < 0.02
    assert rig.run(12 * HOUR) and rig.pages == 1


def test_each_corrupt_rank_and_tier_needs_correct_reads_of_its_own():
    places = (Source.DEVICE, Source.HOST), (1, 2)
    before = Corruption(Fault.CACHE, "Earlier.", -math.inf, tiers=places[0], dp_ranks=places[1])

    def after(tiers, ranks, wrong=0):
        each = [(tier, rank) for tier in tiers for rank in ranks]
        reads = [Read(at, *where, at < wrong) for at, where in enumerate(each * 200)]
        return judge(reads, before, Circumstances(), len(reads))

    assert after(places[0], [1]) and after([Source.DEVICE], places[1]) and not after(*places)
    assert after(places[0], [1], wrong=6).dp_ranks == (1, 2)
