"""Advice agrees with what is known."""

import pytest

from sglang_watchdog.inspection.advice import Known, advice_for
from sglang_watchdog.inspection.verdicts import Cause

SET = ({"tool_call_parser": "deepseekv4", "reasoning_parser": "deepseek-v4"},)
UNSET = ({"tool_call_parser": None},)
PREFILL = {"tool_call_parser": None, "disaggregation_mode": "prefill"}
CACHE = "That points to the KV cache."


@pytest.mark.parametrize("calls", [None, 0, 40])
@pytest.mark.parametrize("cause", ["unparsed_call", "wrong_dialect", "thinking_in_content"])
def test_a_parser_that_is_set_is_not_blamed_while_most_responses_are_clean(cause, calls):
    assert "check" not in advice_for(Cause(cause), Known(SET, 0.83, calls)).lower()


@pytest.mark.parametrize(
    ("cause", "known", "words"),
    [
        ("unparsed_call", Known(UNSET, 0.83, 0), "runs without --tool-call-parser"),
        ("unparsed_call", Known(UNSET, 0.83, 0, corrupt=True), "runs without --tool-call-parser"),
        ("unparsed_call", Known(SET + UNSET, 0.5, 30), "runs without --tool-call-parser"),
        ("unparsed_call", Known(SET, 0.0, 0), "check that --tool-call-parser"),
        ("unparsed_call", Known(SET, 0.83, 0), "None of those has a call"),
        ("unparsed_call", Known((), 0.83, 40), "The parser works: 40 other"),
        ("unparsed_call", Known(SET, 0.83, 40, CACHE), CACHE),
        ("unparsed_call", Known((*SET, PREFILL), 0.83, 40), "The parser works"),
        ("mojibake", Known(SET, 0.83, 40, CACHE, corrupt=True), "audits have found"),
        ("no_tools", Known(SET, 0.83, 40, CACHE, corrupt=True), "sends its tools"),
    ],
)
def test_the_advice_follows_the_evidence(cause, known, words):
    assert words in advice_for(Cause(cause), known)
