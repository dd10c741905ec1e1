"""Reads and writes OpenAI's Responses API."""

import re
from io import StringIO
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from . import sse
from .decoding import MAX_DOCUMENT, OBJECT, Json, Unreadable, decode, encode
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

_ANSWER = "response.output_text.delta"
_REASONING = "response.reasoning_text.delta"
_SUMMARY = "response.reasoning_summary_text.delta"
_SEQUENCE = re.compile(rb'"sequence_number": ?(\d{1,12})')
_CLOSING = frozenset(
    f"response.{name}.done"
    for name in (
        "output_text", "content_part", "reasoning_text", "reasoning_summary_text",
        "reasoning_summary_part",
    )
)  # fmt: skip
_FINAL = ("response.completed", "response.incomplete")


class _Part(Struct, gc=False):
    text: str | None = None


class _Item(Struct, gc=False):
    type: str = ""
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class _Response(Struct, gc=False):
    output: list[_Item] | None = None
    status: str | None = None
    incomplete_details: Json | None = None
    usage: Json | None = None
    error: Any = None


class _ResponsesEvent(Struct, gc=False):
    type: str = ""
    delta: Any = None
    output_index: int = 0
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None


_EVENT = Decoder(_ResponsesEvent)
_RESPONSE = Decoder(_Response)


class ResponsesReader(Reader):
    def __init__(self) -> None:
        self._calls: dict[int, int] = {}
        self._with_arguments: set[int] = set()

    def whole(self, body: bytes) -> list[Delta]:
        response = decode(_RESPONSE, body)
        if response.error:
            return [ReportedError()]
        if response.output is None:
            raise Unreadable("the response has no output")
        deltas: list[Delta] = []
        for position, item in enumerate(response.output):
            reasoning = item.type == "reasoning"
            for part in item.content or item.summary or ():
                deltas.append(Text(0, part.text, reasoning) if part.text else Opaque(0))
            deltas += self._item(position, item)
        return deltas + self._end(response)

    def event(self, payload: bytes) -> list[Delta]:
        event = decode(_EVENT, payload)
        kind, position = event.type, event.output_index
        if kind in (_ANSWER, _REASONING, _SUMMARY):
            return [Text(0, str(event.delta), kind != _ANSWER)] if event.delta else []
        if kind == "response.function_call_arguments.delta" and position in self._calls:
            self._with_arguments.add(position)
            return [CallDelta(0, self._calls[position], arguments=str(event.delta or ""))]
        if event.item:
            return self._item(position, event.item)
        if kind in _FINAL and event.response:
            return self._end(event.response)
        if kind == "response.refusal.delta":
            return [Opaque(0)]
        return [ReportedError()] if event.error or kind in ("error", "response.failed") else []

    def _item(self, position: int, item: _Item) -> list[Delta]:
        if item.type != "function_call":
            return [] if item.type in ("message", "reasoning") else [Opaque(0)]
        if len(self._calls) > 1024:
            raise Unreadable("too many calls")
        index = self._calls.setdefault(position, len(self._calls))
        arguments = "" if position in self._with_arguments else item.arguments or ""
        if arguments:
            self._with_arguments.add(position)
        return [CallDelta(0, index, item.call_id or "", item.name or "", arguments)]

    def _end(self, response: _Response) -> list[Delta]:
        reason = FinishReason.TOOL_CALLS if self._calls else FinishReason.STOP
        if response.status not in (None, "completed"):
            why = (response.incomplete_details or {}).get("reason") or response.status
            reason = FinishReason.LENGTH if why == "max_output_tokens" else str(why)
        usage = Usage(
            int_field(response.usage, "input_tokens"),
            int_field(response.usage, "input_tokens_details", "cached_tokens"),
            int_field(response.usage, "output_tokens"),
            int_field(response.usage, "output_tokens_details", "reasoning_tokens"),
        )
        return [ChoiceStop(0, reason), usage, Done()]


class ResponsesWriter(Writer):
    """The format repeats every text in its closing events, so this writer keeps what it sent."""

    def __init__(self) -> None:
        self._response: Json = {}
        self._sequence = 0
        self._done: list[Json] = []
        self._open: Json | None = None
        self._part: str | None = None
        """`content` or `summary`, once the open item has a part that takes text."""
        self._text = StringIO(newline="")
        self._closing: set[str] = set()
        """The kinds of event with which the engine has begun to close the open item."""

    def note_frame(self, frame: bytes, *, sent: bool) -> None:
        event = sse.json_object(frame)
        kind = event.get("type")
        if isinstance(response := event.get("response"), dict):
            self._response = response | {"id": self._response.get("id", response.get("id"))}
        if not sent or not kind:
            return
        number = int_field(event, "sequence_number")
        self._sequence = (self._sequence if number is None else number) + 1
        if kind == "response.output_item.added":
            self._opened(typed_object(event, "item"))
        elif kind == "response.content_part.added":
            self._part = "content"
        elif kind == "response.reasoning_summary_part.added":
            self._part = "summary"
        elif kind == "response.output_item.done":
            self._done.append(typed_object(event, "item"))
            self._open = None
        elif kind in _CLOSING:
            self._closing.add(kind)

    def note_sent_text(self, text: Text, frame: bytes) -> None:
        numbered = _SEQUENCE.search(frame)
        self._sequence = (int(numbered[1]) if numbered else self._sequence) + 1
        self._keep(text.text)

    def fits(self, text: Text) -> bool:
        wanted = "reasoning" if text.reasoning else "message"
        return self._open is not None and self._open["type"] == wanted and not self._closing

    def renumbered(self, frames: bytes) -> bytes:
        fitted = []
        for frame in sse.split(frames):
            event = sse.json_object(frame)
            number = int_field(event, "sequence_number")
            if number is not None and number < self._sequence:
                frame = sse.named_frame(event | {"sequence_number": self._sequence})
                self._sequence += 1
            fitted.append(frame)
        return b"".join(fitted)

    def text(self, text: Text) -> bytes:
        frames = b""
        if not self.fits(text):
            frames = self._begin(_text_item(reasoning=text.reasoning) | {"status": "in_progress"})
        if self._part is None and not text.reasoning:
            frames += self._part_event("response.content_part.added", part=_part("message", ""))
            self._part = "content"
        self._keep(text.text)
        if not text.reasoning:
            return frames + self._part_event(_ANSWER, delta=text.text, logprobs=[])
        kind = _SUMMARY if self._part == "summary" else _REASONING
        return frames + self._part_event(kind, delta=text.text)

    def ending(self, rewrites: list[Rewrite], usage: Usage) -> bytes:
        (rewrite,) = rewrites
        frames = [self.text(text) for text in rewrite.texts]
        for call in rewrite.calls:
            item = _call_item(call)
            frames.append(self._begin(item | {"arguments": "", "status": "in_progress"}))
            location = {"item_id": item["id"], "output_index": len(self._done)}
            kind = "response.function_call_arguments"
            frames.append(self._event(f"{kind}.delta", **location, delta=call.arguments))
            frames.append(
                self._event(f"{kind}.done", **location, name=call.name, arguments=call.arguments)
            )
            frames.append(self._finish_item(item))
        frames.append(self._close())
        response = self._response | {"output": self._done} | _status(rewrite)
        response["usage"] = response.get("usage") or _counts(usage)
        return b"".join(frames) + self._event(f"response.{response['status']}", response=response)

    def whole(self, body: bytes, rewrites: list[Rewrite]) -> bytes:
        (rewrite,) = rewrites
        response = decode(OBJECT, body)
        given = {item.get("type"): item for item in response["output"]}
        output = []
        for reasoning in (True, False):
            if (text := rewrite.joined(reasoning=reasoning)).strip():
                item = _text_item(reasoning=reasoning)
                item |= given.get(item["type"], {})
                output.append(item | {"content": [_part(item["type"], text)]})
        output += map(_call_item, rewrite.calls)
        return encode(response | {"output": output} | _status(rewrite))

    def _keep(self, text: str) -> None:
        if self._text.tell() <= MAX_DOCUMENT:
            self._text.write(text)

    def _opened(self, item: Json) -> None:
        self._open, self._part, self._text, self._closing = item, None, StringIO(newline=""), set()

    def _begin(self, item: Json) -> bytes:
        closed = self._close()
        self._opened(item)
        added = self._event("response.output_item.added", output_index=len(self._done), item=item)
        return closed + added

    def _close(self) -> bytes:
        item = self._open
        if item is None:
            return b""
        text, frames = self._text.getvalue(), b""
        part, field = _part(item["type"], text), self._part or "content"
        if item["type"] == "message" and self._part:
            frames = self._part_event("response.output_text.done", text=text, logprobs=[])
            frames += self._part_event("response.content_part.done", part=part)
        elif field == "summary":
            part = {"type": "summary_text", "text": text}
            frames = self._part_event("response.reasoning_summary_text.done", text=text)
            frames += self._part_event("response.reasoning_summary_part.done", part=part)
        elif text:
            frames = self._part_event("response.reasoning_text.done", text=text)
        return frames + self._finish_item(item | {field: [part], "status": "completed"})

    def _finish_item(self, item: Json) -> bytes:
        frame = self._event("response.output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._open = None
        return frame

    def _part_event(self, kind: str, **fields: object) -> bytes:
        if kind in self._closing:
            return b""
        index = "summary_index" if self._part == "summary" else "content_index"
        location = {"item_id": (self._open or {}).get("id"), "output_index": len(self._done)}
        return self._event(kind, **location, **{index: 0}, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return sse.named_frame({"type": kind, **fields, "sequence_number": self._sequence - 1})


def _text_item(*, reasoning: bool) -> Json:
    common = {"content": [], "status": "completed"}
    if reasoning:
        return {"id": fresh_id("rs"), "type": "reasoning", "summary": [], **common}
    return {"id": fresh_id("msg"), "type": "message", "role": "assistant", **common}


def _part(item_type: str, text: str) -> Json:
    if item_type == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}


def _call_item(call: WholeCall) -> Json:
    return {
        "id": fresh_id("fc"),
        "type": "function_call",
        "call_id": call.id or fresh_id("call"),
        "name": call.name,
        "arguments": call.arguments,
        "status": "completed",
    }


def _status(rewrite: Rewrite) -> Json:
    if rewrite.reason in (FinishReason.STOP, FinishReason.TOOL_CALLS):
        return {"status": "completed", "incomplete_details": None}
    why = "max_output_tokens" if rewrite.reason == FinishReason.LENGTH else None
    return {"status": "incomplete", "incomplete_details": {"reason": why}}


def _counts(usage: Usage) -> Json | None:
    if usage.prompt_tokens is None or usage.completion_tokens is None:
        return None
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens or 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def next_sequence_number(frames: bytes) -> int:
    """The number of the event that follows these, which may be only the end of a stream."""
    numbers = _SEQUENCE.findall(frames)
    return int(numbers[-1]) + 1 if numbers else 0


def error_frame(body: Json, sequence_number: int) -> bytes:
    """The format's own error event is flat, but the openai SDK raises only on an `error` key."""
    flat = {name: body["error"][name] for name in ("code", "message", "param")}
    return sse.named_frame({"type": "error", **flat, **body, "sequence_number": sequence_number})
