"""SGLang's wire format for `/v1/responses`."""

import itertools
from dataclasses import dataclass, field

from .reply import Piece, ScriptedReply, pieces
from .shapes import ABORTED, Json, ResponseFormat, named_frame, new_id

_STREAMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}


@dataclass
class _OpenItem:
    """One entry of `output`, while it is being written."""

    first: Piece
    id: str
    call_id: str = field(default_factory=lambda: new_id("call_", 24))
    texts: list[str] = field(default_factory=list)

    def part(self) -> Json:
        text = "".join(self.texts)
        if self.first.channel == "reasoning":
            return {"text": text, "type": "reasoning_text"}
        return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}

    def json(self, status: str) -> Json:
        if self.first.channel == "call":
            call = {"arguments": "".join(self.texts), "call_id": self.call_id}
            named = {"name": self.first.name, "type": "function_call"}
            return {**call, **named, "id": self.id, "status": status}
        content = [self.part()] if status == "completed" else []
        if self.first.channel == "reasoning":
            head: Json = {"id": self.id, "summary": [], "type": "reasoning"}
            return {**head, "content": content, "encrypted_content": None, "status": status}
        head = {"id": self.id, "content": content, "role": "assistant", "status": status}
        return {**head, "type": "message", "phase": "final_answer"}


class ResponsesShape(ResponseFormat):
    def begin(self) -> bytes:
        self._items: list[_OpenItem] = []
        self._numbers = itertools.count()
        response = self._response("in_progress")
        return self._lifecycle("created", response) + self._lifecycle("in_progress", response)

    def piece(self, choice: int, piece: Piece, last_of: ScriptedReply | None) -> bytes:
        events = b""
        if piece.name is not None or (piece.text and not self._continues(piece)):
            events = self._close() + self._start(piece)
        if piece.text:
            self._items[-1].texts.append(piece.text)
            events += self._text_event("delta", delta=piece.text)
        return events

    def end(self, replies: list[ScriptedReply]) -> bytes:
        events = self._close()
        response = self._finished(replies[0])
        return events + self._lifecycle(response["status"], response)

    def whole(self, replies: list[ScriptedReply]) -> Json:
        self.begin()
        for piece in pieces(replies[0]):
            self.piece(0, piece, None)
        return self._finished(replies[0])

    def failure(self) -> bytes:
        error = {"code": "server_error", "message": ABORTED}
        return self._lifecycle("failed", self._response("failed") | {"error": error})

    def _continues(self, piece: Piece) -> bool:
        return bool(self._items) and self._items[-1].first.channel == piece.channel

    def _start(self, piece: Piece) -> bytes:
        item = _OpenItem(piece, new_id(_ID_PREFIXES[piece.channel]))
        self._items.append(item)
        events = self._event("output_item.added", item=item.json("in_progress"))
        return events + self._part_event("added")

    def _close(self) -> bytes:
        if not self._items:
            return b""
        item = self._items[-1]
        text = "".join(item.texts)
        if item.first.channel == "call":
            events = self._text_event("done", arguments=text, name=item.first.name)
        else:
            events = self._text_event("done", text=text) + self._part_event("done")
        return events + self._event("output_item.done", item=item.json("completed"))

    def _part_event(self, step: str) -> bytes:
        item = self._items[-1]
        if item.first.channel != "content":
            return b""
        place = {"content_index": 0, "item_id": item.id}
        return self._event(f"content_part.{step}", part=item.part(), **place)

    def _text_event(self, step: str, **fields: object) -> bytes:
        item = self._items[-1]
        if item.first.channel != "call":
            fields["content_index"] = 0
        if item.first.channel == "content":
            fields["logprobs"] = []
        return self._event(f"{_STREAMS[item.first.channel]}.{step}", item_id=item.id, **fields)

    def _event(self, name: str, /, **fields: object) -> bytes:
        fields |= {
            "output_index": len(self._items) - 1,
            "sequence_number": next(self._numbers),
            "type": f"response.{name}",
        }
        return named_frame(dict(sorted(fields.items())))

    def _lifecycle(self, name: str, response: Json) -> bytes:
        event = {"type": f"response.{name}", "response": response}
        return named_frame({**event, "sequence_number": next(self._numbers)})

    def _finished(self, reply: ScriptedReply) -> Json:
        cut, tokens = reply.finish_reason == "length", reply.completion_tokens or 0
        return self._response("incomplete" if cut else "completed") | {
            "output": [item.json("completed") for item in self._items],
            "usage": {
                "input_tokens": self.prompt.tokens,
                "input_tokens_details": {
                    "cached_tokens": self.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": self.prompt.tokens + tokens,
            },
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "text": {"format": {"type": "text"}},
        }

    def _response(self, status: str) -> Json:
        asked = self.prompt.body
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "output": [],
            "status": status,
            "usage": None,
            "parallel_tool_calls": True,
            "tool_choice": asked.get("tool_choice", "auto"),
            "tools": asked.get("tools", []),
            "error": None,
            "incomplete_details": None,
            "instructions": asked.get("instructions"),
            "max_output_tokens": self.prompt.max_tokens,
            "previous_response_id": None,
            "reasoning": {"effort": None, "summary": None},
            "store": True,
            "temperature": asked.get("temperature"),
            "text": None,
            "top_p": asked.get("top_p"),
            "truncation": "disabled",
            "user": None,
            "metadata": {},
        }
