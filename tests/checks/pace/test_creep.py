"""Days of a rank's samples on an injected clock, with load cycles, changing prompts and noise."""

import math
from random import Random

import pytest

from sglang_watchdog.checks.health.facts import Facts
from sglang_watchdog.checks.health.probes.scheduler_stats import SchedulerStats
from sglang_watchdog.checks.pace.detector import Detector
from sglang_watchdog.checks.pace.pace import BatchLoad, PaceSample
from sglang_watchdog.checks.pace.settings import DegradedSettings
from sglang_watchdog.engine.client import Answer
from sglang_watchdog.wire.decoding import encode

HOUR, DAY = 3600, 86400


class Days:
    """The batch goes from 4 to 64 and back each day. Every two hours or so the prompts change:
    their length by up to 16 times, and the tokens that a step accepts between 2.2 and 3.4."""

    def __init__(self, seed, *, varies=True):
        self.detector, self.random = Detector(DegradedSettings()), Random(seed)
        self.now, self.pages, self._varies = 0, [], varies
        self._phase = self.random.uniform(0, math.tau)
        self._length, self._accepted = 8000, 2.8

    def run(self, seconds, first=1.0, last=None):
        """The time for each token goes evenly from `first` to `last` times the healthy one."""
        for passed in range(0, seconds, 10):
            self.now += 10
            load, step = self._healthy()
            factor = first + ((last or first) - first) * passed / seconds
            self.detector.add_sample(0, PaceSample(self.now, load, step * factor))
            before = self.detector.degradation
            self.detector.judge(self.now)
            self.pages += [self.now] if self.detector.degradation and not before else []
        return self.detector.degradation

    def _healthy(self):
        random, batch = self.random, 16.0
        if self._varies:
            batch *= 4 ** math.sin(self._phase + math.tau * self.now / DAY)
            if random.random() < 10 / (2 * HOUR):
                self._length = 8000 * 4 ** random.uniform(-1, 1)
                self._accepted = random.uniform(2.2, 3.4)
        batch *= random.lognormvariate(0, 0.2)
        context = batch * self._length
        step = (0.02 + 0.0004 * batch + 3e-8 * context) * random.lognormvariate(0, 0.15)
        return BatchLoad(batch, context), step / self._accepted


def test_a_drift_over_two_hours_pages_once_and_resolves_only_when_it_is_undone():
    days = Days(0, varies=False)
    assert not days.run(HOUR) and not days.run(HOUR, 1, 1.75)
    assert "times the" in days.run(HOUR, 1.75, 2.5).summary
    assert days.run(1200, 2.0)
    assert not days.run(600) and len(days.pages) == 1


def test_two_slow_minutes_are_no_creep():
    days = Days(0, varies=False)
    for seconds, factor in (1200, 1), (120, 3), (300, 1):
        days.run(seconds, factor)
    assert not days.pages


def test_a_record_that_a_slow_engine_set_is_learned_again():
    days = Days(0, varies=False)
    days.run(HOUR, 3)
    days.run(HOUR)
    assert days.run(600, 3.5)


def test_fewer_tokens_for_each_step_make_each_token_slower():
    def token_time(accepted):
        facts = Facts(0.0)
        stats = SchedulerStats(facts, lambda: 1.0)
        for steps in 100, 200:
            moments = [steps, 8 * steps, 30_000 * steps, 0, 0, 8 * steps * accepted]
            stats.note_loads(Answer(200, encode({"loads": [{"decode_moments": moments}]})))
        return facts.ranks[0].decode_steps.seconds

    assert (token_time(3), token_time(1.2)) == pytest.approx((0.01, 0.025))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_healthy_days_never_page_and_a_day_of_decay_pages_once(seed):
    days = Days(seed)
    days.run(4 * DAY)
    assert not days.pages
    days.run(DAY, 1, 2.5)
    assert days.run(DAY, 2.5) and len(days.pages) == 1
    assert not days.run(DAY // 2)
