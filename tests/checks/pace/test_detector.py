from random import Random

import pytest

from sglang_watchdog.checks.pace.detector import STREAMS, Detector
from sglang_watchdog.checks.pace.pace import BatchLoad, PaceSample
from sglang_watchdog.checks.pace.settings import DegradedSettings
from sglang_watchdog.common.rate import Rate
from sglang_watchdog.wire.endings import reports_failure, sheds_load

LOAD = BatchLoad(8, 8000)


class Engine:
    def __init__(self, seed=0, now=0):
        self.detector, self.random = Detector(DegradedSettings()), Random(seed)
        self.now, self.opened = now, 0

    def run(self, seconds, steps=None, load=LOAD, failing=0.0, rate=2):
        """`steps` has the seconds of a step for each series."""
        for _ in range(seconds // 2):
            self.now += 2
            failed = sum(self.random.random() < failing for _ in range(2 * rate))
            self.detector.add_requests(self.now, Rate(failed, 2 * rate))
            for series, step in (steps or {}).items():
                noisy = step * self.random.lognormvariate(0, 0.2)
                self.detector.add_sample(series, PaceSample(self.now, load, noisy))
            before = self.detector.degradation
            self.detector.judge(self.now)
            self.opened += bool(self.detector.degradation and not before)
        return self.detector.degradation


@pytest.mark.parametrize("seed", range(5))
def test_a_fifth_failing_opens_within_a_minute_once_and_resolves(seed):
    engine = Engine(seed)
    assert not engine.run(600, failing=0.002)
    assert engine.run(60, failing=0.2).symptom == "errors"
    assert engine.run(900, failing=0.2) and engine.opened == 1
    assert not engine.run(60) and engine.detector.resolution.startswith("0 of the last")


def test_one_failed_batch_among_stray_errors_is_no_state_of_the_engine():
    engine = Engine()
    for failed in 1, 80, 1:
        engine.detector.add_requests(engine.now, Rate(failed, failed))
        engine.run(20, rate=5)
    assert engine.opened == 0


def test_what_led_up_to_an_outage_is_forgotten():
    engine = Engine()
    engine.run(8, failing=1)
    engine.detector.note_outage()
    engine.run(8, failing=1)
    assert engine.opened == 0


def serve(detector, since, seconds, served=10, missing=0):
    for now in range(since, since + seconds, 2):
        detector.add_losses(now, Rate(0, served), missing)
        detector.judge(now)
    return detector.degradation


def test_three_lost_requests_open_and_only_served_ones_resolve():
    detector = Detector(DegradedSettings())
    detector.add_losses(0, Rate(2, 2), 0)
    assert not serve(detector, 0, 700)
    detector.add_losses(700, Rate(2, 2), 0)
    assert not serve(detector, 700, 10)
    detector.add_losses(710, Rate(1, 1), 0)
    found = serve(detector, 710, 900, served=0)
    assert found.symptom == "lost" and "lost 3 requests" in found.summary
    later = Detector(DegradedSettings())
    later.resume(found, 1610)
    for each in detector, later:
        assert serve(each, 1610, 20).figures.lost == 3
        assert not serve(each, 1630, 200) and "lost none of the last" in each.resolution


def test_requests_that_are_missing_keep_it_open():
    detector = Detector(DegradedSettings())
    assert "5 still hang" in serve(detector, 0, 600, missing=5).summary


@pytest.mark.parametrize("factor", [10, 100])
def test_a_slowdown_opens_and_never_becomes_the_record(factor):
    engine = Engine()
    assert not engine.run(10, {STREAMS: 0.02}) and not engine.run(10, {STREAMS: 0.02 * factor})
    assert engine.run(20, {STREAMS: 0.02 * factor}).symptom == "slow"
    assert engine.run(7200, {STREAMS: 0.02 * factor})
    assert not engine.run(30, {STREAMS: 0.02}) and engine.opened == 1


def test_the_slow_rank_is_named_only_while_others_keep_their_pace():
    engine = Engine()
    engine.run(60, dict.fromkeys(range(4), 0.02))
    assert "DP rank 2 is slow" in engine.run(30, {0: 0.02, 1: 0.02, 2: 0.2, 3: 0.02}).summary
    assert "DP rank" not in engine.run(30, dict.fromkeys(range(4), 0.2)).summary


@pytest.mark.parametrize(
    ("load", "step"),
    [(BatchLoad(512, 512_000), 0.2), (BatchLoad(8, 2_000_000), 0.3), (BatchLoad(8, 9000, 60), 0.6)],
)
def test_a_larger_batch_longer_prompts_and_prefill_are_load(load, step):
    engine = Engine()
    engine.run(60, {STREAMS: 0.02})
    engine.run(600, {STREAMS: step}, load)
    assert engine.opened == 0
    assert engine.run(30, {STREAMS: 10 * step}, load)


def test_a_slow_engine_is_still_slow_for_the_next_watchdog():
    engine = Engine()
    engine.run(60, {STREAMS: 0.02})
    found, later = engine.run(30, {STREAMS: 0.2}), Engine(now=500)
    later.detector.resume(found, 500)
    assert later.run(600, {STREAMS: 0.2}) and not later.run(30, {STREAMS: 0.02})


@pytest.mark.parametrize(
    ("frame", "failure"),
    [
        (b'{"error":{"message":"CUDA","code":500}}', True),
        (b'{"choices":[{"finish_reason":"abort"}]}', True),
        (b'{"meta_info":{"finish_reason":{"type":"abort","message":"x"}}}', True),
        (b'{"meta_info":{"finish_reason":{"type":"abort","status_code":400}}}', False),
        (b'{"error":{"message":"Too long","code":400}}', False),
        (rb'{"choices":[{"delta":{"content":"\"finish_reason\":\"abort\""}}]}', False),
    ],
)
def test_only_the_engine_s_own_faults_are_failures(frame, failure):
    assert reports_failure(b"data: %b\n\n" % frame) is failure
    assert not sheds_load(frame) and sheds_load(b'{"message":"The request queue is full."}')
