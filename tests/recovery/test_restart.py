"""Every restart reports how it ended, whatever goes wrong on the way."""

import errno
import time

import pytest
from structlog.testing import capture_logs

from sglang_watchdog.engine.processes import ProcessStatus
from support.recovery_rig import DOWN, IDLE, WEDGED, Process, running
from support.waiting import eventually

NO_DESCRIPTORS = OSError(errno.EMFILE, "Too many open files")


async def bug(*_):
    raise KeyError("a bug")


@pytest.fixture
def faults():
    """The exceptions that have been logged so far, by the names of their types."""
    with capture_logs() as lines:
        yield lambda: [line["fault"].split()[0] for line in lines if "fault" in line]


async def test_a_passing_error_while_looking_for_the_old_engine_does_not_fail_the_restart(tmp_path):
    async with running(tmp_path) as rig:
        rig["a"].restarter.is_hook = True
        rig["a"].processes = (Process(*[NO_DESCRIPTORS] * 3, ProcessStatus.DEAD),)
        rig.recovery.restart("a")
        await eventually(lambda: not rig["a"].assessment.ready, 5)
        rig["a"].become(IDLE)
        await rig.wait_until_done("a")
        assert rig.kinds("a") == ["restart_started", "restart_done", "recovered"]


async def test_a_passing_error_while_killing_the_old_engine_does_not_fail_the_restart(tmp_path):
    async with running(tmp_path) as rig:
        rig["a"].restarter.action = lambda replacement: replacement.kill_old()
        rig["a"].processes = (Process(*[NO_DESCRIPTORS] * 3, ProcessStatus.DEAD),)
        rig.recovery.restart("a")
        await rig.wait_event("a", "restart_done")


async def test_a_bug_fails_the_restart_so_that_the_next_outage_is_paged(tmp_path, faults):
    async with running(tmp_path, dry_run=True) as rig:
        rig["a"].restarter.is_hook = True
        rig["a"].processes = (Process(KeyError("a bug")),)
        rig.recovery.restart("a")
        await rig.wait_until_done("a")
        assert rig.kinds("a")[-1] == "restart_failed" and "KeyError" in faults()
        rig["a"].become(DOWN)
        assert rig.paged() == [("a", "down")]


async def test_a_bug_in_one_member_leaves_the_other_to_recover(tmp_path, faults):
    async with running(tmp_path, "ab") as rig:
        rig["b"].restarter.is_hook = True
        rig["b"].processes = (Process(KeyError("a bug")),)
        rig.recovery.restart("a")
        await rig.wait_event("b", "restart_failed")
        rig["a"].become(IDLE)
        await rig.wait_event("a", "recovered")


async def test_a_restart_that_shutdown_cuts_short_is_reported(tmp_path):
    async with running(tmp_path, "ab") as rig:
        rig.recovery.restart("a")
        await rig.wait_event("b", "restart_done")
    await rig.wait_until_done("a")
    assert [rig.kinds(name)[-1] for name in "ab"] == ["restart_failed"] * 2
    assert rig.paged() == []


async def test_a_bug_in_saving_evidence_is_logged_and_the_restart_goes_on(tmp_path, faults):
    async with running(tmp_path) as rig:
        rig["a"].save_evidence = bug
        rig["a"].become(WEDGED)
        await rig.wait_event("a", "restart_done")
        assert faults() == ["KeyError"]


async def test_a_bug_before_the_action_is_logged_and_ends_the_hold(tmp_path, faults):
    async with running(tmp_path) as rig:
        rig["a"].traffic = lambda: {}["a bug"]
        rig.recovery.restart("a")
        await rig.wait_until_done("a")
        await eventually(faults, 5)
        assert faults() == ["KeyError"] and not rig["a"].held and rig.events == []


async def test_a_bug_in_asking_the_supervisor_does_not_block_restarts(tmp_path, faults):
    async with running(tmp_path) as rig:
        rig["a"].restarter.supervision = bug
        rig["a"].become(WEDGED)
        await rig.wait_event("a", "restart_done")
        assert "KeyError" in faults()


async def test_a_bug_in_a_flush_is_reported(tmp_path, faults):
    async with running(tmp_path, spike_remedies=["flush_cache"]) as rig:
        rig["a"].flush_cache, rig["a"].spiking = bug, True
        await rig.wait_event("a", "remedy_failed")
        assert faults() == ["KeyError"] and not rig["a"].held


@pytest.mark.parametrize("known_gone", ["before", "during", "never"])
async def test_only_connections_from_before_the_old_engine_was_gone_are_cut(tmp_path, known_gone):
    """When the old engine is never seen to go, the end of the hook counts as that moment."""
    async with running(tmp_path) as rig:
        engine, times = rig["a"], {}

        async def hook(replacement):
            times["began"] = time.monotonic()
            if known_gone == "during":
                engine.processes[0].answers = [ProcessStatus.DEAD]
                await eventually(lambda: not engine.assessment.ranks, 5)
            times["ending"] = time.monotonic()

        engine.restarter.is_hook, engine.restarter.action = True, hook
        times["failed"] = time.monotonic()
        engine.become(DOWN if known_gone == "before" else WEDGED)
        await rig.wait_event("a", "restart_done")
        times["done"] = time.monotonic()
        engine.become(IDLE)
        await rig.wait_event("a", "recovered")
    spans = {"before": "failed began", "during": "began ending", "never": "ending done"}
    earliest, latest = (times[name] for name in spans[known_gone].split())
    [opened_before] = engine.abandoned
    assert earliest <= opened_before <= latest
