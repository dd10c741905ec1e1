"""Chat completions, and the older completions, which differ only in where the text is."""

import re
from typing import Any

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
from .reading import Reader, int_field
from .writing import Rewrite, Writer, fresh_id

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")
_IDS_EVENT = b"event: sglext_ids\n"
_OUTPUT = re.compile(
    rb'"(?:content|reasoning_content|reasoning|refusal|text|finish_reason)": ?"[^"]'
    rb'|"tool_calls": ?\[[^\]]|"error"|\[DONE\]'
)


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _ChatMessage(Struct, gc=False):
    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    refusal: Any = None
    audio: Any = None
    function_call: Any = None


class _Choice(Struct, gc=False):
    index: int = 0
    delta: _ChatMessage | None = None
    message: _ChatMessage | None = None
    text: str | None = None
    finish_reason: str | None = None
    matched_stop: Any = None
    """SGLang gives the stop string, or the id of the token that ended the turn."""


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Json | None = None
    error: Any = None
    message: Any = None
    """Present only in an error."""


_CHUNK = Decoder(_Chunk)


class ChatReader(Reader):
    def __init__(self) -> None:
        self._calls: dict[int, dict[object, int]] = {}
        self._last_call: dict[int, tuple[object, str]] = {}

    def whole(self, body: bytes) -> list[Delta]:
        chunk = decode(_CHUNK, body)
        if not (chunk.choices or chunk.error or chunk.message):
            raise Unreadable("the response has no choices")
        return [*self._read([chunk]), Done()]

    def event(self, payload: bytes) -> list[Delta]:
        return self._read([decode(_CHUNK, payload)])

    def frames(self, frames: bytes) -> list[Delta]:
        """Most batches of frames hold only `data` lines, and can be decoded in one call."""
        done = frames.endswith(sse.DONE_FRAME)
        lines = b"\n" + (frames[: -len(sse.DONE_FRAME)] if done else frames)
        try:
            chunks = _CHUNK.decode_lines(lines.replace(b"\ndata:", b"\n"))
        except (ValueError, RecursionError):
            return super().frames(frames)
        return [*self._read(chunks), Done()] if done else self._read(chunks)

    def _read(self, chunks: list[_Chunk]) -> list[Delta]:
        deltas: list[Delta] = []
        run: list[str] = []
        usage = None
        for chunk in chunks:
            usage = chunk.usage or usage
            if chunk.error or chunk.message:
                deltas.append(ReportedError())
            for choice in chunk.choices or ():
                message = choice.delta
                if (
                    message is not None
                    and type(text := message.content) is str
                    and text
                    and not (choice.index or choice.finish_reason or message.tool_calls)
                    and not (message.reasoning_content or message.reasoning)
                ):
                    run.append(text)
                    continue
                if run:
                    deltas.append(Text(0, "".join(run)))
                    run = []
                self._read_choice(choice, deltas)
        if run:
            deltas.append(Text(0, "".join(run)))
        if usage:
            deltas.append(_usage(usage))
        return deltas

    def _read_choice(self, choice: _Choice, deltas: list[Delta]) -> None:
        index, message = choice.index, choice.delta or choice.message
        if choice.text:
            _extend(deltas, index, choice.text, reasoning=False)
        if message:
            if reasoning := message.reasoning_content or message.reasoning:
                _extend(deltas, index, reasoning, reasoning=True)
            if isinstance(message.content, str):
                _extend(deltas, index, message.content, reasoning=False)
            elif message.content:
                deltas += [Text(index, str(part.get("text", ""))) for part in message.content]
            if message.refusal or message.audio or message.function_call:
                deltas.append(Opaque(index))
            for position, call in enumerate(message.tool_calls or ()):
                key = position if choice.message else call.index
                deltas.append(self._call_delta(index, key, call))
        if choice.finish_reason:
            deltas.append(
                ChoiceStop(index, choice.finish_reason, isinstance(choice.matched_stop, str))
            )

    def _call_delta(self, choice: int, key: object, call: _Call) -> CallDelta:
        # Some parsers give every call the same index, or none; a new id and name is a new call.
        function = call.function or _Function()
        known = self._calls.setdefault(choice, {})
        last_key, last_id = self._last_call.get(choice, (None, ""))
        is_new = key == last_key and call.id and function.name and last_id not in ("", call.id)
        if key not in known or is_new:
            known[key] = max(known.values(), default=-1) + 1
            if len(known) > 1024 or len(self._calls) > 1024:
                raise Unreadable("too many calls")
        self._last_call[choice] = key, call.id or (last_id if key == last_key else "")
        given = function.arguments
        arguments = encode(given).decode() if isinstance(given, dict) else given or ""
        return CallDelta(choice, known[key], call.id or "", function.name or "", arguments)


def _extend(deltas: list[Delta], choice: int, text: str, *, reasoning: bool) -> None:
    last = deltas[-1] if deltas else None
    if type(last) is Text and last.choice == choice and last.reasoning == reasoning:
        last.text += text
    elif text:
        deltas.append(Text(choice, text, reasoning))


def _usage(usage: Json) -> Usage:
    return Usage(
        int_field(usage, "prompt_tokens"),
        int_field(usage, "prompt_tokens_details", "cached_tokens"),
        int_field(usage, "completion_tokens"),
        int_field(usage, "reasoning_tokens")
        or int_field(usage, "completion_tokens_details", "reasoning_tokens"),
    )


class ChatWriter(Writer):
    has_blocks = False

    def __init__(self) -> None:
        self._envelope: Json = {}
        self._reasoning_field = "reasoning_content"
        self._sent_role: set[int] = set()
        self._usage: Json | None = None
        self._extensions: dict[bytes, Json] = {}
        """SGLang's closing `sglext` chunks that were not sent, by their `event` line: 2 at most."""

    def note_frame(self, frame: bytes, *, sent: bool) -> None:
        chunk = sse.json_object(frame)
        if not self._envelope and chunk.get("choices"):
            names = ("id", "object", "created", "model", "system_fingerprint")
            self._envelope = {name: chunk[name] for name in names if name in chunk}
        self._usage = chunk.get("usage") or self._usage
        if chunk.get("sglext") and not (sent or chunk.get("choices")):
            self._extensions[_IDS_EVENT if frame.startswith(_IDS_EVENT) else b""] = chunk
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if "reasoning" in delta and "reasoning_content" not in delta:
                self._reasoning_field = "reasoning"
            if sent and delta.get("role"):
                self._sent_role.add(choice.get("index", 0))

    def without_text(self, frame: bytes) -> bytes:
        chunk = decode(OBJECT, sse.payload(frame))
        holds_more = False
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            for name in _TEXT_FIELDS:
                if delta.pop(name, None) and name == "reasoning":
                    self._reasoning_field = name
            others = (*delta.values(), choice.get("finish_reason"), choice.get("logprobs"))
            holds_more |= any(others)
        return sse.frame(chunk) if holds_more else b""

    def text(self, text: Text) -> bytes:
        field = self._reasoning_field if text.reasoning else "content"
        return self._frame(text.choice, {field: text.text})

    def ending(self, rewrites: list[Rewrite], usage: Usage) -> bytes:
        frames = []
        for rewrite in rewrites:
            frames += [self.text(text) for text in rewrite.texts]
            for call in _calls(rewrite):
                frames.append(self._frame(rewrite.choice, {"tool_calls": [call]}))
            frames.append(self._frame(rewrite.choice, {}, rewrite.reason))
        for name, chunk in self._extensions.items():
            frames.append(name + sse.frame(chunk | self._envelope))
        if self._usage:
            frames.append(sse.frame(self._envelope | {"choices": [], "usage": self._usage}))
        return b"".join(frames) + sse.DONE_FRAME

    def whole(self, body: bytes, rewrites: list[Rewrite]) -> bytes:
        response = decode(OBJECT, body)
        choices = {choice.get("index", 0): choice for choice in response["choices"]}
        for rewrite in rewrites:
            choice = choices[rewrite.choice]
            message = choice["message"]
            message["content"] = rewrite.joined(reasoning=False)
            reasoning = rewrite.joined(reasoning=True) or None
            fields = [name for name in _TEXT_FIELDS[1:] if name in message]
            default = ["reasoning_content"] if reasoning else []
            message |= dict.fromkeys(fields or default, reasoning)
            message.pop("tool_calls", None)
            if rewrite.calls:
                message["tool_calls"] = _calls(rewrite)
            choice["finish_reason"] = rewrite.reason
            if rewrite.reason == FinishReason.TOOL_CALLS and "matched_stop" in choice:
                choice["matched_stop"] = None
        return encode(response)

    def _frame(self, index: int, delta: Json, reason: str | None = None) -> bytes:
        if index not in self._sent_role:
            self._sent_role.add(index)
            delta = {"role": "assistant"} | delta
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": reason}
        return sse.frame(self._envelope | {"choices": [choice]})


def _calls(rewrite: Rewrite) -> list[Json]:
    return [
        {
            "id": call.id or fresh_id("call"),
            "index": index,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for index, call in enumerate(rewrite.calls)
    ]


def cut_completion(last_frame: bytes) -> bytes:
    """The frames that end a stream of completions at the token limit."""
    chunk = decode(OBJECT, sse.payload(last_frame))
    chunk["choices"] = [{"index": 0, "text": "", "logprobs": None, "finish_reason": "length"}]
    return sse.frame(chunk) + sse.DONE_FRAME


def has_output(frames: bytes) -> bool:
    return _OUTPUT.search(frames) is not None


def error(status: int, code: str, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
