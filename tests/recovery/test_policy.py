import time
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_watchdog.checks.cache.reads import Fault
from sglang_watchdog.checks.health.assessment import State
from sglang_watchdog.common.errors import UserError
from sglang_watchdog.recovery.history import HistoryFile
from sglang_watchdog.recovery.history_record import RestartHistory
from sglang_watchdog.recovery.policy import (
    DecisionReason,
    Situation,
    SupervisorStatus,
    decide,
    restart_coming,
)
from sglang_watchdog.recovery.remedies.trouble import Trouble
from sglang_watchdog.recovery.settings import RecoverySettings, Remedy

DEFAULTS = RecoverySettings()
PROVEN = {"state": State.WEDGED, "proven": True}


def after(*times):
    record = RestartHistory()
    for at in times:
        record = record.attempted(Remedy.RESTART, at).served()
    return record


@pytest.mark.parametrize(
    ("situation", "record", "reason"),
    [
        (PROVEN, RestartHistory(), "wedged"),
        ({"state": State.WEDGED, "stalled_for": 118}, RestartHistory(), "too_early"),
        ({"state": State.WEDGED, "stalled_for": 119}, RestartHistory(), "wedged"),
        ({"state": State.WEDGED, "still_for": 28}, RestartHistory(), "too_early"),
        ({"state": State.WEDGED, "still_for": 29}, RestartHistory(), "wedged"),
        (
            {"state": State.DOWN, "restartable": False, "supervisor": SupervisorStatus.DEAD},
            RestartHistory(),
            "down",
        ),
        ({"state": State.STARTING}, RestartHistory(), "starting"),
        ({"state": State.DOWN, "proven": True, "down_for": 9}, RestartHistory(), "too_early"),
        (
            {"state": State.DOWN, "proven": True, "supervisor": SupervisorStatus.DEAD},
            RestartHistory(),
            "down",
        ),
        (
            PROVEN | {"supervisor": SupervisorStatus.RESTARTING},
            RestartHistory(),
            "supervisor_restarting",
        ),
        (PROVEN | {"supervisor": SupervisorStatus.STOPPED}, RestartHistory(), "stopped_on_purpose"),
        (PROVEN | {"restartable": False}, RestartHistory(), "fault_elsewhere"),
        (PROVEN | {"has_restarter": False}, RestartHistory(), "no_restarter"),
        (PROVEN, RestartHistory().paused(10_001), "paused"),
        (PROVEN, RestartHistory().paused(10_000), "wedged"),
        (PROVEN, after(9941), "backing_off"),
        (PROVEN, after(9940), "wedged"),
        (PROVEN, after(9000, 9881), "backing_off"),
        (PROVEN, after(9000, 9880), "wedged"),
        (PROVEN, after(7000, 8000, 9000), "gave_up"),
        (PROVEN, after(6000, 8000, 9000), "wedged"),
    ],
)
def test_the_decision(situation, record, reason):
    assert decide(Situation(**situation), record, DEFAULTS, 10_000).reason == reason


SITUATIONS = st.builds(
    Situation,
    state=st.sampled_from([*State, State.WEDGED, State.WEDGED]),
    proven=st.booleans(),
    stalled_for=st.sampled_from([0, 30, 500]),
    down_for=st.sampled_from([0, 500]),
    trouble=st.none() | st.builds(Trouble, st.just(0.0), st.booleans(), st.sampled_from(Fault)),
)
STEPS = st.lists(
    st.tuples(
        st.sampled_from([1, 59, 61, 130, 900]),
        SITUATIONS,
        st.sampled_from(["", "", "", "pause", "resume", "crash", "cure"]),
    ),
    min_size=30,
    max_size=80,
)


@settings(max_examples=150)
@given(steps=STEPS, dry_run=st.sampled_from([False, False, True]))
def test_no_sequence_exceeds_the_budget_or_restarts_a_healthy_engine(steps, dry_run):
    record, now, restarts, paused_until = RestartHistory(), 0.0, [], 0.0
    for wait, situation, event in steps:
        now += wait
        if event in ("pause", "resume"):
            paused_until = now + 600 * (event == "pause")
            record = record.paused(paused_until)
        elif event == "crash":  # Only what is on disk survives, on another clock.
            stored = msgspec.json.encode(record.shifted(1e9, now + 1e9))
            record = msgspec.json.decode(stored, type=RestartHistory).shifted(-1e9, now)
        elif event == "cure":
            record = record.served()
        decision = decide(situation, record, RecoverySettings(dry_run=dry_run), now)
        if decision.reason is DecisionReason.GAVE_UP:
            record = record.given_up()
        if decision.remedy:
            assert (
                situation.state in (State.WEDGED, State.DOWN)
                and now >= paused_until
                and not dry_run
            )
            assert situation.proven or situation.stalled_for >= 120
            recent = [at for at in restarts if at >= now - 3600]
            assert len(recent) < 3
            assert not recent or now - recent[-1] >= 60 * 2 ** (len(recent) - 1)
            restarts.append(now)
            record = record.attempted(decision.remedy, now)


RARELY = st.sampled_from([False] * 5 + [True])
USUALLY = RARELY.map(lambda rare: not rare)
FAILURES = st.builds(
    Situation,
    state=st.sampled_from([State.WEDGED, State.DOWN]),
    proven=st.booleans(),
    stalled_for=st.sampled_from([0, 500]),
    down_for=st.sampled_from([0, 500]),
    restartable=USUALLY,
    supervisor=st.sampled_from(SupervisorStatus),
    has_restarter=USUALLY,
    partner_starting=RARELY,
    partner_paused=RARELY,
    history_saved=st.booleans(),
)
HISTORIES = st.builds(
    lambda times, uncured, gave_up, paused: msgspec.structs.replace(
        after(*sorted(times)), uncured=uncured, gave_up=gave_up, paused_until=paused * 1e9
    ),
    st.lists(st.sampled_from([0, 6420, 8000, 9900, 9990]), max_size=4),
    st.integers(0, 3),
    RARELY,
    RARELY,
)
SETTINGS = st.builds(RecoverySettings, dry_run=RARELY, require_history=RARELY)


def restart_is_reached(situation, record, limits, now):
    """Let only time pass, which also ends a partner's start-up."""
    for waited in range(0, 1000, 10):
        later = replace(
            situation,
            stalled_for=situation.stalled_for + waited,
            down_for=situation.down_for + waited,
            partner_starting=situation.partner_starting and waited < 300,
        )
        decision = decide(later, record, limits, now + waited)
        if decision.remedy or decision.reason is DecisionReason.GAVE_UP:
            return decision.remedy is Remedy.RESTART
    return False


@settings(max_examples=600)
@given(situation=FAILURES, record=HISTORIES, limits=SETTINGS)
def test_a_restart_is_said_to_be_coming_only_if_waiting_brings_one(situation, record, limits):
    if situation.supervisor is SupervisorStatus.RESTARTING:
        return
    reached = restart_is_reached(situation, record, limits, 10_000)
    if restart_coming(situation, record, limits, 10_000):
        assert reached
    elif reached:  # The budget is spent now, and only the passing of the window restores it.
        assert record.count(Remedy.RESTART, 10_000 - limits.window) >= limits.max_restarts


@settings(max_examples=300)
@given(situation=FAILURES, record=HISTORIES, limits=SETTINGS, loading=st.booleans())
def test_an_engine_that_is_starting_again_is_awaited_unless_recovery_is_off(
    situation, record, limits, loading
):
    if loading:
        situation = replace(situation, state=State.STARTING, supervisor=SupervisorStatus.RUNNING)
    else:
        situation = replace(situation, supervisor=SupervisorStatus.RESTARTING)
    off = record.gave_up or record.is_paused(10_000) or limits.dry_run
    expected = situation.has_restarter and situation.restartable and not off
    assert restart_coming(situation, record, limits, 10_000) == expected


async def test_a_damaged_history_counts_as_a_restart_and_a_newer_one_is_refused(tmp_path):
    (tmp_path / "recovery.json").write_text("{nonsense")
    history = HistoryFile(tmp_path, ["e"])
    assert len(history.records["e"].attempts) == 1
    await history.save()
    assert len(HistoryFile(tmp_path, ["e"]).records["e"].attempts) == 1
    (tmp_path / "recovery.json").write_text('{"version": 99}')
    with pytest.raises(UserError, match="newer"):
        HistoryFile(tmp_path, ["e"])


async def test_a_wall_clock_that_is_ahead_at_the_start_ends_no_pause(tmp_path, monkeypatch):
    until = time.monotonic() + 600
    await HistoryFile(tmp_path, ["e"]).update(["e"], lambda old: old.paused(until))
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 40 * 86400)
    assert HistoryFile(tmp_path, ["e"]).records["e"].is_paused(time.monotonic())
