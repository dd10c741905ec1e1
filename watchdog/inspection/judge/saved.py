"""Reads saved traffic as people save it: JSON, JSONL, a dump of events, or plain text."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common.errors import UserError
from ...wire import sse
from ...wire.routes import ApiFormat

MAX_SAVED = 256 << 20
_HTTP_HEADS = re.compile(r"(?:HTTP/[\d.]+ \d{3}.*\n(?:.+\n)*\n)+")
_EVENTS = re.compile(r"(?:(?::|id:|retry:).*\n\s*)*(?:event: ?\S+\s*\n|data: ?(?:\{|\[DONE))", re.I)
_JSON_START = re.compile(r'\{\s*"|\[\s*\{')
_PASTED = re.compile(
    r'(?:(?:#|//|```).*\n\s*){1,64}(?=data: ?\{|event: |[\[{][\s\S]{0,400}"(?:choices|meta_info'
    r'|response|model)")'
)
"""Comments or a code fence, but only before saved traffic: in plain text they are the answer's."""
_SPACE = re.compile(r"[\s\ufeff]*")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


class Saved(NamedTuple):
    line: int
    api: ApiFormat
    body: bytes
    streamed: bool = False
    request: bytes | None = None


def decoded(data: bytes, name: str) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and unify the line ends."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{name}:{line}: not UTF-8 or UTF-16 text") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{name}:{line}: binary data, not text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_saved(data: bytes, name: str, *, as_text: bool = False) -> Iterator[Saved | UserError]:
    """Yield each response, or an error for it, so that one bad line does not lose the others."""
    text = decoded(data, name)
    if not text.strip():
        raise UserError(f"{name}:1: it is empty")
    start = _skip_space(text, 0)
    if not as_text and (lead := _PASTED.match(text, start)):
        text, start = text.rstrip().removesuffix("```"), lead.end()
    if not as_text and (heads := _HTTP_HEADS.match(text, start)):
        start = _skip_space(text, heads.end())
    if not as_text and _EVENTS.match(text, start):
        yield from _streams(_events(text, start, name), name)
    elif not as_text and _JSON_START.match(text, start):
        yield from _streams(_documents(text, start, name), name)
    else:
        yield Saved(1, ApiFormat.CHAT, as_chat({"content": text}))


def as_chat(message: dict[str, Any]) -> bytes:
    """A whole chat response that holds this message."""
    calls = [
        c if "function" in c else {"function": c}
        for c in message.get("tool_calls") or ()
        if isinstance(c, dict)
    ]
    reason = message.get("finish_reason") or ("tool_calls" if calls else "stop")
    choice = {"message": message | {"tool_calls": calls}, "finish_reason": reason}
    usage = {name: message.get(name) for name in ("completion_tokens", "reasoning_tokens")}
    return json.dumps({"choices": [choice], "usage": usage}).encode()


class _SavedItem(NamedTuple):
    line: int
    value: Any
    is_event: bool


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _events(text: str, start: int, name: str) -> Iterator[_SavedItem | UserError]:
    for number, line in enumerate(text[start:].split("\n"), text.count("\n", 0, start) + 1):
        field, _, value = line.strip().lstrip("\ufeff").partition(":")
        if field.lower() == "data" and value.strip():
            try:
                yield _SavedItem(
                    number, None if value.strip() == "[DONE]" else json.loads(value), True
                )
            except (ValueError, RecursionError) as error:
                yield UserError(f"{name}:{number}: the event is not JSON: {_why(error)}")
        elif field.lower() not in ("", "data", "event", "id", "retry"):
            yield UserError(f"{name}:{number}: this line is not part of an event stream")


def _documents(text: str, position: int, name: str) -> Iterator[_SavedItem | UserError]:
    decoder, line, counted = json.JSONDecoder(strict=False), 1, 0
    while (position := _skip_space(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            following = text.find("\n{", position)
            past_its_end = 0 <= following < getattr(error, "pos", 0)
            at = line if past_its_end else getattr(error, "lineno", line)
            problem = f"not valid JSON: {_why(error)}; for plain text, give --text"
            yield UserError(f"{name}:{at}: {problem}")
            position = len(text) if following < 0 else following
        else:
            for each in value if isinstance(value, list) else [value]:
                yield _SavedItem(line, each, isinstance(each, dict) and _is_event(each))


def _why(error: Exception) -> str:
    return str(getattr(error, "msg", "it is nested too deeply")).lower().removesuffix(" at")


def _is_event(value: dict[str, Any]) -> bool:
    match value:
        case {"choices": [{"delta": _}, *_]} | {"object": "chat.completion.chunk"}:
            return True
        case {"type": str(kind)}:
            return kind.startswith(("response.", "message_", "content_block_", "ping"))
    return False


def _streams(items: Iterator[_SavedItem | UserError], name: str) -> Iterator[Saved | UserError]:
    events: list[_SavedItem] = []
    for item in items:
        if isinstance(item, UserError):
            yield item
            continue
        if events and (not item.is_event or _begins_another(item.value, events)):
            yield _stream(events, name)
            events = []
        if not item.is_event:
            yield _whole(item.line, item.value, name)
        elif item.value is not None:
            events.append(item)
    if events:
        yield _stream(events, name)


def _begins_another(value: Any, events: list[_SavedItem]) -> bool:
    last = events[-1].value
    match value, last:
        case (None, _):
            return True
        case (_, {"type": kind}) if kind in _LAST_EVENTS:
            return True
        case (
            {"choices": [{"index": 0, "delta": {"role": "assistant"}}]},
            {"choices": [] | [{"finish_reason": str()}]},
        ):
            return True
    return False


def _stream(events: list[_SavedItem], name: str) -> Saved | UserError:
    api = next(filter(None, (_api_of(event.value) for event in events)), None)
    if api is None:
        return UserError(f"{name}:{events[0].line}: these events are in none of the five formats")
    frames = b"".join(b"data: %b\n\n" % json.dumps(event.value).encode() for event in events)
    return Saved(events[0].line, api, frames + sse.DONE_FRAME, streamed=True)


def _api_of(value: Any) -> ApiFormat | None:
    match value:
        case {"choices": [{"text": str()}, *_]}:
            return ApiFormat.COMPLETIONS
        case {"choices": list()}:
            return ApiFormat.CHAT
        case {"meta_info": _}:
            return ApiFormat.GENERATE
        case {"object": "response"} | {"output": list()}:
            return ApiFormat.RESPONSES
        case {"type": str(kind)} if kind.startswith("response."):
            return ApiFormat.RESPONSES
        case {"type": str(kind)} if kind.startswith(("message", "content_block")):
            return ApiFormat.MESSAGES
    return None


def _whole(line: int, value: Any, name: str, request: Any = None) -> Saved | UserError:
    text = request if isinstance(request, str) else json.dumps(request)
    asked = None if request is None else text.encode(errors="replace")
    if api := _api_of(value):
        return Saved(line, api, json.dumps(value).encode(), request=asked)
    match value:
        case {"response": {"body": dict(inner)}} | {"upstream": dict(inner)}:
            return _whole(line, inner, name, value.get("request"))
        case {"outputs": [dict(output), *_], "request": _}:  # One of the watchdog's own captures.
            message = output | {"tool_calls": output.get("calls")}
            return _whole(line, message, name, value["request"] or value.get("tools"))
        case {"response": dict(inner)}:
            return _whole(line, inner, name, value.get("request"))
        case {"content": str() | None} | {"tool_calls": list()} | {"reasoning_content": str()}:
            return Saved(line, ApiFormat.CHAT, as_chat(value), request=asked)
        case {"error": _} | {"object": "error"}:
            return UserError(f"{name}:{line}: this is an error, and holds no output")
    return UserError(
        f"{name}:{line}: this JSON is no response of a known format; for plain text, give --text"
    )
