"""Schemas are read as their authors mean them, and only an unusable call is certainly broken."""

import json

import pytest

from sglang_watchdog.inspection.calls.schema_normal_form import Uncheckable
from sglang_watchdog.inspection.calls.schemas import read_schema
from support.clients import HELLO, block, dsml, tool
from support.judging import judge, salvaged

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_2020 = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TO_WHOLE = {"$ref": "#/$defs/whole"}
DEFINITIONS = {"$defs": {"whole": WHOLE, "room": {"properties": {"room": TEXT}}}}


def encoded(schema):
    return json.dumps(schema).encode()


def needs(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def request_for(schema):
    function = {"name": "act", "parameters": schema}
    return HELLO | {"tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(
    ("argument", "good", "bad"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"multipleOf": 1e-8}, 3e-7, 1e-9),
        ({"minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
        ({"maximum": 1, "exclusiveMaximum": False}, 1, 2),
        ({"allOf": [TO_WHOLE], "nullable": True}, None, "a"),
        ({"anyOf": [TEXT, WHOLE], "nullable": True}, None, []),
        ({"enum": ["a"], "nullable": True}, None, "b"),
        (TO_WHOLE | {"nullable": True}, None, "a"),
        (TEXT | {"nullable": False}, "a", None),
        ({"type": ["string", "null"], "enum": ["a"]}, None, "b"),
        ({"items": {"properties": {"n": WHOLE}}}, [{"n": None}], [{"n": "1"}]),
        ({"items": needs(n=WHOLE)}, [{"n": 1}], [{"n": None}]),
        ({"items": WHOLE}, [1], [None]),
        ({"type": "STRING"}, "a", 1),
        ({"type": "dict"}, {}, []),
        ({"type": "float"}, 1.5, "1.5"),
        ({"type": "List[Dict[str, int]]"}, [{}], {}),
        ({"type": "string[]"}, ["a"], "a"),
        ({"type": "Optional[int]"}, None, 1.5),
        ({"type": "str, optional"}, "a", 1),
        ({"type": "int | str"}, "a", []),
        ({"type": "any", "maximum": 1}, "a", 2),
        ({"type": "array", "enum": ["a", "b"]}, ["b", "a"], ["a", "c"]),
        ({"type": "integer", "enum": [1, "any"]}, "any", "all"),
        ({"enum": ["a"], "default": "none"}, "none", "b"),
        (WHOLE | {"default": 1}, 2, True),
        (TEXT | {"enum": None, "maxLength": None, "properties": []}, "a", 1),
        ({"properties": {"n": WHOLE | {"required": True}}}, {"n": 1}, {}),
        ({"properties": {"n": WHOLE | {"required": False}}}, {}, {"n": "a"}),
        ({"$ref": "#/$defs/room", "additionalProperties": False}, {"room": "a"}, {"other": 1}),
        ({"const": None}, None, 1),
    ],
)
def test_an_argument_is_read_as_meant(argument, good, bad):
    schema = encoded(needs(v=argument) | DEFINITIONS)
    assert read_schema(schema).violation({"v": good}) is None
    assert read_schema(schema).violation({"v": bad})


@pytest.mark.parametrize(("draft", "applies"), [(DRAFT_7, False), (DRAFT_2020, True), ({}, True)])
def test_the_draft_decides_whether_keywords_beside_a_reference_apply(draft, applies):
    schema = encoded(draft | DEFINITIONS | needs(v=TO_WHOLE | {"maximum": 1, "nullable": True}))
    assert bool(read_schema(schema).violation({"v": 2})) == applies
    assert read_schema(schema).violation({"v": None}) is None
    assert read_schema(schema).violation({"v": "a"})


@pytest.mark.parametrize("name", ["nullable", "required", "$schema", "type", "$ref", "default"])
def test_a_property_may_have_the_name_of_a_keyword(name):
    schema = encoded(needs(**{name: TEXT, "other": True}))
    assert read_schema(schema).violation({name: "a", "other": 1}) is None
    assert read_schema(schema).violation({name: None, "other": 1})
    assert read_schema(schema).violation({"other": 1})
    assert read_schema(schema).names == {name, "other"}
    assert read_schema(schema).types_of(name) == {"string"}


def test_null_counts_as_absent_only_where_the_argument_is_optional():
    properties = {"properties": {"a": TEXT, "b": TEXT}}
    either = encoded(properties | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]})
    assert read_schema(either).violation({"a": "x", "b": None}) is None
    assert read_schema(either).violation({"a": "x", "b": "y"})
    assert read_schema(encoded({"allOf": [properties, {"required": ["a"]}]})).violation({"a": None})


@pytest.mark.parametrize(
    "schema",
    [
        {"required": "v1"},
        {"required": [1]},
        {"properties": ["v"], "required": ["w"]},
        {"type": "string"},
        {"type": TEXT, "v": TEXT},
        needs(v="string"),
        needs(v={"type": "Path"}),
        needs(v={"enum": "abc"}),
        needs(v={"type": "integer", "maxLength": "3"}),
        needs(v={"type": "string", "enum": [1, 2]}),
        needs(v={"pattern": "/^[a-z]+$/i"}),
        needs(v={"$ref": "#/nowhere"}),
    ],
)
def test_an_invalid_schema_faults_no_call_and_salvages_none(schema):
    with pytest.raises(Uncheckable):
        read_schema(encoded(schema)).violation({"v": "x"})
    assert not judge(request=request_for(schema), calls=[("act", '{"v": "x"}')]).findings
    assert salvaged(judge(block(dsml("act", v="x")), request_for(schema))) == []


OPTIONAL_ROOM = {"properties": {"room": TEXT}}


@pytest.mark.parametrize(
    ("schema", "arguments", "expected"),
    [
        (needs(v=WHOLE), [1], "unusable"),
        (needs(v=WHOLE), {}, "unusable"),
        ({"required": ["v"]}, {}, "unusable"),
        (needs(v=WHOLE, w=WHOLE), {"v": "wrong, and found first"}, "unusable"),
        (needs(v={"$ref": "https://example.org/v"}, w=WHOLE), {"v": 1}, "unusable"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"allOf": [needs(v=WHOLE)]}}}, {}, "unusable"),
        (needs(room=TEXT), {"arguments": {"room": "a"}}, "unusable"),
        (needs(v=WHOLE), {"v": "3"}, "doubtful"),
        (needs(v=WHOLE), {"v": None}, "doubtful"),
        (needs(v=needs(w=WHOLE)), {"v": {}}, "doubtful"),
        (needs(v=WHOLE | {"default": 1}), {}, "doubtful"),
        (OPTIONAL_ROOM | {"required": ["rooms"]}, {"room": "a"}, "doubtful"),
        (OPTIONAL_ROOM | {"additionalProperties": False}, {"other": 1}, "doubtful"),
        ({"anyOf": [needs(v=WHOLE), needs(w=WHOLE)]}, {"w": "a"}, "doubtful"),
        (OPTIONAL_ROOM, {"arguments": {"room": "a"}}, "doubtful"),
        (OPTIONAL_ROOM, {"input": {"room": "a"}}, "doubtful"),
        (OPTIONAL_ROOM, {"input": "a"}, None),
        (OPTIONAL_ROOM, {"input": {}, "room": "a"}, None),
        ({"properties": {"args": {"type": "object"}}}, {"args": {"room": "a"}}, None),
        ({"type": "object"}, {"args": {"room": "a"}}, None),
        (DRAFT_7 | DEFINITIONS | {"$ref": "#/$defs/room", "required": ["room"]}, {}, None),
    ],
)
def test_only_a_call_that_no_client_could_use_is_beyond_doubt(schema, arguments, expected):
    found = judge(request=request_for(schema), calls=[("act", json.dumps(arguments))]).findings
    outcomes = [(item.cause, "doubtful" if item.doubtful else "unusable") for item in found]
    assert outcomes == ([("schema_mismatch", expected)] if expected else [])


@pytest.mark.parametrize(
    ("path", "usable"),
    [
        ({"type": ["string", "null"]}, True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, True),
        ({"type": "string", "nullable": True}, True),
        ({"enum": ["a", None]}, True),
        ({"type": "string"}, False),
    ],
)
def test_a_required_argument_that_may_be_null_may_be_left_out(path, usable):
    request = HELLO | {"tools": [tool("grep", required=["word", "path"], word="string", path=path)]}
    assert (judge("", request, calls=[("grep", '{"word": "a"}')]).verdict == "clean") is usable
    assert bool(judge(block(dsml("grep", word="a")), request).salvaged) is usable


def test_a_schema_s_own_default_does_not_excuse_a_missing_argument():
    request = request_for(needs(v=WHOLE) | {"default": {}})
    assert salvaged(judge(block(dsml("act")), request)) == []


@pytest.mark.parametrize("keyword", ["not", "if"])
@pytest.mark.parametrize("wrappers", range(8))
def test_a_schema_that_refers_to_itself_for_ever_is_not_checked(keyword, wrappers):
    """The wrappers shift the place in the library at which the stack would overflow."""
    value = {"$ref": "#/$defs/d"}
    for _ in range(wrappers):
        value = {"allOf": [value]}
    request = request_for(needs(v=value) | {"$defs": {"d": {keyword: {"$ref": "#/$defs/d"}}}})
    assert not judge(request=request, calls=[("act", '{"v": "x"}')]).findings
    assert salvaged(judge(block(dsml("act", v="x")), request)) == []


def test_a_doubtful_mismatch_still_refuses_a_leaked_call():
    request = request_for(needs(v={"enum": ["a"]}))
    assert salvaged(judge(block(dsml("act", v="a")), request))
    assert not salvaged(judge(block(dsml("act", v="b")), request))


@pytest.mark.parametrize(
    ("schema", "names"),
    [
        (b"", None),
        (b"[1]", None),
        (b"[" * 100_000, None),
        (encoded({"properties": {}}), None),
        (encoded({"$ref": "#"}), None),
        (
            encoded(DEFINITIONS | {"anyOf": [{"$ref": "#/$defs/room"}, needs(v=TEXT)]}),
            {"room", "v"},
        ),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, bytes) else None,
)
def test_the_declared_names(schema, names):
    assert read_schema(schema).names == (names or set())


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        (needs(v={"type": "Float"}), {"number"}),
        (needs(v=TO_WHOLE | {"nullable": True}), {"number", "null"}),
        (needs(v={"type": "array", "enum": ["a"]}), {"array"}),
        (needs(v={"nullable": True}), set()),
        ({"properties": {"v": WHOLE}}, {"number", "null"}),
        ({"properties": {"v": TEXT}}, {"string"}),
    ],
)
def test_the_declared_types(schema, types):
    assert read_schema(encoded(schema | DEFINITIONS)).types_of("v") == types
