"""The labelled responses in tests/data/cases, whose README gives the format."""

import json
from functools import partial

import pytest

from sglang_watchdog.inspection.judge.observer import Judge
from sglang_watchdog.inspection.judge.transcript import context_for, model_named
from sglang_watchdog.inspection.output import Call, ChoiceUsage, Finish, Output
from sglang_watchdog.inspection.settings import InspectionSettings
from sglang_watchdog.wire.request import ApiRequest
from sglang_watchdog.wire.routes import ApiFormat

from .shared import ROOT

CASES = ROOT / "tests/data/cases"
FILES = ("responses.jsonl", "unmarked.jsonl")
"""The files in which every case has a verdict."""
ALL_FILES = (*FILES, "field.jsonl", "harmless.jsonl", "appearances.jsonl")
PARSER = "deepseekv4"
"""The parser of the engine in the tests, unless they name another."""


def load_cases(*files):
    """Every case of the given files (by default, `FILES`) as a dict."""
    return [
        json.loads(line)
        for name in files or FILES
        for line in (CASES / name).read_text(encoding="utf-8").split("\n")
        if line.strip()
    ]


def each_case(*files):
    """Run a test once for each `case` of the given files (by default, `FILES`)."""
    return pytest.mark.parametrize("case", load_cases(*files), ids=lambda case: case["id"])


def each_case_with_a_verdict():
    """Run a test once for each `case` that is labelled with a verdict."""
    cases = [case for case in load_cases(*ALL_FILES) if "verdict" in case["expect"]]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


def each_repair(apis):
    """Run a test for each `case`, `api` and value of `stream`."""
    combinations = [
        pytest.param(case, api, delivery == "streamed", id=f"{case['id']}-{api}-{delivery}")
        for case in load_cases(*ALL_FILES)
        for api in apis
        for delivery in ("whole", "streamed")
    ]
    return pytest.mark.parametrize(("case", "api", "stream"), combinations)


def simulated_request(case):
    """The case's request, with a field that makes the simulator give the case's response."""
    reply = {key: value for key, value in case["upstream"].items() if value is not None}
    return case["request"] | {"simulate": reply | {"piece": 7}}


def assert_repaired_as_labelled(case, turn):
    """Check what a client ended up with in repair mode against the case's label."""
    expect, upstream = case["expect"], case["upstream"]
    assert turn.calls == expect["calls"]
    assert expect.get("keeps", "") in turn.content
    assert len(set(turn.ids)) == len(turn.calls)
    if expect.get("verdict") == "clean":
        assert turn.content == (upstream.get("content") or "")
        assert turn.reasoning == (upstream.get("reasoning_content") or "")
        assert turn.finish == upstream["finish_reason"]
    elif turn.calls:
        assert turn.finish == "tool_calls"
        assert "DSML" not in turn.content + turn.reasoning or "```" in turn.content
        assert "string=" not in turn.content or "```" in turn.content


def parser_of(case):
    return case.get("parser", PARSER)


def context_of(request, parser=PARSER):
    """The inspection context of a chat request."""
    parsed = ApiRequest(ApiFormat.CHAT, json.dumps(request).encode())
    return context_for(parsed, ApiFormat.CHAT, partial(model_named, parser=parser))


def judge_for(parser=PARSER, **settings):
    return Judge(InspectionSettings(**settings), partial(model_named, parser=parser))


def output_of(case):
    upstream = case["upstream"]
    return Output(
        upstream.get("content") or "",
        upstream.get("reasoning_content") or "",
        tuple(Call(call["name"], call["arguments"]) for call in upstream.get("tool_calls") or ()),
        Finish(upstream["finish_reason"]),
        ChoiceUsage(upstream.get("completion_tokens"), upstream.get("reasoning_tokens")),
    )
