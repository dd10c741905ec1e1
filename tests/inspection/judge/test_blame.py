"""Only a certain finding that the request does not account for is the engine's fault."""

import json

import pytest

from sglang_watchdog.inspection.judge.blame import engine_fault
from sglang_watchdog.wire.routes import ApiFormat
from support.cases import judge_for
from support.clients import WITH_TOOLS, block, dsml

LEAK = block(dsml("read", path="a"))
LOOP = "Let me look again. " * 100
WORDS = " ".join(f"{a}a{b}e{c}" for a in "bdklmn" for b in "prst" for c in ("lin", "dor", "mas"))
GARBLED = "Ã©tÃ© " * 20


def judged(fields, content, finish="stop", **choice):
    request = json.dumps(WITH_TOOLS | fields).encode()
    observer = judge_for().observer(ApiFormat.CHAT, request, "application/json")
    message = {"content": content, "tool_calls": choice.pop("tool_calls", None)}
    choice |= {"message": message, "finish_reason": finish}
    observer.feed(json.dumps({"choices": [choice]}).encode())
    return observer.finish(complete=True)


@pytest.mark.parametrize(
    ("fields", "content", "finish"),
    [
        ({"tools": []}, LEAK, "stop"),
        ({"tool_choice": "none"}, LEAK, "stop"),
        ({"max_tokens": 500}, LOOP, "length"),
        ({"max_completion_tokens": 500}, LOOP, "length"),
        ({"ignore_eos": True}, "!" * 900, "length"),
        ({"logit_bias": {"0": 100}}, "!" * 900, "length"),
        ({"max_tokens": 200}, WORDS, "length"),
        ({"frequency_penalty": 1.5}, WORDS, "length"),
        ({"repetition_penalty": 1.3}, WORDS, "length"),
        ({"temperature": 2}, GARBLED, "stop"),
        ({"skip_special_tokens": False}, "Done.<｜end▁of▁sentence｜>", "stop"),
        ({"separate_reasoning": False}, "Hm.</think>Yes.", "stop"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_fault_is_the_engines_unless_the_request_accounts_for_it(fields, content, finish):
    excused = judged(fields, content, finish)
    assert excused.bad and engine_fault(excused) is None
    assert engine_fault(judged({}, content, finish))


@pytest.mark.parametrize(
    ("finish", "cause"), [("length", "markup_cut_off"), ("abort", "markup_interrupted")]
)
def test_markup_that_was_ended_from_outside_is_not_the_models_misspelling(finish, cause):
    for end in range(len("<｜DSML"), len(LEAK) - 1):
        judgement = judged({}, LEAK[:end], finish)
        assert (judgement.findings[0].cause, engine_fault(judgement)) == (cause, None), LEAK[:end]
    assert engine_fault(judged({}, LEAK, finish)).cause == "unparsed_call"


@pytest.mark.parametrize(
    ("name", "arguments"), [("re", ""), ("read", ""), ("read", '{"pa'), ("read", "{}")]
)
def test_a_call_that_the_token_limit_cut_is_not_the_engines_fault(name, arguments):
    calls = [{"function": {"name": name, "arguments": arguments}}]
    judgement = judged({}, "", "length", tool_calls=calls)
    assert judgement.bad and engine_fault(judgement) is None


def test_a_stop_string_accounts_only_for_the_response_that_it_ended():
    fields = {"stop": ["</"]}
    assert engine_fault(judged(fields, LEAK[:90], matched_stop="</")) is None
    assert engine_fault(judged(fields, LEAK[:90], matched_stop=1))


def test_a_doubtful_finding_is_no_fault_and_hides_none():
    shown = f'It says "{LEAK}" there.'
    assert judged({}, shown).bad and engine_fault(judged({}, shown)) is None
    calls = [{"function": {"name": "other", "arguments": "{}"}}]
    assert engine_fault(judged({}, shown, tool_calls=calls)).cause == "undeclared_tool"


def test_a_low_token_limit_does_not_account_for_a_flood():
    assert engine_fault(judged({"max_tokens": 200}, "!" * 200, "length")).cause == "flood"
