import json

import pytest

from sglang_watchdog.inspection.calls.schema_normal_form import Uncheckable
from sglang_watchdog.inspection.calls.schemas import read_schema
from support.clients import HELLO, block, dsml, tool
from support.judging import cause, judge, salvaged
from support.receiver import Receiver


@pytest.mark.parametrize(
    ("name", "arguments", "finish", "expected"),
    [
        ("read", '{"path": "a"}', "tool_calls", None),
        ("read", '{"path": "a"}', "length", None),
        ("read", '{"path": "a', "length", "arguments_cut_off"),
        ("read", '{"path": "a', "interrupted", None),
        ("read", '{"path": NaN}', "tool_calls", "invalid_json"),
        ("read", "[" * 100_000, "tool_calls", "flood"),
        ("read", "", "tool_calls", "schema_mismatch"),
        ("read", '["a"]', "tool_calls", "schema_mismatch"),
        ("read", '{"path": "a", "lines": "2"}', "tool_calls", "schema_mismatch"),
        ("write", "{}", "tool_calls", "undeclared_tool"),
        (
            "read",
            json.dumps({"path": 'a</parameter>\n<｜DSML｜parameter name="lines" string="false">2'}),
            "tool_calls",
            "markup_in_arguments",
        ),
        ("read", json.dumps({"path": 'END = "</｜DSML｜parameter>"'}), "tool_calls", None),
        ("read", json.dumps({"path": '<parameter name="x">1</parameter>'}), "tool_calls", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_engines_own_calls_are_checked(name, arguments, finish, expected):
    assert cause(calls=[(name, arguments)], finish=finish) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ({"tokens": [90]}, "no_answer"),
        ({}, "no_answer"),
        ({"tokens": [1]}, None),
        ({"request": HELLO}, None),
        ({"tokens": [90], "finish": "length"}, None),
        ({"content": "Yes.", "tokens": [400]}, "missing_output"),
        ({"content": "Yes.", "tokens": [400, 395]}, None),
        ({"content": "Yes.", "reasoning": " ".join(map(str, range(200))), "tokens": [400]}, None),
        ({"calls": [("read", '{"path": "a"}')], "tokens": [120], "finish": "tool_calls"}, None),
        (
            {"calls": [("read", '{"path": "a"}')], "tokens": [900], "finish": "tool_calls"},
            "missing_output",
        ),
    ],
)
def test_tokens_that_nothing_accounts_for_were_swallowed(output, expected):
    assert cause(**output) == expected


def test_a_remote_reference_is_not_followed_and_faults_no_call():
    with Receiver() as server:
        request = HELLO | {"tools": [tool("read", path={"$ref": f"{server.url}/schema"})]}
        assert cause(request=request, calls=[("read", '{"path": 1}')]) is None
        assert salvaged(judge(block(dsml("read", path="a")), request)) == []
        assert server.requests == []


BOMB = {f"n{n}": {"anyOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(60)} | {"n60": False}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^(a|aa)+$"}, "a" * 200 + "b"),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "items": {"$ref": "#"},
                "pattern": "^(a|aa)+$",
            },
            ["a" * 200 + "b"],
        ),
        ({"patternProperties": {"^(a|aa)+$": {}}}, {"a" * 200 + "b": 1}),
        ({"pattern": "((a{999}){999}){999}"}, "a"),
        ({"$defs": BOMB, "$ref": "#/$defs/n0"}, 1),
        ({"$ref": "#"}, 1),
        ({"items": {"enum": list(range(50_000))}}, [49_999] * 2_000),
        ({"items": {"allOf": [{"type": "string", "nullable": True}] * 60}}, [None] * 2_000),
        ({"properties": {f"p{n}": {"type": "string"} for n in range(20_000)}}, {}),
        ({"type": "nonsense"}, 1),
    ],
)
def test_a_schema_that_would_stall_or_crash_is_given_up(schema, value):
    with pytest.raises(Uncheckable):
        read_schema(json.dumps(schema).encode()).violation(value)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$defs": {"n": {"type": "integer"}}, "items": {"$ref": "#/$defs/n"}}, [1], ["1"]),
        ({"$defs": {"n": {"$anchor": "n", "type": "integer"}}, "$ref": "#n"}, 1, "1"),
        ({"$id": "Tree", "type": "array", "items": {"$ref": "Tree"}}, [[[]]], [[1]]),
        ({"type": "string", "nullable": True}, None, 1),
        ({"minimum": 0.1, "exclusiveMinimum": True}, 0.5, 0),
        ({"items": [{"type": "string"}]}, ["a"], [1]),
        ({"patternProperties": {"^x": {}}, "additionalProperties": False}, {"x1": 1}, {"y": 1}),
        ({"uniqueItems": True}, [{"a": 1}, {"a": 2}], [{"a": 1}, {"a": 1}]),
    ],
)
def test_schemas_as_tool_authors_write_them(schema, good, bad):
    assert read_schema(json.dumps(schema).encode()).violation(good) is None
    assert read_schema(json.dumps(schema).encode()).violation(bad)
