"""What a router's watchdog makes of its engines' reports, and what those believe of its word."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec import structs

from sglang_watchdog.checks.cache.reads import Fault
from sglang_watchdog.checks.health.assessment import Assessment, HealthReason, State
from sglang_watchdog.checks.health.facts import Facts
from sglang_watchdog.checks.health.routed_service import RoutedEngine
from sglang_watchdog.checks.health.rules.router import unattended_outage
from sglang_watchdog.checks.health.settings import HealthSettings
from sglang_watchdog.engine.roles import Role
from sglang_watchdog.engine.router_workers import listed_workers
from sglang_watchdog.engine.topology import Topology
from sglang_watchdog.incidents.joining import Elsewhere, Joining
from sglang_watchdog.recovery.history_record import RestartHistory
from sglang_watchdog.recovery.interfaces import PartnerState
from sglang_watchdog.recovery.policy import DecisionReason, Situation, decide, follows_partner
from sglang_watchdog.recovery.remedies.trouble import Trouble
from sglang_watchdog.recovery.settings import RecoverySettings, Remedy
from sglang_watchdog.service.fleet.messages import (
    Description,
    EngineReport,
    MemberReply,
    RouterQuestion,
    seal,
    unseal,
)
from sglang_watchdog.service.fleet.reporting import Reporting
from sglang_watchdog.service.fleet.roster import Roster
from sglang_watchdog.store.records import IncidentKind
from sglang_watchdog.wire.marks import Proofs

PREFILL, DECODE = Role.PREFILL, Role.DECODE
SHARED = Proofs([b"the fleet's token"])


def report(name, role=DECODE, state=State.HEALTHY, **fields):
    reason = HealthReason.IDLE if state is State.HEALTHY else HealthReason.SCHEDULER_STALLED
    return EngineReport(
        name=name,
        assessment=Assessment(state, reason, "It is so.", role=role),
        routed=RoutedEngine(role, state is State.HEALTHY, restart_coming=True),
        **{"partner": PartnerState(name, state)} | fields,
    )


def roster_of(unwatched=(), **roles):
    roster = Roster()
    roster.take_list({f"http://{name}": role for name, role in roles.items()}, -math.inf, 100)
    for name in roles.keys() - set(unwatched):
        roster.heard(roster.members[f"http://{name}"], report(name, roles[name]), 100)
    return roster


def states(roster, now=100):
    return {each.name: each.assessment.state for each in roster.behind(now).engines}


def test_dp_ranks_are_one_engine_and_any_other_document_is_no_list():
    workers = [{"url": f"http://a:1@{rank}", "worker_type": "decode"} for rank in range(8)]
    assert listed_workers({"workers": [*workers, {"url": "http://b:1/"}]}) == {
        "http://a:1": DECODE,
        "http://b:1": Role.REGULAR,
    }
    assert listed_workers({"workers": ["a"]}) is listed_workers({}) is None


@pytest.mark.parametrize(
    ("roster", "has_partner"),
    [
        (roster_of(p=PREFILL, d=DECODE), True),
        (roster_of(p=PREFILL, d=DECODE, e=DECODE), False),
        (roster_of(p=PREFILL, q=PREFILL, d=DECODE), False),
        (roster_of(p=PREFILL, q=PREFILL, d=DECODE, unwatched=["q"]), False),
    ],
)
def test_only_the_sole_engines_of_their_roles_are_partners(roster, has_partner):
    (peer,) = roster.behind(100).peers[PREFILL]
    assert (peer.partner is not None) == has_partner


def test_a_healthy_peer_clears_nobody_while_another_is_not_watched():
    assert (
        roster_of(p=PREFILL, d=DECODE, e=DECODE, unwatched=["e"]).behind(100).peers[PREFILL] == ()
    )


def test_an_engine_is_told_of_its_peers_in_a_few_reports_however_many_they_are():
    roster = roster_of(p=PREFILL, **{f"d{n}": DECODE for n in range(500)})
    roster.heard(roster.members["http://d7"], report("d7", state=State.WEDGED), 100)
    assert [each.name for each in roster.behind(100).peers[PREFILL]] == ["d7", "d499"]


@pytest.mark.parametrize(
    ("lasted", "refuses", "state", "gone"),
    [
        (2, False, State.HEALTHY, False),
        (4, False, State.DOWN, False),
        (25, False, State.DOWN, True),
        (25, True, State.DOWN, False),  # It is stopping, and its open requests may still finish.
    ],
)
def test_a_watchdog_that_cannot_be_reached(lasted, refuses, state, gone):
    roster = roster_of(p=PREFILL, d=DECODE)
    member = roster.members["http://d"]
    member.failing_since, member.refuses = 100, refuses
    behind = roster.behind(100 + lasted)
    (found,) = behind.peers[PREFILL]
    assert (found.assessment.state, found.routed.gone) == (state, gone)
    assert found.routed.restart_coming
    assert (found.partner is None) == behind.assumed == (state is State.DOWN)


def test_a_dead_engine_that_stays_listed_is_blamed_only_until_it_has_been_replaced():
    roster = roster_of(p=PREFILL, d=DECODE, e=DECODE)
    roster.members["http://d"].failing_since = 100
    assert [[e.name for e in roster.behind(at).peers[PREFILL]] for at in (130, 200)] == [
        ["d", "e"],
        ["e"],
    ]
    roster.members["http://e"].failing_since = 190
    assert states(roster, 200) == {"p": State.HEALTHY, "d": State.DOWN, "e": State.DOWN}


def test_one_that_was_never_heard_is_not_called_down():
    roster = roster_of(p=PREFILL, d=DECODE, unwatched=["d"])
    roster.members["http://d"].failing_since = 100
    assert states(roster, 1000) == {"p": State.HEALTHY}


def test_the_last_engine_of_a_role_is_kept_until_it_is_replaced_or_not_needed():
    for listed, served_at in [({"http://e": DECODE}, 0), ({}, 150)]:
        roster = roster_of(p=PREFILL, d=DECODE)
        roster.take_list({"http://p": PREFILL}, 0, 110)
        assert "d" in states(roster)
        roster.take_list({"http://p": PREFILL} | listed, served_at, 200)
        assert "d" not in states(roster)


def test_engines_with_one_name_are_told_apart():
    roster = roster_of(a=DECODE, b=DECODE, p=PREFILL, unwatched="ab")
    for url in ("http://a", "http://b"):
        roster.heard(roster.members[url], report("sglang"), 100)
    assert states(roster).keys() == {"p", "sglang", "sglang@b"}


@pytest.mark.parametrize(
    ("served_at", "was_paged", "now", "pages"),
    [
        (90, False, 119, False),
        (90, False, 121, True),
        (110, False, 121, False),  # Requests get through, so the fault is only in the exchange.
        (90, True, 500, False),
        (-math.inf, False, 1000, False),  # Its engines may be loading.
        (-math.inf, False, 2000, True),
    ],
)
def test_a_router_pages_for_an_engine_only_if_nobody_else_can(served_at, was_paged, now, pages):
    roster = roster_of(p=PREFILL, d=DECODE)
    member = roster.members["http://d"]
    member.report = structs.replace(member.report, outage_is_paged=was_paged)
    member.failing_since = 100
    facts = Facts(0, Role.ROUTER)
    facts.ranks[0].answered_at = served_at
    facts.peers = {each.name: each.assessment for each in roster.behind(now).engines}
    found = unattended_outage(facts, HealthSettings(), now)
    assert bool(found) == pages and not (found and found.restartable)


class Engine:
    """The engine's side, with a clock that is far from the router's."""

    def __init__(self):
        self.now, self.ticket = 5000.0, None
        own = report("p", PREFILL, description=Description(7.0, arguments={"tp_size": 8}))
        self.reporting = Reporting(SHARED, lambda: own, lambda: self.now)

    def question(self, *peers, router="router", **fields):
        router = report(router, Role.ROUTER)
        known = {"nonce": b"n", "ticket": self.ticket, "now": 50.0, "valid_for": 8.0}
        return seal(RouterQuestion(**known, router=router, peers=peers, **fields), SHARED)

    def ask(self, *peers, **fields):
        reply = unseal(
            self.reporting.answer(self.question(*peers, **fields))[1], MemberReply, SHARED
        )
        self.ticket = reply.ticket
        return reply.engine


def test_a_question_is_believed_only_with_a_fresh_ticket_from_this_process():
    engine, other = Engine(), Engine()
    engine.ask(report("d"))
    assert engine.reporting.routers == []
    overheard = engine.question(report("d"))
    other.reporting.answer(overheard)
    engine.now += 9
    engine.reporting.answer(overheard)
    assert engine.reporting.routers == other.reporting.routers == []
    engine.ask()
    engine.ask(report("d"))
    assert [each.name for each in engine.reporting.peers] == ["d"]


def test_a_damaged_question_or_one_with_another_secret_is_refused():
    engine, rng = Engine(), random.Random(28)
    sound = engine.question(report("d"))
    for _ in range(200):
        at = rng.randrange(len(sound))
        damaged = sound[:at] + bytes([sound[at] ^ rng.randrange(1, 256)]) + sound[at + 1 :]
        assert engine.reporting.answer(damaged) == (403, b"")
    body = sound.partition(b"\n")[2]
    assert engine.reporting.answer(SHARED.value + b"\n" + body)[0] == 403
    assert engine.reporting.answer(Proofs([b"other"]).sign(body) + b"\n" + body)[0] == 403
    assert engine.reporting.answer(SHARED.sign(b"\xc1") + b"\n\xc1")[0] == 422


def test_the_flags_are_sent_once_for_a_launch():
    engine = Engine()
    assert engine.ask(described=3.0).description.arguments == {"tp_size": 8}
    assert engine.ask(described=7.0).description is None


def test_times_are_moved_to_the_own_clock_and_a_silent_router_leaves_only_blame():
    engine, failed = Engine(), report("d", state=State.WEDGED)
    restarting = structs.replace(failed, partner=replace(failed.partner, restarted_at=48.0))
    engine.ask()
    engine.ask(restarting, report("e"))
    assert engine.reporting.partner.restarted_at == 4998.0
    engine.now += 9
    assert (engine.reporting.partner, engine.reporting.routers) == (None, [])
    assert [each.name for each in engine.reporting.peers] == ["d"]
    engine.now += 300
    assert engine.reporting.peers == []


@pytest.mark.parametrize(
    ("serving_since", "own_restart_ended", "now", "follows"),
    [
        (0, None, 101, True),
        (0, 90, 101, True),
        (0, 105, 110, False),  # It has followed, or both failed together.
        (103, None, 110, False),
        (math.inf, None, 101, False),
        (0, None, 200, False),
    ],
)
def test_a_partners_restart_is_followed_once(serving_since, own_restart_ended, now, follows):
    history = RestartHistory()
    if own_restart_ended:
        history = history.attempted(Remedy.RESTART, 80).ended(own_restart_ended)
    assert follows_partner(100, True, serving_since, history, now) == follows


def test_a_restart_that_is_over_is_followed_only_at_once():
    assert [follows_partner(100, False, 0, RestartHistory(), at) for at in (101, 110)] == [1, 0]


def test_following_needs_no_budget_but_obeys_a_pause_and_a_dry_run():
    situation = Situation(State.HEALTHY, follows_partner=True, partner_starting=True)
    spent = RestartHistory()
    for at in (1, 2, 3):
        spent = spent.attempted(Remedy.RESTART, at)
    assert decide(situation, spent, RecoverySettings(), 10).reason is DecisionReason.PARTNER
    assert decide(situation, spent.paused(99), RecoverySettings(), 10).remedy is None
    assert decide(situation, spent, RecoverySettings(dry_run=True), 10).remedy is None


@pytest.mark.parametrize(
    ("theirs", "pages_at"),
    [({}, 5), ({("degraded", "slow")}, 5), ({("degraded", "errors")}, 359)],
)
def test_a_router_pages_what_no_engine_does_or_what_outlasts_that_ones_page(theirs, pages_at):
    kind = IncidentKind.DEGRADED
    joining = Joining(SimpleNamespace(open_incident=lambda *_: None), Topology({}))

    def is_left(now):
        open_there = frozenset(theirs if 2 <= now < 60 else ())
        joining.elsewhere["router"] = Elsewhere(frozenset({kind}), open_there)
        return joining.leaves_to_others("router", kind, "errors", now)

    assert next(now for now in range(1000) if not is_left(now)) == pages_at


@pytest.mark.parametrize(
    ("now", "open_since", "unwatched", "dropped", "lost_before"),
    [
        (110, 109, (), False, None),  # It may yet come back.
        (125, 124, (), False, 122),
        (125, 124, (), True, 122),
        (125, 50, (), False, 48),  # The other has had a request for long, which may be that one.
        (125, 124, ["b"], False, None),
        (900, 899, (), False, 300),
    ],
)
def test_only_a_request_that_no_other_replica_can_have_is_lost_with_a_dead_one(
    now, open_since, unwatched, dropped, lost_before
):
    roster = roster_of(a=Role.REGULAR, b=Role.REGULAR, unwatched=unwatched)
    roster.members["http://a"].failing_since = 100
    if not unwatched:
        roster.heard(roster.members["http://b"], report("b", open_since=open_since), now)
    if dropped:
        roster.take_list({"http://b": Role.REGULAR}, 0, 105)
    assert roster.behind(now).lost_before == lost_before


def test_an_engine_that_is_drained_or_no_longer_listed_is_not_called_healthy():
    roster = roster_of(p=PREFILL, d=DECODE)
    roster.heard(roster.members["http://p"], report("p", PREFILL, drained=True), 100)
    roster.take_list({"http://p": PREFILL}, 0, 100)
    assert states(roster, 104) == {"p": State.BUSY, "d": State.DOWN}
    roster.heard(roster.members["http://d"], report("d", state=State.STARTING), 104)
    assert states(roster, 105)["d"] is State.STARTING


def test_routers_that_name_different_partners_leave_none():
    engine = Engine()
    engine.ask()
    engine.ask(report("d"))
    assert engine.reporting.partner.name == "d"
    engine.ask(report("e"), router="another")
    assert engine.reporting.partner is None


def test_no_remedy_restarts_a_router():
    settings = RecoverySettings(spike_remedies=["restart"], restart_on_corruption=True)
    for found in ({"spiking": True}, {"fault": Fault.CACHE}):
        situation = Situation(State.HEALTHY, trouble=Trouble(0, at_router=True, **found))
        decision = decide(situation, RestartHistory(), settings, 10)
        assert decision.remedy is None and "restart its engines" in decision.summary
