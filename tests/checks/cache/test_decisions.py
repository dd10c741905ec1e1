import json
from random import Random

import pytest

from sglang_watchdog.checks.cache.budget import Account, Budget
from sglang_watchdog.checks.cache.crash_guard import CrashGuard
from sglang_watchdog.checks.cache.prompts import new_prompt
from sglang_watchdog.checks.cache.reads import Corruption, Fault, Read, Source
from sglang_watchdog.checks.cache.request import CannotProbe, NoAnswer, read_scores, why_not_probed
from sglang_watchdog.checks.cache.scores import Noise, ScoreDistance, Scores, compare
from sglang_watchdog.checks.cache.settings import IntegritySettings
from sglang_watchdog.checks.cache.verdict import Circumstances, judge
from sglang_watchdog.checks.health.probe_window import ProbeWindow
from sglang_watchdog.checks.probe_target import ProbedServer, target_of
from sglang_watchdog.engine.client import Identity
from sglang_watchdog.engine.roles import Role


def reads(pattern, source=Source.DEVICE, rank=None):
    return [Read(at, source, rank, mark == "x") for at, mark in enumerate(pattern)]


def test_the_summary_says_where():
    found = reads("x.......x.........x.", Source.HOST, 2) + reads("." * 20, Source.UNCACHED, 2)
    assert judge(sorted(found), None, Circumstances(), 20).summary == (
        "3 of 20 cached reads were wrong and 0 of 20 uncached, "
        "all from the host tier, on DP rank 2."
    )


@pytest.mark.parametrize(
    "found", [reads("xx"), reads(("x" + "." * 300) * 4), reads("xxxx", Source.MISSED)]
)
def test_few_scattered_or_inconclusive_reads_confirm_nothing(found):
    assert judge(found, None, Circumstances(), len(found)) is None


def test_a_fault_of_a_tier_ends_when_the_engine_runs_without_it():
    found = reads("xxx", Source.HOST)
    before = judge(found, None, Circumstances(), 3)
    assert judge(found, before, Circumstances(), 4)
    assert judge(found, before, Circumstances((Source.DEVICE,)), 4) is None


def test_a_fault_of_an_earlier_process_lasts_until_correct_reads_end_it():
    before = Corruption(Fault.CACHE, "Earlier.", -1)
    assert judge(reads("." * 30), before, Circumstances(), 30) is before
    assert judge(reads("." * 60, Source.MISSED), before, Circumstances(), 60) is before
    assert judge(reads("." * 80), before, Circumstances(), 80) is None


def test_a_logged_violation_is_a_fault_until_the_log_has_been_quiet():
    found = judge([], None, Circumstances(violation_at=5), 6)
    assert found.fault is Fault.KV_CANARY
    assert judge([], found, Circumstances(violation_at=5), 700) is found
    assert judge(reads("." * 30), found, Circumstances(violation_at=5), 700) is None
    assert judge([], found, Circumstances(violation_at=5, takes_probes=False), 700) is None
    assert judge(reads("." * 700), found, Circumstances(serving_since=600), 700) is found
    assert "kv_canary" in judge(reads("xxx"), found, Circumstances(violation_at=5), 7).summary


@pytest.mark.parametrize(("clients", "allowed"), [(0, 1000), (10_000_000, 100_000)])
@pytest.mark.parametrize("costs", [(330, 100, 5000), (330, 0, 0), (0, 100, 5000)])
def test_probes_and_audits_together_cost_the_floor_or_one_percent(clients, allowed, costs):
    budget, spent = Budget(IntegritySettings(), 0), 0
    for second in range(0, 4 * 3600, 4):
        budget.note_client_tokens(clients // 15)
        for account, cost in zip(Account, costs, strict=True):
            while cost and budget.allows(account, second):
                budget.spend(account, cost)
                spent += cost
    assert 0.95 * allowed < spent / 240 < allowed + 30


def test_a_long_prefill_does_not_stop_the_probes():
    budget = Budget(IntegritySettings(), 0)
    budget.spend(Account.FRESH_TURNS, 500_000)
    assert budget.allows(Account.PROBES, 60) and not budget.allows(Account.FRESH_TURNS, 60)


def test_an_idle_day_saves_up_no_flood():
    budget = Budget(IntegritySettings(), 0)
    assert budget.allows(Account.PROBES, 86_400)
    budget.spend(Account.PROBES, 2000)
    assert not budget.allows(Account.PROBES, 86_401)


@pytest.mark.parametrize(("page_size", "tokens"), [(1, 256), (96, 288), (512, 512), (10**9, 1024)])
def test_a_prompt_fills_whole_pages_and_copies_from_every_part(page_size, tokens):
    prompt = new_prompt(Random(0), page_size)
    sentences = [each.strip() for each in (prompt.text + prompt.ending).split(".")[:-1]]
    listed, copies = sentences[:-9], sentences[-9:]
    assert prompt.cached_tokens == tokens == 8 * len(listed)
    assert copies[-1] in listed and copies[-1] not in copies[:-1]
    eighths = [listed[n * len(listed) // 8 : (n + 1) * len(listed) // 8] for n in range(8)]
    assert all(set(eighth) & set(copies) for eighth in eighths)


def test_other_tokens_cannot_be_compared():
    reference = Scores(((1, -1.0), (2, -1.0)))
    assert compare(reference, Scores(((1, -1.0), (3, -1.0)))) is None
    assert compare(reference, Scores(((1, -1.0), (2, -1.0), (3, -1.0)))) is None


def response(**meta):
    listed = [[None, 1, None], [-0.5, 2, None], [None, 3, None]]
    return json.dumps({"meta_info": {"input_token_logprobs": listed, **meta}}).encode()


def test_the_slowest_tier_is_read_and_a_null_logprob_is_a_wrong_one():
    scores = read_scores(response(cached_tokens=9, cached_tokens_details={"device": 8, "host": 1}))
    assert scores.tier is Source.HOST
    assert compare(Scores(((2, -0.5), (3, -0.1))), scores).forgotten == 1


def test_an_unusable_response_says_why():
    with pytest.raises(NoAnswer, match="aborted"):
        read_scores(response(finish_reason={"type": "abort"}))
    with pytest.raises(CannotProbe, match="no logprobs"):
        read_scores(response(input_token_logprobs=[]))
    random = Random(0)
    for _ in range(2000):
        body = bytearray(response(cached_tokens=9))
        body[random.randrange(len(body))] = random.randrange(256)
        try:
            assert read_scores(bytes(body)).scored
        except CannotProbe as error:
            assert str(error).startswith("The engine")


@pytest.mark.parametrize(("answers", "stops"), [(0, True), (3, True), (20, False)])
def test_probes_stop_if_two_launches_fail_during_their_first_ones(answers, stops):
    guard = CrashGuard()
    for now in 0, 100:
        assert guard.objection is None
        guard.note_recovery()
        for _ in range(answers):
            guard.note_answer()
        guard.note_probe_sent()
        guard.note_probe_ended(now)
        guard.note_outage(now + 2)
        guard.note_outage(now + 3)
    assert bool(guard.objection) is stops


def test_an_outage_that_looks_like_load_for_a_while_counts_once():
    guard = CrashGuard()
    for now in 0, 70:
        guard.note_probe_sent()
        guard.note_outage(now)
    assert guard.objection is None


def server(role, is_open=True, **more):
    return ProbedServer(role, ProbeWindow(is_open), Identity(role), {}, **more)


def test_a_router_is_probed_for_a_pair_and_not_for_replicas_that_are_probed_themselves():
    router, prefill = server(Role.ROUTER), server(Role.PREFILL, probed=True)
    target = target_of(router, [prefill, server(Role.DECODE)], enabled=True)
    assert target.ready and target.paired and target.prefill_is_probed and not target.ruled_out
    for decode in server(Role.DECODE, is_open=False), server(Role.DECODE, held=True):
        assert not target_of(router, [prefill, decode], enabled=True).ready
    assert target_of(router, [server(Role.REGULAR, probed=True)], enabled=True).ruled_out
    assert not target_of(router, [server(Role.REGULAR)], enabled=True).ruled_out
    assert why_not_probed(Identity(Role.DECODE, native=True)) and why_not_probed(
        Identity(Role.REGULAR)
    )


def test_only_the_rank_at_fault_ends_it_for_as_long_as_that_rank_exists():
    before, others = Corruption(Fault.CACHE, "Earlier.", -1, dp_ranks=(1,)), reads("." * 99, rank=0)
    assert judge(others, before, Circumstances(dp_size=2), 99) is before
    assert judge(others, before, Circumstances(), 99) is before
    assert judge(others, before, Circumstances(dp_size=1), 99) is None


@pytest.mark.parametrize(
    ("level", "distance", "forgotten", "wrong"),
    [
        (0.001, 0.07, 1, True),
        (0.001, 0.05, 2, False),
        (0.01, 0.07, 1, False),
        (0.01, 0.07, 2, True),
        (0.01, 0.13, 1, True),
        (0.01, 0.5, 0, False),
    ],
)
def test_one_forgotten_token_needs_a_wider_margin_only_on_a_noisy_engine(
    level, distance, forgotten, wrong
):
    noise = Noise()
    noise.learn(level)
    assert noise.misread(ScoreDistance(distance, forgotten)) is wrong
