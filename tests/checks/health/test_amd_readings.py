"""What is concluded from an AMD card. These readings are made up, since no real ones are known."""

from itertools import product

import pytest

from sglang_watchdog.checks.health.rules.gpu_work import (
    Baseline,
    GpuState,
    state_of,
    states_by_rank,
)
from sglang_watchdog.engine.gpu import Gpu


def card(use, traffic, power, memory=150_000):
    return Gpu("", "0", use, traffic, power, 750, memory, vendor="amd")


def after(*served):
    return Baseline().with_reading(card(*served))


@pytest.mark.parametrize("starting", [False, True])
def test_a_card_that_may_run_a_kernel_is_never_taken_to_do_no_work(starting):
    traffics, powers = (None, 0, 1, 30), (None, 140, 220, 700)
    baselines = [Baseline(), *(after(*each) for each in product((None, 0, 95), traffics, powers))]
    readings = [card(*each) for each in product((None, 3, 100), traffics, powers, (300, 150_000))]
    states = {state_of(*each, starting=starting) for each in product(readings, baselines)}
    assert states == {GpuState.WORKING, GpuState.UNKNOWN}


@pytest.mark.parametrize(
    ("served", "now", "state"),
    [
        ((95, 30, 600), (100, 9, 200), "working"),
        ((95, 0, 600), (100, 0, 700), "working"),
        ((95, None, 600), (100, None, 700), "working"),
        ((95, 30, 600), (0, 0, 140), "idle"),
        ((95, None, 600), (0, None, 140), "idle"),
        ((95, 30, 600), (0, 0, 140, 900), "released"),
        # A use that is always 0 shows nothing.
        ((0, 30, 600), (0, 0, 600), "unknown"),
    ],
)
def test_work_and_rest_are_still_seen(served, now, state):
    assert state_of(card(*now), after(*served)) == state


def test_a_rank_that_is_listed_alike_on_every_card_is_not_given_the_first():
    gpus = [Gpu(name, name, pids={7: 0.0}, vendor="amd") for name in "01"]
    states = {"0": GpuState.IDLE, "1": GpuState.WORKING}
    assert states_by_rank({"TP0": 7}, gpus, states) == {"TP0": GpuState.UNKNOWN}
