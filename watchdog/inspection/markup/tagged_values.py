"""Reads arguments that are written between tags. Anything doubtful raises ValueError."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..calls.schemas import declared_types, json_type
from .literals import PYTHON_WORDS
from .strict_json import STRICT, without_repeats
from .syntax import Padding, TagSyntax

MAX_ALTERNATIVES = 64
"""How many parts of a schema are read to find the type of one nested value."""
_NOT_SPACE = re.compile(r"\S")
_CDATA = re.compile(r"<!\[CDATA\[((?:(?!\]\]>).)*+)\]\]>", re.S)
_XML_ESCAPE = re.compile(r"&#?\w{1,8};|<!\[CDATA\[")
_NOT_TEXT = {"number", "integer", "boolean", "null", "array", "object"}


def read_tags(body: str, tags: TagSyntax, schema: bytes) -> dict[str, Any]:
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
            arguments[opened["key"]] = _typed(text, declared_types(schema, opened["key"]))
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


def read_elements(body: str, tags: TagSyntax, schema: bytes) -> dict[str, Any]:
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
    root = json.loads(schema or "{}")
    return _members(stack[0], list(_alternatives(root, [root])), root)


def _members(element: _Element, schemas: list[dict[str, Any]], root: Any) -> dict[str, Any]:
    pairs = []
    for child in element.children:
        own = [
            schema.get("properties", {}).get(child.name, schema.get("additionalProperties"))
            for schema in schemas
        ]
        pairs.append((child.name, _value(child, own, root)))
    return without_repeats(pairs)


def _value(element: _Element, given: list[Any], root: Any) -> object:
    schemas = list(_alternatives(root, given))
    types = {kind for schema in schemas for kind in _types(schema)}
    children = element.children
    if not children:
        if element.text.strip() or "string" in types or len(types & {"array", "object"}) != 1:
            return _typed(element.text, types)
        return [] if "array" in types else {}
    if any(child.name != "item" for child in children) or (types and "array" not in types):
        return _members(element, schemas, root)
    if len(children) == 1 and ("object" in types or not types):
        raise ValueError("one item may be an array or an object")
    return [_value(child, [schema.get("items") for schema in schemas], root) for child in children]


def _types(schema: dict[str, Any]) -> set[str]:
    kind = schema.get("type") or []
    kinds = set(kind) if isinstance(kind, list) else {kind}
    kinds.update(map(json_type, schema.get("enum", [schema["const"]] if "const" in schema else [])))
    if schema.get("nullable") is True:
        kinds.add("null")
    return {"number" if kind == "integer" else kind for kind in kinds}


def _alternatives(root: Any, todo: list[Any]) -> Iterator[dict[str, Any]]:
    """The given schemas, and those that they combine or refer to."""
    for _ in range(MAX_ALTERNATIVES):
        if not todo:
            return
        if isinstance(part := todo.pop(), dict):
            yield part
            for keyword in ("anyOf", "oneOf", "allOf"):
                todo += part.get(keyword, ())
            if (reference := str(part.get("$ref"))).startswith("#"):
                target = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                todo.append(target)
    if todo:
        raise ValueError("the schema has too many alternatives")
