"""Which restarts open an incident, and so page someone."""

import asyncio

import pytest

from sglang_watchdog.recovery.errors import RestartError
from support.recovery_rig import DOWN, IDLE, WEDGED, running


async def refuse(replacement):
    raise RestartError("it was refused")


def give_cause(rig, cause):
    if cause == "manual":
        rig.recovery.restart("a")
    elif cause == "leak_spike":
        rig["a"].spiking = True
    else:
        rig["a"].become({"down": DOWN, "wedged": WEDGED}[cause])


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize(
    ("cause", "pages"),
    [("down", [("a", "down")]), ("wedged", [("a", "wedge")]), ("manual", []), ("leak_spike", [])],
)
async def test_a_healthy_partner_is_not_paged(tmp_path, order, cause, pages):
    async with running(tmp_path, order, spike_remedies=["restart"]) as rig:

        async def kill_partner(replacement):
            rig["b"].become(DOWN)

        rig["b"].restarter.action = kill_partner
        give_cause(rig, cause)
        for name in order:
            await rig.wait_event(name, "restart_done")
            rig[name].become(IDLE)
        await rig.wait_until_done("a")
        assert rig.paged() == pages


async def test_a_partner_that_goes_down_before_its_turn_is_not_paged(tmp_path):
    """The first member's command may stop both, and a decode server stalls without its prefill."""
    async with running(tmp_path, "ab") as rig:

        async def kill_both(replacement):
            rig["b"].become(DOWN)
            await asyncio.sleep(0)

        rig["a"].restarter.action = kill_both
        rig.recovery.restart("a")
        await rig.wait_event("b", "restart_done")
        assert rig.paged() == []


async def test_a_partner_that_does_not_come_back_is_paged(tmp_path):
    async with running(tmp_path, "ab") as rig:
        rig["a"].become(DOWN)
        await rig.wait_event("b", "restart_done")
        assert rig.paged() == [("a", "down")]
        rig["b"].become(DOWN)
        await rig.wait_event("b", "restart_failed")
        assert rig.paged() == [("a", "down"), ("b", "down")]
        assert "The restart of b failed" in rig.ledger.incidents[1].action


async def test_a_partner_that_is_never_restarted_is_paged_only_when_it_fails_later(tmp_path):
    async with running(tmp_path, "ab") as rig:
        rig["a"].restarter.action = refuse
        rig["a"].become(DOWN)
        await rig.wait_event("a", "restart_failed")
        await rig.wait_until_done("a")
        assert rig.paged() == [("a", "down")]
        assert not rig["b"].restarter.restarts and not rig["b"].held
        rig["b"].become(WEDGED)
        assert rig.paged() == [("a", "down"), ("b", "wedge")]


async def test_the_incident_of_a_member_that_is_never_restarted_says_why(tmp_path):
    async with running(tmp_path, "ab") as rig:
        rig["a"].restarter.action = refuse
        rig["b"].become(DOWN)
        await rig.wait_event("b", "restart_failed")
        assert rig.paged() == [("b", "down")]
        [failure] = [each for each in rig.events if each.kind == "restart_failed"][1:]
        assert "a comes before it, and was not restarted" in failure.summary


async def test_members_after_a_failed_one_are_not_held_while_an_earlier_one_loads(tmp_path):
    async with running(tmp_path, "abc") as rig:
        rig["b"].restarter.action = refuse
        rig.recovery.restart("a")
        await rig.wait_event("b", "restart_failed")
        assert [rig[name].held for name in "abc"] == [True, False, False]
