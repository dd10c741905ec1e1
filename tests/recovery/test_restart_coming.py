"""Requests are held only for a restart that will come."""

from dataclasses import replace

import pytest

from sglang_watchdog.recovery.errors import RestartError
from sglang_watchdog.recovery.policy import SupervisorStatus
from support.recovery_rig import DOWN, IDLE, STARTING, UNPROVEN_WEDGE, WEDGED, running
from support.waiting import eventually


async def refuse(replacement):
    raise RestartError("it was refused")


async def spend_the_budget(rig):
    rig["a"].become(WEDGED)
    await rig.wait_event("a", "restart_done")
    assert rig.recovery.restart_coming("a")
    rig["a"].become(IDLE)
    await rig.wait_until_done("a")


async def test_a_restart_is_coming_while_the_policy_only_waits(tmp_path):
    async with running(tmp_path) as rig:
        assert rig.recovery.restart_coming("a")
        rig["a"].become(UNPROVEN_WEDGE)
        await rig.wait_decision("a", "too_early")
        assert rig.recovery.restart_coming("a")
        rig.recovery.begin_shutdown()
        assert not rig.recovery.restart_coming("a")


async def test_none_is_coming_for_an_engine_stopped_on_purpose_until_it_starts(tmp_path):
    async with running(tmp_path) as rig:
        rig["a"].restarter.supervisor = SupervisorStatus.STOPPED
        rig["a"].become(DOWN)
        await rig.wait_decision("a", "stopped_on_purpose")
        assert not rig.recovery.restart_coming("a")
        rig["a"].restarter.supervisor = SupervisorStatus.RUNNING
        rig["a"].become(IDLE)
        await eventually(lambda: rig.recovery.restart_coming("a"), 5)


async def test_none_is_coming_while_a_required_history_cannot_be_saved(tmp_path):
    (tmp_path / "recovery.draft").mkdir()
    async with running(tmp_path, require_history=True) as rig:
        rig["a"].become(WEDGED)
        await rig.wait_decision("a", "history_unsaved")
        assert not rig.recovery.restart_coming("a")
        rig["a"].become(STARTING)
        assert rig.recovery.restart_coming("a")


async def test_none_is_coming_while_a_partner_is_paused(tmp_path):
    async with running(tmp_path, "ab") as rig:
        await rig.recovery.pause("b", 60, "")
        rig["a"].become(WEDGED)
        await rig.wait_decision("a", "paused")
        assert not rig.recovery.restart_coming("a")
        rig["a"].become(STARTING)
        assert rig.recovery.restart_coming("a")


async def test_none_is_coming_when_the_next_step_is_to_give_up(tmp_path):
    async with running(tmp_path, max_restarts=1) as rig:
        await spend_the_budget(rig)
        rig["a"].become(DOWN)
        await rig.wait_decision("a", "backing_off")
        assert not rig.recovery.restart_coming("a")
        rig["a"].become(STARTING)
        assert rig.recovery.restart_coming("a")


@pytest.mark.parametrize(
    ("assessment", "settings", "decision"),
    [
        (replace(WEDGED, restartable=False), {}, "fault_elsewhere"),
        (WEDGED, {"dry_run": True}, "dry_run"),
    ],
)
async def test_none_is_coming_when_the_policy_declines(tmp_path, assessment, settings, decision):
    async with running(tmp_path, **settings) as rig:
        rig["a"].become(assessment)
        await rig.wait_decision("a", decision)
        assert not rig.recovery.restart_coming("a")


async def test_a_member_whose_last_restart_failed_is_not_held_while_its_partner_loads(tmp_path):
    async with running(tmp_path, "ab", max_restarts=1) as rig:
        rig["b"].restarter.action = refuse
        rig["b"].become(WEDGED)
        await rig.wait_event("b", "restart_failed")
        assert rig["a"].held and rig.recovery.restart_coming("a")
        assert not rig["b"].held and not rig.recovery.restart_coming("b")


async def test_none_is_coming_for_a_member_without_a_restarter(tmp_path):
    async with running(tmp_path, "ab") as rig:
        rig.recovery.engines["b"].restarter = None
        rig.recovery.restart("a")
        await rig.wait_event("a", "restart_done")
        assert not rig.recovery.restart_coming("b")
