"""Which remedy is chosen, how it is judged, and when it is lifted. The tests set the time."""

import time

import pytest

from sglang_watchdog.checks.cache.reads import Corruption, Fault, Read, Source
from sglang_watchdog.checks.health.assessment import State
from sglang_watchdog.recovery.history_record import RestartHistory
from sglang_watchdog.recovery.policy import Situation, decide
from sglang_watchdog.recovery.remedies.check import JudgedResponse
from sglang_watchdog.recovery.remedies.trouble import Trouble
from sglang_watchdog.recovery.settings import RecoverySettings, Remedy
from support.recovery_rig import Rig, running

BYPASS, FLUSH, CAP = Remedy.BYPASS_CACHE, Remedy.FLUSH_CACHE, Remedy.CAP_CONCURRENCY
RESTART = Remedy.RESTART
ALL = BYPASS, FLUSH, CAP, RESTART


def tried_in_turn(trouble, **settings):
    settings = RecoverySettings(**{"spike_remedies": ALL} | settings)
    situation, history, now = Situation(State.HEALTHY, trouble=trouble), RestartHistory(), 0
    while (decision := decide(situation, history, settings, now := now + 1000)).remedy:
        history = history.attempted(decision.remedy, now)
    return tuple(attempt.remedy for attempt in history.attempts), decision.summary


@pytest.mark.parametrize(
    ("trouble", "may_restart", "remedies"),
    [
        ({"spiking": True}, False, ALL),
        ({"fault": Fault.CACHE}, False, (BYPASS, FLUSH, CAP)),
        ({"fault": Fault.CACHE}, True, ALL),
        ({"fault": Fault.COMPUTATION}, False, (CAP,)),
        ({"fault": Fault.COMPUTATION}, True, (CAP, RESTART)),
        ({"fault": Fault.TRANSFER}, True, (CAP,)),
        ({"fault": Fault.KV_CANARY}, True, ()),
        ({"spiking": True, "fault": Fault.KV_CANARY}, False, ALL),
        ({"spiking": True, "fault": Fault.TRANSFER}, False, (CAP, RESTART)),
        ({"spiking": True, "fault_behind": Fault.COMPUTATION}, False, (CAP, RESTART)),
    ],
)
def test_only_remedies_that_fit_are_tried(trouble, may_restart, remedies):
    assert tried_in_turn(Trouble(0, **trouble), restart_on_corruption=may_restart)[0] == remedies


def test_on_call_learns_why_a_listed_remedy_is_not_used():
    assert tried_in_turn(Trouble(0, fault=Fault.COMPUTATION), spike_remedies=[FLUSH, RESTART]) == (
        (),
        "A computation fault is not cured by flush_cache. "
        "A restart for it needs recovery.restart_on_corruption.",
    )


@pytest.mark.parametrize(
    ("settings", "history", "reason"),
    [
        ({}, RestartHistory(), "corruption"),
        ({"spike_remedies": []}, RestartHistory(), "nothing_wrong"),
        ({"dry_run": True}, RestartHistory(), "dry_run"),
        ({}, RestartHistory().paused(2000), "paused"),
        ({"max_restarts": 1}, RestartHistory().attempted(BYPASS, 1), "backing_off"),
        ({}, RestartHistory().attempted(FLUSH, 999), "corruption"),
    ],
)
def test_a_bypass_obeys_the_policy(settings, history, reason):
    situation = Situation(State.HEALTHY, trouble=Trouble(900, fault=Fault.CACHE))
    settings = RecoverySettings(**{"spike_remedies": [BYPASS]} | settings)
    assert decide(situation, history, settings, 1000).reason == reason


class Case:
    """One engine's `Remedies`, stepped by hand."""

    def __init__(self, state_dir):
        self.settings = RecoverySettings(spike_remedies=ALL)
        self.rig = Rig(state_dir, "a", self.settings)
        self.engine, self.remedies = self.rig["a"], self.rig.recovery.remedies["a"]

    async def apply(self, remedy, fault=None):
        self.engine.spiking = fault is None
        self.engine.corruption = fault and Corruption(fault, "", 0)
        self.step()
        await self.remedies.apply(remedy, self.settings)

    def step(self, later=0):
        self.remedies.step(self.settings, time.monotonic() + later)
        return [each["outcome"] for each in self.remedies.status(time.monotonic())]

    def respond(self, count, *, age=0, bad=False, **fields):
        for _ in range(count):
            self.remedies.on_response(JudgedResponse(time.monotonic() - age, bad, **fields))

    def read(self, count, source, wrong=False):
        self.engine.reads += [Read(time.monotonic(), source, wrong=wrong)] * count

    @property
    def said(self):
        return self.rig.events[-1].summary


@pytest.fixture
async def case(tmp_path):
    return Case(tmp_path)


async def test_a_cap_that_cured_the_leak_holds_while_the_spike_is_still_open(case):
    case.respond(12, bad=True)
    await case.apply(CAP)
    case.respond(10, age=5, bad=True)
    case.respond(40)
    assert case.step(301) == ["helped"]
    assert case.said.startswith(
        "The cap on concurrency helped: since then, 0 of 40 responses were bad, against 12 of 12 "
        "before. Production is capped at 32 concurrent requests until "
    )
    case.respond(1, bad=True)
    case.step(302)
    situation = Situation(State.HEALTHY, trouble=case.remedies.trouble)
    assert decide(situation, RestartHistory(), case.settings, 1e9).reason == "remedy_holds"
    case.engine.spiking = False
    assert case.step(2000) == ["helped"] and case.engine.limit == 32
    case.step(2200)
    assert case.engine.limit is None and case.rig.kinds("a")[-1] == "cap_lifted"


async def test_clean_responses_without_tools_do_not_hide_a_leak_with_tools(case):
    await case.apply(CAP)
    case.respond(1000)
    case.respond(6, bad=True, has_tools=True)
    assert case.step() == ["not_helped"] and case.remedies.trouble.holding is None
    assert "6 of 6 responses to requests with tools" in case.said and "is capped" in case.said


async def test_a_flush_has_helped_only_once_the_probes_let_the_fault_go(case):
    await case.apply(FLUSH, Fault.CACHE)
    case.read(30, Source.DEVICE)
    assert case.step(301) == ["checking"]
    case.engine.corruption = None
    assert case.step() == ["helped"] and "0 of 30 reads were wrong" in case.said


@pytest.mark.parametrize(("wrong", "outcome"), [(1, "unknown"), (2, "not_helped")])
async def test_wrong_reads_after_a_flush_let_the_next_remedy_come(case, wrong, outcome):
    await case.apply(FLUSH, Fault.CACHE)
    case.read(100, Source.DEVICE)
    case.read(wrong, Source.DEVICE, wrong=True)
    assert case.step(301) == [outcome] and case.remedies.trouble.holding is None


async def test_requests_that_take_no_salt_end_the_wait_for_a_bypass_but_not_the_bypass(case):
    await case.apply(BYPASS, Fault.CACHE)
    case.read(5, Source.UNCACHED)
    case.respond(20)
    case.engine.unsalted = 5
    assert case.step() == ["not_helped"] and "5 of 20 requests could still use" in case.said
    assert case.engine.bypassed and case.remedies.trouble.holding is None


async def test_without_probes_nothing_is_claimed_and_the_next_remedy_may_come(case):
    await case.apply(FLUSH, Fault.CACHE)
    assert case.step(299) == ["checking"]
    assert case.step(301) == ["unknown"] and case.remedies.trouble.holding is None


@pytest.mark.parametrize(
    ("responses", "outcome", "words"),
    [
        ([(20, {"cached": False})], "helped", "confirms the bypass for 20 of 20"),
        ([(20, {})], "helped", "no response confirms the bypass"),
        (
            [(99, {"cached": False}), (1, {"cached": True})],
            "partly_helped",
            "1 of 100 requests could",
        ),
        ([(20, {"cached": True})], "not_helped", "20 of 20 requests could still use the cache"),
        ([(20, {"salt_dropped": True})], "not_helped", "20 of 20 requests could still use"),
        ([(20, {"salt_dropped": True, "cached": False})], "helped", "for 20 of 20"),
        ([(20, {"cached": True, "age": 5})], "helped", "no response confirms the bypass"),
    ],
)
async def test_a_bypass_is_claimed_only_as_far_as_responses_allow(case, responses, outcome, words):
    await case.apply(BYPASS, Fault.CACHE)
    case.read(5, Source.UNCACHED)
    case.read(5, Source.DEVICE, wrong=True)
    for count, fields in responses:
        case.respond(count, **fields)
    assert case.step() == [outcome] and words in case.said and case.engine.bypassed


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda case: case.step(3601), "expired (recovery.bypass_for), although the cache is"),
        (lambda case: setattr(case.engine, "corruption", None), "no longer find the fault"),
        (lambda case: case.read(3, Source.UNCACHED, wrong=True), "did not help"),
        (lambda case: setattr(case, "settings", RecoverySettings()), "no longer in recovery."),
        (
            lambda case: setattr(case.engine, "corruption", Corruption(Fault.COMPUTATION, "", 0)),
            "does not fit a computation fault",
        ),
    ],
)
async def test_a_bypass_is_lifted(case, change, words):
    await case.apply(BYPASS, Fault.CACHE)
    case.read(5, Source.UNCACHED)
    assert case.step() == ["helped"] and case.engine.bypassed
    change(case)
    case.step()
    assert case.rig.kinds("a")[-1] == "bypass_lifted" and words in case.said
    assert not case.engine.bypassed and not getattr(case.remedies.trouble, "holding", None)


async def test_a_new_spike_does_not_prolong_a_bypass(case):
    await case.apply(BYPASS)
    case.engine.spiking = False
    case.step()
    case.engine.spiking = True
    case.step()
    assert case.remedies.trouble.in_force == {BYPASS}
    case.step(3601)
    assert not case.engine.bypassed


@pytest.mark.parametrize("remedy", [BYPASS, CAP])
async def test_nothing_is_said_to_be_in_force_without_a_relay(case, remedy):
    case.engine.carries_clients = False
    await case.apply(remedy, Fault.CACHE)
    assert case.said == f"Neither this engine nor its router has a relay for {remedy}."
    assert case.remedies.trouble.in_force == set() and case.remedies.trouble.refuted


async def test_a_corruption_restarts_an_engine_whose_operator_has_asked_for_that(tmp_path):
    async with running(tmp_path, spike_remedies=[RESTART], restart_on_corruption=True) as rig:
        rig["a"].corruption = Corruption(Fault.CACHE, "", 0)
        await rig.wait_event("a", "restart_done")
        assert rig["a"].restarter.restarts == 1 and rig.events[0].reason == "corruption"
