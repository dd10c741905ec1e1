"""Whose fault a silent router is, as a table."""

import pytest
from prometheus_client import CollectorRegistry

from sglang_watchdog.checks.health.assessment import Assessment, HealthReason, State
from sglang_watchdog.checks.health.facts import Facts, Rank
from sglang_watchdog.checks.health.metrics import HealthMetrics
from sglang_watchdog.checks.health.rules.engine import assess
from sglang_watchdog.checks.health.settings import HealthSettings
from sglang_watchdog.engine.roles import Role

NOW = 100_000.0
IDLE, SUSPECT = (State.HEALTHY, HealthReason.IDLE), (State.SUSPECT, HealthReason.NO_PROGRESS)
WEDGED, DOWN = (State.WEDGED, HealthReason.NO_PROGRESS), (State.DOWN, HealthReason.PROCESS_GONE)
STARTING = (State.STARTING, HealthReason.NOT_SERVED_YET)
WAITING = (State.WEDGED, HealthReason.PEER_STUCK)


def peer(role, state, answered=1):
    return Assessment(*state, "", role=role, answered_at=NOW - answered)


def pair(prefill, decode, answered=1):
    return {"p": peer(Role.PREFILL, prefill, answered), "d": peer(Role.DECODE, decode, answered)}


def replicas(*states):
    return {f"r{number}": peer(Role.REGULAR, state) for number, state in enumerate(states)}


def silent(seconds, peers, role=Role.ROUTER, **more):
    rank = Rank(canary_due_since=NOW - seconds, canary_ok_at=NOW - seconds - 1)
    return Facts(0.0, role, has_served=True, ranks={0: rank}, peers=peers, **more)


TABLE = {
    "decode is wedged": (silent(30, pair(IDLE, WEDGED)), "wedged peer_stuck follows"),
    "decode is still in doubt": (silent(30, pair(IDLE, SUSPECT, 40)), "suspect no_progress"),
    "decode loads": (silent(900, pair(IDLE, STARTING)), "busy waiting_for_peer"),
    "the engines are just back": (
        silent(900, pair(IDLE, IDLE), peers_out_at=NOW - 60),
        "busy waiting_for_peer",
    ),
    "it never trusts them again": (
        silent(900, pair(IDLE, IDLE), peers_out_at=NOW - 150),
        "wedged no_progress",
    ),
    "each engine has answered since": (silent(30, pair(IDLE, IDLE)), "wedged no_progress"),
    "no engine has answered since": (silent(30, pair(IDLE, IDLE, 40)), "suspect no_progress"),
    "the engines never show it": (silent(900, pair(IDLE, IDLE, 999)), "wedged no_progress"),
    "one replica is wedged": (silent(900, replicas(IDLE, WEDGED)), "busy waiting_for_peer"),
    "one replica has long been down": (silent(900, replicas(IDLE, DOWN)), "wedged no_progress"),
    "every replica has failed": (silent(30, replicas(DOWN, WEDGED)), "wedged peer_stuck follows"),
    "decode waits for its only prefill server": (
        silent(30, {"p": peer(Role.PREFILL, DOWN)}, Role.DECODE),
        "wedged peer_stuck follows",
    ),
    "decode has another prefill server": (
        silent(30, {"p": peer(Role.PREFILL, DOWN), "q": peer(Role.PREFILL, IDLE)}, Role.DECODE),
        "wedged peer_stuck",
    ),
    "two servers do not wait for each other": (
        silent(30, {"p": peer(Role.PREFILL, WAITING)}, Role.DECODE),
        "wedged no_progress",
    ),
}


@pytest.mark.parametrize(("facts", "expected"), TABLE.values(), ids=TABLE)
def test_the_state_and_whether_it_only_follows_a_peer(facts, expected):
    found = assess(facts, HealthSettings(), NOW)
    assert f"{found.state} {found.reason}{' follows' * found.follows_peer}" == expected


@pytest.mark.parametrize(("answered", "claimed"), [(1, True), (999, False)])
def test_engines_are_said_to_answer_alone_only_if_they_did(answered, claimed):
    found = assess(silent(900, pair(IDLE, IDLE, answered)), HealthSettings(), NOW)
    assert ("Each engine answers alone" in found.summary) is claimed


@pytest.mark.parametrize(("decode", "refused"), [(IDLE, 1), (STARTING, 0), (DOWN, 0)])
def test_a_routers_errors_raise_no_alert_while_its_engines_are_out(decode, refused):
    facts, registry = silent(0, pair(IDLE, decode)), CollectorRegistry()
    facts.ranks[0].canary_status = 503
    HealthMetrics(registry).show("r", assess(facts, HealthSettings(), NOW), facts, NOW)
    name = "sglang_watchdog_engine_probes_refused"
    assert registry.get_sample_value(name, {"engine": "r"}) == refused
