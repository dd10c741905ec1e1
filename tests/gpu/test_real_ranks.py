"""Hangs and long healthy steps of two real ranks, with real py-spy and real `nvidia-smi`.

The watchdog runs with its default settings. With `GPU_READINGS=FILE`, each case adds the card's
readings to that file, as tests/data/gpus has them.
"""

import json
import os

import pytest

from support.hangs import watch
from support.torch_engine import TorchEngine, hardware

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]


def play(load, fault, folder, *, hangs, watch_for):
    engine = TorchEngine(load, fault, folder)
    outcome = watch(engine, serve_for=8, watch_for=watch_for)
    print(f"\n{fault} after {load}: {outcome}")
    if path := os.environ.get("GPU_READINGS"):
        case = hardware() | {"load": load, "fault": fault, "hangs": hangs} | engine.readings
        with open(path, "a") as file:
            print(json.dumps(case), file=file)
    return outcome


@pytest.mark.parametrize(
    ("load", "fault", "over_nccl", "over_gloo", "said"),
    [
        ("decode", "skipped_batch", 30, 10, "TP1 waits in broadcast (recv_requests)"),
        ("prefill", "other_collective", 30, 10, "TP1"),
        ("decode", "stopped_rank", 10, 10, "scheduler_TP1 is stopped"),
        ("small_decode", "spinning_block", 30, None, "No rank does any work."),
    ],
)
def test_a_hang_is_restarted_in_time(load, fault, over_nccl, over_gloo, said, tmp_path):
    limit = over_nccl if hardware()["card"] else over_gloo
    if limit is None:
        pytest.skip("needs a card")
    outcome = play(load, fault, tmp_path, hangs=True, watch_for=limit + 5)
    assert outcome.restarted_after is not None and outcome.restarted_after < limit
    assert said in outcome.paged


@pytest.mark.parametrize(
    ("load", "fault", "reason"),
    [
        ("decode", "matrix_product", "long_prefill"),
        ("decode", "attention", "long_prefill"),
        ("prefill", "memory_bound", "long_prefill"),
        ("small_decode", "compile", "compiling"),
    ],
)
def test_a_long_healthy_step_is_left_alone(load, fault, reason, tmp_path):
    """It lasts past the 30 s after which an engine in which nobody works is restarted."""
    outcome = play(load, fault, tmp_path, hangs=False, watch_for=35)
    assert outcome.restarted_after is None
    # On a CPU, only a stack that moves shows work, so a single long operation pages.
    if hardware()["card"] or fault == "compile":
        assert not outcome.paged and outcome.reasons.most_common(1)[0][0] == reason


@pytest.mark.parametrize(
    ("load", "fault", "hangs"),
    [("decode", "spinning_grid", True), ("prefill", "cached_product", False)],
)
def test_what_the_card_cannot_tell_apart_is_paged_and_not_yet_restarted(
    load, fault, hangs, tmp_path
):
    if not hardware()["card"]:
        pytest.skip("needs a card")
    outcome = play(load, fault, tmp_path, hangs=hangs, watch_for=35)
    assert outcome.restarted_after is None
    assert outcome.paged and "No rank does any work." not in outcome.paged
