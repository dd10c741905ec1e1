"""What an audit says of one turn, and what it sends."""

import json
import math
from itertools import repeat

import pytest
from bench.audits import pages_of

from sglang_watchdog.checks.cache.audit import AuditOutcome, sum_up
from sglang_watchdog.checks.cache.auditor import Doubt
from sglang_watchdog.checks.cache.reads import Fault, Read, Source
from sglang_watchdog.checks.cache.request import read_scores
from sglang_watchdog.checks.cache.turns import CannotAudit
from sglang_watchdog.checks.cache.verdict import Circumstances, judge
from sglang_watchdog.engine.roles import Role
from sglang_watchdog.wire.routes import ApiFormat
from support.turn_engine import ANSWER, QUESTION, TurnEngine, turn_of

CALL = {"tool_calls": [{"function": {"name": "read", "arguments": "{}"}}]}
TOOLS = [{"type": "function", "function": {"name": "read"}}]


def engine_with(**state):
    engine = TurnEngine()
    vars(engine).update({"lost_share": 0} | state)
    return engine


@pytest.mark.parametrize(
    ("state", "fields", "outcome", "wrong"),
    [
        ({}, {"temperature": 0}, "model", False),
        ({}, {}, "model", False),
        ({"spoilt": True}, {}, "cache", True),
        ({"spoilt": True}, {"temperature": 2}, "cache", True),
        ({"lost_share": 0.8}, {"temperature": 0}, "decode", True),
        ({"lost_share": 0.8}, {"temperature": 1}, "decode", True),
        ({"lost_share": 0.8}, {"temperature": 1.5}, "request", False),
        ({"lost_share": 0.8}, {"ebnf": 'root ::= "a"'}, "request", False),
        ({"lost_share": 0.8}, {"logit_bias": {"5": 100}}, "request", False),
        ({"lost_share": 0.8}, {"repetition_penalty": 1.5}, "request", False),
        ({"lost_share": 0.8}, {"include_reasoning": False}, "cache_sound", False),
        ({"lost_share": 0.12}, {"temperature": 0}, "cache_sound", False),
        ({"evicted": True}, {}, "unknown", False),
        ({"evicted": True}, {"temperature": 0}, "unknown", False),
        ({"stale_reads": iter([True])}, {}, "model", True),
        ({"stale_reads": iter([True, True])}, {}, "model", True),
    ],
)
def test_whose_fault_it_was(state, fields, outcome, wrong):
    found = engine_with(**state).audit(turn_of(**fields))
    assert (found.outcome, found.reads[0].wrong) == (outcome, wrong)
    assert "word" not in found.evidence and "fact" not in found.evidence


def test_a_turn_of_nothing_but_calls_still_shows_a_spoilt_cache():
    turn = turn_of(CALL, tools=TOOLS)
    assert engine_with(spoilt=True).audit(turn).outcome == "cache"
    assert engine_with().audit(turn).outcome == "cache_sound"


def test_the_rows_are_capped_and_cover_the_fault():
    engine, words = engine_with(), " ".join(f"w{n * n}" for n in range(3000))
    turn = turn_of(f"{words}\n\n<｜DSML｜invoke name=", tools=TOOLS)
    assert turn.judgement.bad and engine.audit(turn).outcome == "model"
    for request in engine.requests:
        assert request.scored_from > 3000 and len(request.text) - request.scored_from <= 161


def test_no_prefill_is_made_without_leave_and_a_stale_read_is_a_grave_doubt():
    engine, doubts = engine_with(), []
    for engine.stale_reads in repeat(False), iter([True]):
        assert engine.audit(turn_of(), may_prefill=doubts.append) is None
    assert doubts == [Doubt.NONE, Doubt.GRAVE]
    assert not any(isinstance(request.salt, str) for request in engine.requests)


@pytest.mark.parametrize(("role", "own"), [(Role.REGULAR, {"cache_salt": "a"}), (Role.PREFILL, {})])
def test_a_prompt_is_cached_only_under_its_tenant_or_a_salt_of_its_own(role, own):
    engine = TurnEngine(role=role)
    engine.audit(turn_of(cache_salt="a"))
    *cached, fresh = (request.salt for request in engine.requests)
    assert cached == [own] * 6 and fresh.startswith("watchdog-")


def test_the_rank_that_has_the_turn_is_searched_for_unless_the_request_named_it():
    engine = TurnEngine(ranks=range(4))
    engine.spoilt = True
    found = engine.audit(turn := turn_of())
    assert (found.outcome, found.reads[0].dp_rank) == ("cache", 3)
    engine.requests.clear()
    turn.dp_rank = 3
    engine.audit(turn)
    assert {request.dp_rank for request in engine.requests} == {3}


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://a/b"}}]}


@pytest.mark.parametrize(
    ("api", "request_", "reason"),
    [
        ("chat", {"messages": [IMAGE]}, "media"),
        ("generate", {"text": "a b c d e", "image_data": "x"}, "media"),
        ("chat", {"messages": [QUESTION], "model": "base:adapter"}, "adapter"),
        ("responses", {"input": "a", "previous_response_id": "r"}, "stored_history"),
        ("completions", {"prompt": ["a", "b"]}, "unsupported"),
        ("chat", {"messages": [QUESTION], "cache_salt": ["a"]}, "unsupported"),
        ("chat", {"messages": [QUESTION], "temperature": "hot"}, "unsupported"),
    ],
)
def test_what_cannot_be_audited_sends_nothing_and_says_why(api, request_, reason):
    with pytest.raises(CannotAudit) as refused:
        (engine := TurnEngine()).audit(turn_of(ANSWER, ApiFormat(api), request_))
    assert refused.value.reason == reason and not engine.requests


def test_a_token_that_was_only_split_differently_has_not_lost():
    own = [[None, 1, "a"], [-9, 2, "!!!!"], [-9, 3, " cat"], [-0.1, 4, "."]]
    best = [None, [[-0.1, 5, "!"]], [[-0.2, 6, " dog"]], [[-0.1, 4, "."]]]
    meta = {"input_token_logprobs": own, "input_top_logprobs": best}
    assert read_scores(json.dumps({"meta_info": meta}).encode()).best == (None, -0.2, -0.1)


@pytest.mark.parametrize("divergence", [0.001, 0.013])
def test_a_gpu_s_noise_is_learned_and_pages_nobody(divergence):
    assert pages_of(TurnEngine(1, divergence), 300) == (0, 0)


def audits(pattern, tokens, start=0, **more):
    marks = enumerate(pattern, start)
    return [Read(at, Source.DEVICE, wrong=m == "x", turn_tokens=tokens, **more) for at, m in marks]


def test_a_fault_of_long_prompts_is_ended_only_by_long_ones():
    wrong, setting = audits("x.x.x", 5000), Circumstances()
    found = judge(wrong, None, setting, 5)
    assert found.fault is Fault.CACHE and "5,000 tokens or more" in found.summary
    short = [*audits("." * 300, 0, 5), *audits("." * 300, 900, 305)]
    assert judge(wrong + short, found, setting, 605)
    assert not judge(wrong + audits("." * 100, 6000, 5), found, setting, 105)


def test_spoilt_entries_name_no_tier_and_one_conversation_is_no_corruption():
    spoilt = audits("xxx", 500, spoilt=True)
    assert "tier" not in judge(spoilt, None, Circumstances(), 3).summary
    repeats = [spoilt[0], *(read._replace(control=True) for read in spoilt[1:])]
    assert judge(repeats, None, Circumstances(), 3) is None


@pytest.mark.parametrize(("correct_before", "since"), [(10, -math.inf), (100, 56)])
def test_exposure_reaches_back_to_enough_correct_reads(correct_before, since):
    reads = audits("." * correct_before + "xxx", 500)
    assert judge(reads, None, Circumstances(), len(reads)).exposed_since == since


def test_exposure_begins_before_the_turns_that_a_late_audit_shows_wrong():
    reads = [*audits("." * 200, 500), *audits("xxx", 500, 200, served_at=60)]
    assert judge(reads, None, Circumstances(), 203).exposed_since < 60


def test_a_fault_of_decode_is_ended_only_by_audits_that_weighed_tokens():
    wrong = [r._replace(source=Source.UNCACHED, only_in_decode=True) for r in audits("xxx", 500)]
    found = judge(wrong, None, Circumstances(), 3)
    assert judge(wrong + audits("." * 200, 500, 3), found, Circumstances(), 203)
    assert not judge(wrong + audits("." * 200, 500, 3, weighed=True), found, Circumstances(), 203)


def test_no_turn_is_blamed_while_every_read_is_stale():
    found = engine_with(stale_reads=repeat(True)).audit(turn_of())
    assert found.outcome == "unknown" and found.reads[0].wrong and not found.reads[0].spoilt


def test_entries_that_an_audit_has_put_back_do_not_clear_a_turn():
    engine, turn = engine_with(evicted=True), turn_of()
    assert engine.audit(turn, may_prefill=lambda _: False) is None
    engine.evicted = False
    assert engine.audit(turn).outcome == "unknown"


def test_one_fault_of_the_engine_leads_a_spike_s_audits():
    model, cache, unknown = AuditOutcome.MODEL, AuditOutcome.CACHE, AuditOutcome.UNKNOWN
    assert sum_up([model, model, cache])[0] is cache
    assert sum_up([unknown, unknown, model])[0] is model
