"""Open requests get to finish before a restart or a flush, unless the engine is stuck."""

import time
from dataclasses import replace

import pytest
from msgspec import structs

from sglang_watchdog.checks.health.assessment import HealthReason, State
from support.recovery_rig import (
    DOWN,
    IDLE,
    ONE_RANK_WEDGED,
    STARTING,
    SUSPECT,
    WEDGED,
    WORKING,
    open_request,
    running,
)
from support.virtual_loop import on_virtual_time
from support.waiting import eventually


async def wait_for_drain(engine):
    """Return once the drain has polled a few times, or has been skipped."""
    await eventually(
        lambda: engine.traffic_reads > 3 or engine.restarter.restarts or engine.flushes
    )


@pytest.mark.parametrize(
    ("assessment", "open_one"),
    [
        (WORKING, lambda: open_request(age=100)),
        (SUSPECT, lambda: open_request(age=100)),
        # In these the assessment is older than the request.
        (IDLE, open_request),
        (ONE_RANK_WEDGED, open_request),
        (STARTING, lambda: structs.replace(open_request(age=100), last_output=time.monotonic())),
    ],
    ids=["working", "suspect", "idle", "idle-beside-wedged-rank", "first-token"],
)
async def test_a_restart_waits_for_a_request_that_may_finish(tmp_path, assessment, open_one):
    async with running(tmp_path) as rig:
        engine = rig["a"]
        engine.become(assessment)
        engine.requests.append(open_one())
        rig.recovery.restart("a")
        await wait_for_drain(engine)
        assert engine.held and not engine.restarter.restarts
        engine.requests.clear()
        await rig.wait_event("a", "restart_done")


async def test_a_flush_waits_for_a_request_that_an_idle_engine_has_just_got(tmp_path):
    async with running(tmp_path, spike_remedies=["flush_cache"]) as rig:
        engine = rig["a"]
        engine.requests.append(open_request())
        engine.spiking = True
        await wait_for_drain(engine)
        assert engine.held and not engine.flushes
        engine.requests.clear()
        await rig.wait_event("a", "remedy_applied")
        assert engine.flushes == 1 and not engine.held


@pytest.mark.parametrize(
    ("assessment", "age"), [(WEDGED, 0), (DOWN, 0), (STARTING, 0), (ONE_RANK_WEDGED, 100)]
)
async def test_a_restart_does_not_wait_for_a_request_that_is_stuck(tmp_path, assessment, age):
    async with running(tmp_path, drain_timeout="1h") as rig:
        rig["a"].become(assessment)
        rig["a"].requests.append(open_request(age))
        rig.recovery.restart("a")
        await wait_for_drain(rig["a"])
        assert rig["a"].restarter.restarts == 1


async def test_the_wait_ends_when_the_engine_wedges(tmp_path):
    async with running(tmp_path, drain_timeout="1h") as rig:
        rig["a"].requests.append(open_request())
        rig.recovery.restart("a")
        await wait_for_drain(rig["a"])
        assert not rig["a"].restarter.restarts
        rig["a"].become(WEDGED)
        await rig.wait_event("a", "restart_done")


@on_virtual_time
async def test_drain_timeout_limits_the_wait(tmp_path):
    async with running(tmp_path, drain_timeout=3) as rig:
        rig["a"].requests.append(open_request())
        asked_at = time.monotonic()
        rig.recovery.restart("a")
        await rig.wait_event("a", "restart_done")
        assert time.monotonic() - asked_at == pytest.approx(3, abs=0.1)


async def test_a_server_that_waits_for_its_peer_is_drained_only_until_the_peer_fails(tmp_path):
    async with running(tmp_path, "ab", drain_timeout="1h") as rig:
        rig["a"].become(replace(WORKING, state=State.BUSY, reason=HealthReason.WAITING_FOR_PEER))
        rig["a"].requests.append(open_request(age=100))
        rig.recovery.restart("b")
        await wait_for_drain(rig["a"])
        assert not rig["a"].restarter.restarts
        rig["b"].become(WEDGED)
        await rig.wait_event("a", "restart_done")
