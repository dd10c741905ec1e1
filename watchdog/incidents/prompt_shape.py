"""What a capture keeps of a request without its prompt: the tools, and the messages' shape.

Only the fields that are named here are read, so one that an API adds is never stored.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Raw, Struct
from msgspec.json import Decoder

from ..store.records import MessageShape, Part, Shape
from ..wire.decoding import Unreadable, decode, encode
from ..wire.density import is_dense

MAX_MESSAGES = 500
MAX_PARTS = 32
MAX_TOOLS = 1 << 20

_MAX_DENSE = 8 << 20
"""Even to pass over this much of `{},` holds the interpreter's lock for some 15 ms."""
_ABSENT = Raw(b"null")
_NAME = re.compile(rb'"([a-z_]{1,32})"')


class _Request(Struct, gc=False):
    tools: Raw = _ABSENT
    tool_choice: Raw = _ABSENT
    parallel_tool_calls: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    messages: Raw = _ABSENT
    input: Raw = _ABSENT
    prompt: Raw = _ABSENT
    text: Raw = _ABSENT
    input_ids: Raw = _ABSENT


class _MessageShape(Struct, gc=False):
    """A message, or an input item of the Responses API."""

    role: Raw = _ABSENT
    type: Raw = _ABSENT
    reasoning_content: Raw = _ABSENT
    content: Raw = _ABSENT
    tool_calls: Raw = _ABSENT
    arguments: Raw = _ABSENT
    output: Raw = _ABSENT
    tools: Raw = _ABSENT


class _Typed(Struct, gc=False):
    type: Raw = _ABSENT


_REQUEST, _MESSAGE = Decoder(_Request), Decoder(_MessageShape)
_TYPED, _LIST = Decoder(_Typed), Decoder(list[Raw])


def outline(api: str, body: bytes) -> tuple[str | None, Shape]:
    """The fields that declare tools, as a JSON object, and the shape."""
    if len(body) > _MAX_DENSE and is_dense(body):
        return None, Shape(size=len(body))
    try:
        request = decode(_REQUEST, body)
    except Unreadable:
        return None, Shape(size=len(body))
    prompt = request.text if api == "generate" else request.prompt
    messages = [
        MessageShape(role, _parts(raw, kind))
        for role, kind, raw in (
            ("system", "text", request.system),
            ("system", "text", request.instructions),
            ("user", "text", prompt),
            ("user", "token_ids", request.input_ids),
        )
        if _given(raw)
    ]
    turns = request.messages if _given(request.messages) else request.input
    items, tools = _items(turns), _items(request.tools)
    if _given(turns) and not items:
        messages.append(MessageShape("user", _parts(turns, "text")))
    # The first messages set the task, and the last ones led to the response.
    left_out = max(0, len(items) - MAX_MESSAGES)
    del items[MAX_MESSAGES // 10 : MAX_MESSAGES // 10 + left_out]
    for item in items:
        with suppress(Unreadable):
            message = decode(_MESSAGE, item)
            role = _name(message.role) or _name(message.type) or "other"
            messages.append(MessageShape(role, list(_parts_of(message))))
            tools += _items(message.tools)  # SGLang lets a system message declare them too.
    return _declared(request, tools), Shape(size=len(body), messages=messages, left_out=left_out)


def _declared(request: _Request, tools: list[Raw]) -> str | None:
    options = {name: getattr(request, name) for name in ("tool_choice", "parallel_tool_calls")}
    if not tools or sum(map(len, (*tools, *options.values()))) > MAX_TOOLS:
        return None
    given = {name: raw for name, raw in options.items() if _given(raw)}
    return encode({"tools": tools, **given}).decode(errors="replace")


def _parts_of(message: _MessageShape) -> Iterator[Part]:
    if _given(message.reasoning_content):
        yield Part("reasoning", len(message.reasoning_content))
    if _given(message.content):
        yield from _parts(message.content, "text")
    for kind in ("tool_calls", "arguments", "output"):
        if _given(raw := getattr(message, kind)):
            yield Part(kind, len(raw))


def _parts(content: Raw, kind: str) -> list[Part]:
    """Content is a string, or a list of parts that each have a type."""
    items = _items(content)
    with suppress(Unreadable):
        parts = [
            Part(_name(decode(_TYPED, item).type) or "other", len(item))
            for item in items[:MAX_PARTS]
        ]
        if rest := items[MAX_PARTS:]:
            parts.append(Part("more", sum(map(len, rest))))
        if parts:
            return parts
    return [Part(kind, len(content))]


def _items(raw: Raw) -> list[Raw]:
    """The objects in a list. Any other value has none, nor has a list that is too dense."""
    if re.match(rb"\[\s*\{", raw) and not is_dense(raw):
        with suppress(Unreadable):
            return decode(_LIST, raw)
    return []


def _name(raw: Raw) -> str:
    """A client can write anything as a role or a type, and only a plain name is kept."""
    found = _NAME.fullmatch(raw)
    return bytes(found[1]).decode() if found else ""


def _given(raw: Raw) -> bool:
    return raw != _ABSENT
