"""What a real card showed in hangs and in long healthy steps, after each kind of load."""

import json
from functools import reduce

import pytest

from sglang_watchdog.checks.health.rules.gpu_work import Baseline, state_of
from sglang_watchdog.engine.gpu import Gpu
from support.shared import ROOT

LINES = (ROOT / "tests/data/gpus/h200.jsonl").read_text().splitlines()
CASES = {case["fault"]: case for case in map(json.loads, LINES)}
SERVING = {case["load"]: case["serving"] for case in CASES.values()}
STATES = {
    "skipped_batch": {"spinning"},
    "other_collective": {"spinning"},
    "spinning_block": {"spinning"},
    "matrix_product": {"working"},
    "attention": {"working"},
    "memory_bound": {"working"},
    # These two read alike, so neither may be taken for a hang.
    "spinning_grid": {"unknown", "working"},
    "cached_product": {"unknown", "working"},
}


@pytest.mark.parametrize("load", SERVING)
@pytest.mark.parametrize("fault", STATES)
def test_a_card_spins_only_if_it_does_no_work(fault, load):
    served = [Gpu("", "0", *reading) for reading in SERVING[load]]
    baseline = reduce(Baseline.with_reading, served, Baseline())
    settled = CASES[fault]["silent"][2:]  # Power is a mean over the last second.
    assert {state_of(Gpu("", "0", *reading), baseline) for reading in settled} <= STATES[fault]
