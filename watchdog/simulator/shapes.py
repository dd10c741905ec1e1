"""SGLang's wire format for chat, completions and `/generate`, down to the order of the keys."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from http import HTTPStatus
from typing import Any

from .prompt import ParsedPrompt
from .reply import Piece, ScriptedReply, token_id

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
ABORTED = "The request was aborted by the scheduler."
_END_OF_TEXT = 1


def encode(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def frame(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_frame(value: Json) -> bytes:
    return b"event: %b\n%b" % (value["type"].encode(), frame(value))


def new_id(prefix: str = "", length: int = 32) -> str:
    return prefix + uuid.uuid4().hex[:length]


def error_body(api: str | None, status: int, message: str) -> Json:
    """Each API wraps its errors in its own way."""
    if api == "generate":
        return {"error": {"message": message}}
    kind = {400: "invalid_request_error", 503: "overloaded_error"}.get(status, "api_error")
    if api == "messages":
        return {"type": "error", "error": {"type": kind, "message": message}}
    if api == "responses":
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}
    known = {code.value: code.name for code in HTTPStatus} | {400: "BadRequestError"}
    kind = known.get(status, "Error")
    return {"object": "error", "message": message, "type": kind, "param": None, "code": status}


class ResponseFormat(ABC):
    """Writes one response. `end` and `whole` take one reply for each choice, from `settle`."""

    def __init__(
        self, prompt: ParsedPrompt, model: str, cached_tokens: int, dp_rank: int | None
    ) -> None:
        self.prompt = prompt
        self.model = prompt.fields.model or model
        self.cached_tokens = cached_tokens
        self.dp_rank = dp_rank
        self.id = prompt.fields.rid or new_id()
        self.created = int(time.time())

    def begin(self) -> bytes:
        return b""

    @abstractmethod
    def piece(self, choice: int, piece: Piece, last_of: ScriptedReply | None) -> bytes:
        """The events of one step. `last_of` is the settled reply if this piece is its last."""

    @abstractmethod
    def end(self, replies: list[ScriptedReply]) -> bytes: ...

    @abstractmethod
    def whole(self, replies: list[ScriptedReply]) -> Json: ...

    def failure(self) -> bytes:
        """How a stream ends when the engine gives up on it."""
        error = error_body(self.prompt.api, 503, ABORTED)
        return f"data: {json.dumps({'error': error})}\n\n".encode() + DONE


class _OpenAi(ResponseFormat):
    def _envelope(self, kind: str, choices: list[Json], **more: object) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return {**head, "choices": choices, **more}

    def _choice(self, index: int, reply: ScriptedReply | None, **output: object) -> Json:
        reason = reply.finish_reason if reply else None
        stopped = reason == "stop" or (reason == "tool_calls" and self.prompt.stream)
        return {
            "index": index,
            **output,
            "logprobs": None,
            "finish_reason": reason,
            "matched_stop": _END_OF_TEXT if stopped else None,
        }

    def _usage(self, replies: list[ScriptedReply]) -> Json:
        tokens = sum(reply.completion_tokens or 0 for reply in replies)
        cached = {"cached_tokens": self.cached_tokens} if self.cached_tokens else None
        return {
            "prompt_tokens": self.prompt.tokens,
            "total_tokens": self.prompt.tokens + tokens,
            "completion_tokens": tokens,
            "prompt_tokens_details": cached,
            "reasoning_tokens": sum(reply.reasoning_tokens or 0 for reply in replies),
            "completion_tokens_details": None,
        }

    def _tail(self, kind: str, replies: list[ScriptedReply]) -> bytes:
        if not self.prompt.include_usage:
            return DONE
        return frame(self._envelope(kind, [], usage=self._usage(replies))) + DONE

    def _whole(self, kind: str, choices: list[Json], replies: list[ScriptedReply]) -> Json:
        span = {"version": "default", "start": 0, "end": replies[0].completion_tokens}
        metadata = {"weight_version": "default", "weight_versions": [span]}
        return self._envelope(kind, choices, usage=self._usage(replies), metadata=metadata)


def _tool_call(index: int, name: str | None, arguments: str) -> Json:
    return {
        "id": None if name is None else new_id("call_", 24),
        "index": index,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


class Chat(_OpenAi):
    _CHUNK = "chat.completion.chunk"

    def _chunk(
        self, index: int, delta: Json, reply: ScriptedReply | None = None, **more: object
    ) -> bytes:
        return frame(self._envelope(self._CHUNK, [self._choice(index, reply, delta=delta)], **more))

    def begin(self) -> bytes:
        role = {"reasoning_content": None, "role": "assistant", "content": ""}
        return b"".join(self._chunk(index, role) for index in range(self.prompt.choices))

    def piece(self, choice: int, piece: Piece, last_of: ScriptedReply | None) -> bytes:
        if piece.channel == "reasoning":
            return self._chunk(choice, {"reasoning_content": piece.text})
        if piece.channel == "content" and not self.prompt.tools:
            return self._chunk(choice, {"reasoning_content": None, "content": piece.text})
        # SGLang uses a different serializer for output that has been through a tool-call parser.
        delta: Json = {"role": None, "content": None, "reasoning_content": None}
        if piece.channel == "content":
            delta["content"] = piece.text
        else:
            delta["tool_calls"] = [_tool_call(piece.call, piece.name, piece.text)]
        return self._chunk(choice, delta, usage=None)

    def end(self, replies: list[ScriptedReply]) -> bytes:
        ends = (self._chunk(i, {"reasoning_content": None}, r) for i, r in enumerate(replies))
        return b"".join(ends) + self._tail(self._CHUNK, replies)

    def whole(self, replies: list[ScriptedReply]) -> Json:
        choices = [self._choice(i, r, message=self._message(r)) for i, r in enumerate(replies)]
        return self._whole("chat.completion", choices, replies)

    @staticmethod
    def _message(reply: ScriptedReply) -> Json:
        calls = [_tool_call(i, c.name, c.arguments) for i, c in enumerate(reply.tool_calls)]
        return {
            "role": "assistant",
            "content": reply.content,
            "reasoning_content": reply.reasoning_content,
            **({"tool_calls": calls} if calls else {}),
        }


class Completions(_OpenAi):
    _KIND = "text_completion"

    def piece(self, choice: int, piece: Piece, last_of: ScriptedReply | None) -> bytes:
        text = piece.text if piece.channel == "content" else ""
        choices = [self._choice(choice, last_of, text=text)]
        return frame(self._envelope(self._KIND, choices, usage=None))

    def end(self, replies: list[ScriptedReply]) -> bytes:
        return self._tail(self._KIND, replies)

    def whole(self, replies: list[ScriptedReply]) -> Json:
        choices = [self._choice(i, reply, text=reply.content) for i, reply in enumerate(replies)]
        return self._whole(self._KIND, choices, replies)


class Generate(ResponseFormat):
    """Each event holds all the text so far. `meta_info` leaves out SGLang's timings."""

    def begin(self) -> bytes:
        self._text = ""
        self._ids: list[int] = []
        return b""

    def piece(self, choice: int, piece: Piece, last_of: ScriptedReply | None) -> bytes:
        self._text += piece.text if piece.channel == "content" else ""
        self._ids.append(token_id(piece.text))
        return frame(self._output(self._text, self._ids, last_of))

    def end(self, replies: list[ScriptedReply]) -> bytes:
        return DONE

    def whole(self, replies: list[ScriptedReply]) -> Json:
        [reply] = replies
        return self._output(reply.content, list(range(reply.completion_tokens or 0)), reply)

    def failure(self) -> bytes:
        error = {"message": ABORTED, "type": "SERVICE_UNAVAILABLE", "code": 503, "retryable": True}
        return frame({"error": error}) + DONE

    def _output(self, text: str, ids: list[int], ended: ScriptedReply | None) -> Json:
        tokens = ended.completion_tokens if ended else len(ids)
        endings: dict[str, Json] = {
            "length": {"type": "length", "length": tokens},
            "abort": {"type": "abort", "message": ABORTED},
        }
        stop = {"type": "stop", "matched": _END_OF_TEXT}
        meta = {
            "id": self.id,
            "finish_reason": endings.get(ended.finish_reason, stop) if ended else None,
            "prompt_tokens": self.prompt.tokens,
            "weight_version": "default",
            "num_retractions": 0,
            "reasoning_tokens": 0,
            "completion_tokens": tokens,
            "cached_tokens": self.cached_tokens,
            "dp_rank": self.dp_rank,
        }
        return {"text": text, "output_ids": ids, "meta_info": meta}
