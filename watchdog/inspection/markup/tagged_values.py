"""Reads arguments that are written between tags. Anything doubtful raises ValueError."""

import re
from dataclasses import dataclass, field
from typing import Any

from ..calls.schema_spellings import SchemaPart, json_type, value_types
from ..calls.schemas import ToolSchema
from .literals import PYTHON_WORDS
from .strict_json import STRICT, without_repeats
from .syntax import Padding, TagSyntax

_NOT_SPACE = re.compile(r"\S")
_CDATA = re.compile(r"<!\[CDATA\[((?:(?!\]\]>).)*+)\]\]>", re.S)
_XML_ESCAPE = re.compile(r"&#?\w{1,8};|<!\[CDATA\[")
_NOT_TEXT = {"number", "integer", "boolean", "null", "array", "object"}


def read_tags(body: str, tags: TagSyntax, schema: ToolSchema) -> dict[str, Any]:
    """The arguments in a flat row of tags."""
    key, closer = re.compile(tags.key), re.compile(tags.key_closer)
    arguments: dict[str, Any] = {}
    position = 0
    while following := _NOT_SPACE.search(body, position):
        opened = key.match(body, following.start())
        closed = opened and closer.search(body, opened.end())
        if not opened or not closed:
            raise ValueError("text outside an argument")
        text = body[opened.end() : closed.start()]
        if opened["key"] in arguments or key.search(text):
            raise ValueError("an argument is repeated, or runs into the next")
        text, stated = _unwrapped(text, tags), opened.groupdict()
        if stated.get("string") == "true" or stated.get("type") == "string":
            arguments[opened["key"]] = text
        elif stated.get("string") == "false" or stated.get("type") in _NOT_TEXT:
            arguments[opened["key"]] = STRICT.decode(text)
        else:
            arguments[opened["key"]] = _typed(text, schema.types_of(opened["key"]))
        position = closed.end()
    return arguments


def _unwrapped(text: str, tags: TagSyntax) -> str:
    if tags.padding is Padding.LINE:
        text = text.removeprefix("\n").removesuffix("\n")
    elif tags.padding is Padding.ANY:
        text = text.strip()
    elif tags.padding is Padding.UNSURE and text != text.strip("\n"):
        raise ValueError("the line break may or may not be part of the value")
    if tags.may_quote and len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        raise ValueError("the quotes may or may not be part of the value")
    if tags.xml and (section := _CDATA.fullmatch(text)):
        return section[1]
    if tags.xml and _XML_ESCAPE.search(text):
        raise ValueError("the text may or may not be escaped")
    return text


def _typed(text: str, types: set[str]) -> object:
    """The value of an argument that does not say if it is a string: JSON if the schema agrees."""
    try:
        value = STRICT.decode(PYTHON_WORDS.get(text.strip(), text) if types else text)
    except ValueError:
        return _escaped_json(text) if types and types <= {"array", "object", "null"} else text
    if value is None and "string" in types and "null" not in types and text.strip() == "null":
        raise ValueError("parsers differ on whether this is the word or no value")
    fits = not types or json_type(value) in types
    return value if fits and not isinstance(value, str) else text


def _escaped_json(text: str) -> object:
    """JSON that was escaped as if it were inside a string. Where the schema allows no string,
    that is its only reading."""
    try:
        return STRICT.decode(STRICT.decode(f'"{text}"'))
    except ValueError:
        return text


@dataclass(slots=True)
class _Element:
    name: str
    text: str = ""
    children: list["_Element"] = field(default_factory=list)


def read_elements(body: str, tags: TagSyntax, schema: ToolSchema) -> dict[str, Any]:
    """The arguments in nested elements. An array's elements are called `item`."""
    marks = re.compile(f"{tags.key}|{tags.key_closer.replace('<key>', '<closed>')}")
    stack, position = [_Element("")], 0
    for mark in marks.finditer(body):
        text, position = body[position : mark.start()], mark.end()
        if not mark["key"] and not stack[-1].children:
            stack[-1].text = text
        elif text.strip():
            raise ValueError("text beside an element")
        if mark["key"]:
            stack[-1].children.append(_Element(mark["key"]))
            stack.append(stack[-1].children[-1])
        elif stack.pop().name != mark["closed"]:
            raise ValueError("the wrong element is closed")
    if len(stack) > 1 or body[position:].strip():
        raise ValueError("an element is open, or text follows the last")
    return _members(stack[0], list(schema.parts([schema.root])), schema)


def _members(element: _Element, parts: list[SchemaPart], schema: ToolSchema) -> dict[str, Any]:
    pairs = []
    for child in element.children:
        own = [
            part.get("properties", {}).get(child.name, part.get("additionalProperties"))
            for part in parts
        ]
        pairs.append((child.name, _value(child, own, schema)))
    return without_repeats(pairs)


def _value(element: _Element, described_by: list[Any], schema: ToolSchema) -> object:
    parts = list(schema.parts(described_by))
    types, children = value_types(parts), element.children
    if not children:
        if element.text.strip() or "string" in types or len(types & {"array", "object"}) != 1:
            return _typed(element.text, types)
        return [] if "array" in types else {}
    if any(child.name != "item" for child in children) or (types and "array" not in types):
        return _members(element, parts, schema)
    if len(children) == 1 and ("object" in types or not types):
        raise ValueError("one item may be an array or an object")
    return [_value(child, [part.get("items") for part in parts], schema) for child in children]
