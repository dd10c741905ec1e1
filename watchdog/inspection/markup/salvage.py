"""Parses the calls in leaked markup. A doubtful call is dropped, because an agent would run it."""

import json
from typing import Any, NamedTuple

from ..calls.schema_normal_form import Uncheckable
from ..calls.schemas import ToolSchema
from ..context import DeclaredTools
from ..output import Call
from .blocks import BlockPart
from .literals import read_gemma_arguments, read_python_calls
from .strict_json import STRICT, load_json
from .syntax import Dialect, Notation
from .tagged_values import read_elements, read_tags

_LABELS = frozenset({"name", "tool_name", "id", "call_id", "tool_call_id", "type", "index"})
"""The keys of a call in JSON, other than the one that holds its arguments."""


class ParsedCall(NamedTuple):
    """A call as the model wrote it, not yet checked against the request."""

    name: str
    arguments: dict[str, Any]


def parse_calls(part: BlockPart, declared: DeclaredTools) -> list[ParsedCall]:
    """The calls in one part of a block, or none if the part is incomplete or damaged."""
    if part.body is None or part.dialect is None:
        return []
    try:
        if part.name is None:
            return _whole_calls(part.body, part.dialect.notation)
        name = _tool_name(part.name, part.dialect, declared)
        return [ParsedCall(name, _arguments(part.body, part.dialect, declared.schema(name)))]
    except (ValueError, RecursionError, TypeError, AttributeError):
        return []  # TypeError and AttributeError come from a malformed schema.


def unwrapped(call: ParsedCall, declared: DeclaredTools) -> ParsedCall | None:
    """None if arguments are nested and cannot be unwrapped: the tool would run without them."""
    schema, arguments = declared.schema(call.name), call.arguments
    while (key := schema.wrapper_in(arguments)) is not None:
        inner = arguments[key]
        try:
            inner = load_json(inner) if isinstance(inner, str) else inner
        except ValueError:
            return None
        if len(arguments) > 1 or not isinstance(inner, dict):
            return None
        arguments = inner
    return ParsedCall(call.name, arguments)


def deliverable(parsed: ParsedCall, declared: DeclaredTools) -> Call | None:
    """The call to deliver, or None unless the request permits it and it matches its schema."""
    if not declared.permits(parsed.name):
        return None
    try:
        if declared.schema(parsed.name).violation(parsed.arguments):
            return None
        arguments = json.dumps(parsed.arguments, ensure_ascii=False, allow_nan=False)
        arguments.encode()  # A lone surrogate cannot be sent.
    except (Uncheckable, ValueError, RecursionError):
        return None
    return Call(parsed.name, arguments)


def call_key(call: Call) -> tuple[str, str]:
    """A key that is equal for calls that differ only in JSON formatting or key order."""
    try:
        return call.name, json.dumps(load_json(call.arguments.strip() or "{}"), sort_keys=True)
    except ValueError:
        return call


def _whole_calls(body: str, notation: Notation) -> list[ParsedCall]:
    if notation is Notation.PYTHON:
        return [ParsedCall(*call) for call in read_python_calls(body)]
    value = STRICT.decode(body)
    read = _from_keyed_json if notation is Notation.KEYED_JSON else _from_json
    return [read(item) for item in (value if isinstance(value, list) else [value])]


def _tool_name(written: str, dialect: Dialect, declared: DeclaredTools) -> str:
    name = written.replace("&amp;", "&")
    # Muse gives a tool that has no namespace one of its own name.
    namespace, _, function = name.partition(".")
    doubled = dialect.name == "muse" and namespace == function and name not in declared.tools
    return function if doubled else name


def _arguments(body: str, dialect: Dialect, schema: ToolSchema) -> dict[str, Any]:
    if dialect.notation is Notation.GEMMA:
        return read_gemma_arguments(body)
    if dialect.body is None or (dialect.body.or_json and body.lstrip().startswith("{")):
        return _as_arguments(STRICT.decode(body))
    read = read_elements if dialect.notation is Notation.ELEMENTS else read_tags
    return read(body, dialect.body, schema)


def _from_json(value: object) -> ParsedCall:
    match value:
        case dict() if len(value.keys() - _LABELS) > 1:
            raise ValueError("an argument may be outside the arguments, and would be lost")
        case (
            {"name": str(name), "arguments": given}
            | {"name": str(name), "parameters": given}
            | {"name": str(name), "args": given}
            | {"tool_name": str(name), "parameters": given}
        ):
            return ParsedCall(name, _as_arguments(given))
        case {"name": str(name), **rest} if not rest:
            return ParsedCall(name, {})
    raise ValueError("not a call")


def _from_keyed_json(value: Any) -> ParsedCall:
    [(name, given)] = value.items()
    return ParsedCall(name, _as_arguments(given))


def _as_arguments(given: object) -> dict[str, Any]:
    arguments = STRICT.decode(given) if isinstance(given, str) else given
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return arguments
