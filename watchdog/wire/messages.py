"""Reads and writes Anthropic's Messages API."""

from msgspec import Struct
from msgspec.json import Decoder

from . import sse
from .decoding import OBJECT, Json, Unreadable, decode, encode
from .deltas import (
    CallDelta,
    ChoiceStop,
    Delta,
    Done,
    FinishReason,
    Opaque,
    ReportedError,
    Text,
    Usage,
)
from .reading import Reader, int_field, typed_object
from .writing import Rewrite, WholeCall, Writer, fresh_id

_OWN_REASONS = {
    FinishReason.STOP: "end_turn",
    FinishReason.LENGTH: "max_tokens",
    FinishReason.TOOL_CALLS: "tool_use",
}
_REASONS = {own: ours for ours, own in _OWN_REASONS.items()} | {"stop_sequence": FinishReason.STOP}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class _Block(Struct, gc=False):
    """A content block, or a delta to one or to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    id: str = ""
    name: str = ""
    input: object = None
    stop_reason: str | None = None


class _MessagesEvent(Struct, gc=False):
    """An event, or a whole message."""

    type: str = ""
    content: list[_Block] | None = None
    content_block: _Block | None = None
    delta: _Block | None = None
    message: Json | None = None
    stop_reason: str | None = None
    usage: Json | None = None


_EVENT = Decoder(_MessagesEvent)


class MessagesReader(Reader):
    def __init__(self) -> None:
        self._calls = 0
        self._in_call = False

    def whole(self, body: bytes) -> list[Delta]:
        message = decode(_EVENT, body)
        if message.type == "error":
            return [ReportedError()]
        if message.content is None:
            raise Unreadable("the response has no content")
        deltas = [delta for block in message.content for delta in self._block(block, whole=True)]
        return [*deltas, *_stop(message.stop_reason), _usage(message.usage), Done()]

    def event(self, payload: bytes) -> list[Delta]:
        event = decode(_EVENT, payload)
        delta = event.delta
        if event.type == "content_block_delta" and delta:
            if delta.partial_json is not None and self._in_call:
                return [CallDelta(0, self._calls - 1, arguments=delta.partial_json)]
            return _texts(delta)
        if event.content_block:
            return self._block(event.content_block, whole=False)
        if event.type == "message_start" and event.message:
            return [_usage(event.message.get("usage"))]
        if event.type == "message_delta" and delta:
            return [*_stop(delta.stop_reason), _usage(event.usage)]
        ends: dict[str, list[Delta]] = {"message_stop": [Done()], "error": [ReportedError()]}
        return ends.get(event.type, [])

    def _block(self, block: _Block, *, whole: bool) -> list[Delta]:
        self._in_call = block.type == "tool_use"
        if self._in_call:
            self._calls += 1
            arguments = encode(block.input).decode() if whole or block.input else ""
            return [CallDelta(0, self._calls - 1, block.id, block.name, arguments)]
        return _texts(block) if block.type in ("text", "thinking") else [Opaque(0)]


def _texts(block: _Block) -> list[Delta]:
    if block.thinking:
        return [Text(0, block.thinking, reasoning=True)]
    return [Text(0, block.text)] if block.text else []


def _stop(reason: str | None) -> list[Delta]:
    return (
        [ChoiceStop(0, _REASONS.get(reason, reason), reason == "stop_sequence")] if reason else []
    )


def _usage(usage: object) -> Usage:
    fresh, cached = int_field(usage, "input_tokens"), int_field(usage, "cache_read_input_tokens")
    stored = int_field(usage, "cache_creation_input_tokens") or 0
    prompt = None if fresh is None else fresh + stored + (cached or 0)
    return Usage(prompt, cached, int_field(usage, "output_tokens") or None)


class MessagesWriter(Writer):
    def __init__(self) -> None:
        self._index = -1
        self._open: str | None = None
        self._usage: Json = {}

    def note_frame(self, frame: bytes, *, sent: bool) -> None:
        event = sse.json_object(frame)
        if event.get("type") == "message_delta":
            self._usage = event.get("usage") or {}
        elif sent and event.get("type") == "content_block_start":
            self._index += 1
            self._open = typed_object(event, "content_block")["type"]
        elif sent and event.get("type") == "content_block_stop":
            self._open = None

    def fits(self, text: Text) -> bool:
        return self._open == _kind(text)

    def text(self, text: Text) -> bytes:
        kind = _kind(text)
        start = b"" if self.fits(text) else self._start(_empty_block(kind))
        return start + self._block_event("delta", delta={"type": f"{kind}_delta", kind: text.text})

    def ending(self, rewrites: list[Rewrite], usage: Usage) -> bytes:
        (rewrite,) = rewrites
        frames = [self.text(text) for text in rewrite.texts]
        for call in rewrite.calls:
            frames.append(self._start(_call_block(call, {})))
            delta = {"type": "input_json_delta", "partial_json": call.arguments}
            frames.append(self._block_event("delta", delta=delta))
        reason = _OWN_REASONS.get(rewrite.reason, rewrite.reason)
        stop = {"stop_reason": reason, "stop_sequence": None}
        counts = self._usage or {"output_tokens": usage.completion_tokens or 0}
        frames.append(self._close())
        frames.append(sse.named_frame({"type": "message_delta", "delta": stop, "usage": counts}))
        return b"".join(frames) + sse.named_frame({"type": "message_stop"})

    def whole(self, body: bytes, rewrites: list[Rewrite]) -> bytes:
        (rewrite,) = rewrites
        message = decode(OBJECT, body)
        texts = {
            kind: rewrite.joined(reasoning=kind == "thinking") for kind in ("thinking", "text")
        }
        given = {block.get("type"): block for block in message["content"]}
        blocks = [
            _empty_block(kind) | given.get(kind, {}) | {kind: text}
            for kind, text in texts.items()
            if text.strip()
        ]
        for call in rewrite.calls:
            blocks.append(_call_block(call, decode(OBJECT, call.arguments.encode() or b"{}")))
        reason = _OWN_REASONS.get(rewrite.reason, rewrite.reason)
        return encode(message | {"content": blocks, "stop_reason": reason})

    def _start(self, block: Json) -> bytes:
        closed = self._close()
        self._index += 1
        self._open = block["type"]
        return closed + self._block_event("start", content_block=block)

    def _close(self) -> bytes:
        was_open, self._open = self._open, None
        return self._block_event("stop") if was_open else b""

    def _block_event(self, step: str, **fields: object) -> bytes:
        return sse.named_frame({"type": f"content_block_{step}", "index": self._index, **fields})


def _kind(text: Text) -> str:
    return "thinking" if text.reasoning else "text"


def _empty_block(kind: str) -> Json:
    return {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})


def _call_block(call: WholeCall, arguments: Json) -> Json:
    identifier = call.id or fresh_id("toolu")
    return {"type": "tool_use", "id": identifier, "name": call.name, "input": arguments}


def error(status: int, code: str, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}}
