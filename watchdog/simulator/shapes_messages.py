"""SGLang's wire format for Anthropic's `/v1/messages`."""

import json

from .reply import Piece, ScriptedCall, ScriptedReply
from .shapes import ABORTED, Json, ResponseFormat, error_body, named_frame, new_id

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _tool_use(call: ScriptedCall) -> Json:
    try:
        arguments = json.loads(call.arguments)
    except ValueError:
        arguments = {}
    return {"type": "tool_use", "id": new_id("call_", 24), "name": call.name, "input": arguments}


def _stop_reason(reply: ScriptedReply) -> str:
    return _STOP_REASONS.get(reply.finish_reason, "end_turn")


class Messages(ResponseFormat):
    _open: tuple[str, int] | None = None
    _index = -1

    def begin(self) -> bytes:
        return named_frame({"type": "message_start", "message": self._message([], 0)})

    def piece(self, choice: int, piece: Piece, last_of: ScriptedReply | None) -> bytes:
        if not piece.text and piece.name is None:
            return b""
        kind, key = _DELTAS[piece.channel]
        events = b""
        if self._open != (piece.channel, piece.call):
            events = self._close()
            self._open, self._index = (piece.channel, piece.call), self._index + 1
            if piece.name is not None:
                return events + self._block(
                    "start", content_block=_tool_use(ScriptedCall(piece.name, ""))
                )
            events += self._block("start", content_block={"type": key, key: ""})
        return events + self._block("delta", delta={"type": kind, key: piece.text})

    def end(self, replies: list[ScriptedReply]) -> bytes:
        [reply] = replies
        ending = {
            "type": "message_delta",
            "delta": {"stop_reason": _stop_reason(reply)},
            "usage": {"output_tokens": reply.completion_tokens},
        }
        return self._close() + named_frame(ending) + named_frame({"type": "message_stop"})

    def whole(self, replies: list[ScriptedReply]) -> Json:
        [reply] = replies
        texts = (("thinking", reply.reasoning_content), ("text", reply.content))
        blocks: list[Json] = [{"type": key, key: text} for key, text in texts if text]
        blocks += map(_tool_use, reply.tool_calls)
        return self._message(blocks, reply.completion_tokens, stop_reason=_stop_reason(reply))

    def failure(self) -> bytes:
        return named_frame(error_body(self.prompt.api, 503, ABORTED))

    def _message(self, blocks: list[Json], tokens: int | None, **more: object) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "content": blocks,
            "model": self.model,
            **more,
            "usage": {"input_tokens": self.prompt.tokens, "output_tokens": tokens},
        }

    def _block(self, step: str, **fields: object) -> bytes:
        return named_frame({"type": f"content_block_{step}", "index": self._index, **fields})

    def _close(self) -> bytes:
        return self._block("stop") if self._open else b""
