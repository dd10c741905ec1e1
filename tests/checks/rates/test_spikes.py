import random

import pytest

from sglang_watchdog.checks.rates.settings import SpikeSettings
from sglang_watchdog.checks.rates.spikes import SpikeDetector, TrafficKind

FAULT = "unparsed_call"
TOOLS, PLAIN = TrafficKind(has_tools=True), TrafficKind()


def play(detector, share, seconds, *, start=0, per_second=10, seed=0, plain=0):
    """The times at which it began to fire."""
    dice, fired = random.Random(seed), []
    for second in range(start, start + seconds):
        for _ in range(per_second):
            detector.add(second, TOOLS, FAULT if dice.random() < share else None)
        for _ in range(plain):
            detector.add(second, PLAIN, None)
        was_open = detector.spike is not None
        detector.judge(second)
        fired += [second] if detector.spike and not was_open else []
    return fired


@pytest.mark.parametrize("per_second", [1, 10])
def test_one_leak_in_a_hundred_pages_nobody_in_six_hours(per_second):
    assert play(SpikeDetector(SpikeSettings()), 0.01, 6 * 3600, per_second=per_second) == []


@pytest.mark.parametrize("plain", [0, 200])
def test_fifteen_percent_pages_once_within_seconds_and_plain_chat_cannot_dilute_it(plain):
    detector = SpikeDetector(SpikeSettings())
    play(detector, 0, 300, plain=plain)
    (fired,) = play(detector, 0.15, 600, start=300, plain=plain)
    assert fired - 300 < 20


def test_four_bad_responses_are_too_few():
    assert play(SpikeDetector(SpikeSettings()), 1, 4, per_second=1) == []


def test_it_resolves_only_well_below_the_threshold():
    detector = SpikeDetector(SpikeSettings())
    play(detector, 0.15, 60)
    assert play(detector, 0.021, 900, start=60, per_second=50) == [] and detector.firing
    play(detector, 0, 340, start=960, per_second=50)
    assert not detector.firing


def test_a_spike_that_began_with_tools_follows_the_faults_of_other_requests_too():
    detector = SpikeDetector(SpikeSettings())
    play(detector, 1, 1)
    assert detector.spike.tools_only
    for _ in range(300):
        detector.add(1, PLAIN, "flood")
    assert detector.spike.causes == {FAULT: 10, "flood": 300}
    assert (detector.spike.tools_only, detector.spike.total) == (False, 310)
