"""What the real `Recovery` exports and remembers about an outage."""

import asyncio
import shutil
import time

import pytest

from sglang_watchdog.recovery.history import stored_load_time
from sglang_watchdog.recovery.outage import Phase
from support.recovery_rig import DOWN, IDLE, STARTING, WEDGED, running
from support.releases import RELEASES
from support.virtual_loop import on_virtual_time
from support.waiting import eventually


def about(seconds):
    """Recovery looks at an engine ten times in each second of virtual time."""
    return pytest.approx(seconds, abs=0.15)


async def slow_stop(replacement):
    replacement.launched()
    await asyncio.sleep(3)


@on_virtual_time
async def test_a_restart_exports_its_phases_and_its_load_time_is_kept(tmp_path):
    async with running(tmp_path) as rig:

        def value(name, **labels):
            return rig.registry.get_sample_value(
                f"sglang_watchdog_{name}", labels | {"engine": "a"}
            )

        await asyncio.sleep(0)
        assert rig.recovery.load_time("a") is None
        rig["a"].restarter.action = slow_stop
        rig["a"].become(WEDGED)
        await rig.wait_event("a", "restart_done")
        await asyncio.sleep(60)
        rig["a"].become(IDLE)
        await eventually(lambda: value("outages_total"), 5)
        seconds = {phase: value("outage_seconds_total", phase=phase) for phase in Phase}
        assert seconds == {phase: value("last_outage_seconds", phase=phase) for phase in Phase}
        assert seconds == about(dict.fromkeys(Phase, 0) | {"stopping": 3, "loading": 60})
        assert f"{seconds['loading']:.1f}s to load" in rig.events[-1].summary
    async with running(tmp_path) as rig:
        known = rig.recovery.status("a")["load_time"]
        assert known == about(60)
        assert stored_load_time(tmp_path, "a") == known


@on_virtual_time
async def test_a_groups_load_time_runs_from_the_first_end_until_the_last_serves(tmp_path):
    async with running(tmp_path, "ab") as rig:
        rig["b"].restarter.action = slow_stop
        rig.recovery.restart("a")
        await rig.wait_event("a", "restart_done")
        rig["a"].become(IDLE)
        await rig.wait_event("b", "restart_done")
        await asyncio.sleep(20)
        rig["b"].become(IDLE)
        await rig.wait_until_done("a")
        assert rig.recovery.load_time("a") == rig.recovery.load_time("b") == about(23)


@on_virtual_time
async def test_a_hook_that_replaced_nothing_teaches_no_load_time(tmp_path):
    async with running(tmp_path) as rig:
        rig["a"].restarter.is_hook = True
        rig["a"].become(WEDGED)
        await rig.wait_event("a", "restart_done")
        rig["a"].become(IDLE)
        await rig.wait_until_done("a")
        assert rig.kinds("a")[-1] == "recovered" and rig.recovery.load_time("a") is None


@on_virtual_time
async def test_the_load_of_an_engine_that_something_else_started_is_learnt(tmp_path):
    async with running(tmp_path, dry_run=True) as rig:
        rig["a"].become(DOWN)
        await rig.wait_decision("a", "dry_run")
        rig["a"].become(STARTING)
        started = time.monotonic()
        rig["a"].processes[0].age = lambda: time.monotonic() - started
        await rig.wait_decision("a", "starting")
        await asyncio.sleep(40)
        rig["a"].become(IDLE)
        assert await eventually(lambda: stored_load_time(tmp_path, "a"), 5) == about(40)


def test_a_history_that_is_missing_old_or_damaged_has_no_load_time(tmp_path):
    assert stored_load_time(tmp_path, "sglang") is None
    shutil.copy(RELEASES / "48b1111/state/recovery.json", tmp_path)
    assert stored_load_time(tmp_path, "sglang") is stored_load_time(tmp_path, "other") is None
    (tmp_path / "recovery.json").write_text("{")
    assert stored_load_time(tmp_path, "sglang") is None
    assert [path.name for path in tmp_path.iterdir()] == ["recovery.json"]
