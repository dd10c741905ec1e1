"""When a router and its engines serve, as tables. The time is passed in."""

from dataclasses import replace

import pytest

from sglang_watchdog.checks.health.routed_service import (
    QUIET,
    RoutedEngine,
    RouterFacts,
    ServiceState,
    judge_service,
    take_stale,
    worth_waiting_for,
)
from sglang_watchdog.common.traffic import OpenRequest
from sglang_watchdog.engine.roles import Role

PREFILL, DECODE, REPLICA = (
    RoutedEngine(role, restart_coming=True) for role in (Role.PREFILL, Role.DECODE, Role.REGULAR)
)


def failed(member, **more):
    return replace(member, serves=False, failed=True, **more)


def request(sent_at, last_output=None):
    return OpenRequest(sent_at, last_output, True, False, None, 100, False)


def judge(*members, router=None):
    return judge_service(ServiceState(), members, router or RouterFacts(), 100)


TABLE = {
    "a pair that serves": ([PREFILL, DECODE], "coming"),
    "decode has failed": ([PREFILL, failed(DECODE)], "failed coming"),
    "prefill has failed": ([failed(PREFILL), DECODE], "failed coming"),
    "nobody restarts the failed one": ([PREFILL, failed(DECODE, restart_coming=False)], "failed"),
    "decode waits for a prefill server that is restarted": (
        [failed(PREFILL), failed(DECODE, restart_coming=False, waits_for_peer=True)],
        "failed coming",
    ),
    "only one of two failed servers is restarted": (
        [failed(PREFILL), failed(DECODE, restart_coming=False)],
        "failed",
    ),
    "the first load is no failure": ([PREFILL, RoutedEngine(Role.DECODE, serves=False)], "coming"),
    "one of two decode servers": ([PREFILL, DECODE, failed(DECODE)], "coming"),
    "one of two replicas": ([REPLICA, failed(REPLICA)], "coming"),
    "both replicas, and one is restarted": (
        [failed(REPLICA), failed(REPLICA, restart_coming=False)],
        "failed coming",
    ),
    "decode is about to be restarted": ([PREFILL, replace(DECODE, held=True)], "held coming"),
    "a replica is about to be restarted": ([REPLICA, replace(REPLICA, held=True)], "coming"),
    "a router alone": ([], ""),
}


@pytest.mark.parametrize(("members", "expected"), TABLE.values(), ids=TABLE)
def test_the_state_of_the_service(members, expected):
    found = judge(*members)
    marks = {"failed": found.failed, "held": found.held, "coming": found.restart_coming}
    assert " ".join(mark for mark in marks if marks[mark]) == expected


@pytest.mark.parametrize(
    ("router", "still_failed"),
    [
        (RouterFacts(answered_at=90), True),
        (RouterFacts(answered_at=150), True),
        (RouterFacts(answered_at=201), False),
        (RouterFacts(takes_canaries=False), False),
    ],
)
def test_only_a_canary_sent_after_the_engines_came_back_releases_requests(router, still_failed):
    back = judge_service(judge(PREFILL, failed(DECODE)), [PREFILL, DECODE], RouterFacts(), 200)
    assert back.failed and back.restart_coming
    assert judge_service(back, [PREFILL, DECODE], router, 210).failed is still_failed


@pytest.mark.parametrize("assumed", [True, False])
def test_a_canary_that_passes_without_the_engines_counts_only_if_they_were_assumed(assumed):
    members, router = [failed(REPLICA)], RouterFacts(answered_at=101, members_assumed=assumed)
    assert judge_service(judge(*members), members, router, 102).failed is not assumed


def test_nothing_is_cut_while_the_wedged_engine_lives():
    service = judge(PREFILL, failed(DECODE))
    assert take_stale(service, RouterFacts(), [request(90)], 500) == (service, None)


def test_requests_are_cut_once_when_the_decode_server_is_gone():
    members = [PREFILL, failed(DECODE, gone=True)]
    service, cut = take_stale(judge(*members), RouterFacts(), [request(90, 100)], 100)
    assert cut == 100
    service = judge_service(service, members, RouterFacts(), 101)
    assert take_stale(service, RouterFacts(), [request(90)], 101)[1] is None


@pytest.mark.parametrize(
    ("members", "router"),
    [
        ([failed(PREFILL, gone=True), DECODE], RouterFacts()),
        ([failed(REPLICA, gone=True)], RouterFacts(members_assumed=True)),
    ],
)
def test_a_stream_that_another_engine_may_finish_is_cut_only_once_it_is_silent(members, router):
    service, requests = judge(*members, router=router), [request(90, 110)]
    assert take_stale(service, router, requests, 111) == (service, None)
    assert take_stale(service, router, requests, 110 + QUIET)[1] == 100


@pytest.mark.parametrize(("decode_ready", "count"), [(True, 3), (False, 1)])
def test_a_restart_waits_only_for_requests_that_can_finish(decode_ready, count):
    requests = [request(90, 99), request(90, 91), request(99)]
    ready = [(Role.PREFILL, True), (Role.DECODE, decode_ready)]
    assert worth_waiting_for(Role.PREFILL, ready, requests, 100) == tuple(requests[:count])
