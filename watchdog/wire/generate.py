"""SGLang's own `/generate`, whose streamed text is cumulative or incremental."""

from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from . import sse
from .decoding import OBJECT, Json, Unreadable, decode
from .deltas import ChoiceStop, Delta, Done, ReportedError, Text, Usage
from .reading import Reader


class _Meta(Struct, gc=False):
    finish_reason: Json | str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None


class _Output(Struct, gc=False):
    text: str | None = None
    index: int = 0
    meta_info: _Meta | None = None
    error: Any = None


class _Ids(Struct, gc=False):
    output_ids: list[int] | None = None
    meta_info: _Meta | None = None


_EVENT = Decoder(_Output)
_WHOLE: "Decoder[_Output | list[_Output]]" = Decoder(_Output | list[_Output])
_IDS = Decoder(_Ids)
_COMPARED = 64
_MAX_CHOICES = 1024


class GenerateReader(Reader):
    def __init__(self) -> None:
        self.cumulative: bool | None = None
        self._seen: dict[int, tuple[int, str]] = {}
        """For each choice, the length of its text so far and the beginning of its last text."""

    def whole(self, body: bytes) -> list[Delta]:
        outputs = decode(_WHOLE, body)
        deltas: list[Delta] = []
        for index, output in enumerate(outputs if isinstance(outputs, list) else [outputs]):
            if output.text is None and not output.error:
                raise Unreadable("the response has no text")
            deltas += _deltas(index, output, output.text or "")
        return [*deltas, Done()]

    def event(self, payload: bytes) -> list[Delta]:
        output = decode(_EVENT, payload)
        text = output.text or ""
        length, start = self._seen.get(output.index, (0, ""))
        if length and self.cumulative is None:
            self.cumulative = _is_cumulative(payload, output, start)
        if len(self._seen) > _MAX_CHOICES:
            raise Unreadable("too many choices")
        if text:
            self._seen[output.index] = max(len(text), length), text[:_COMPARED]
        return _deltas(output.index, output, text[length:] if self.cumulative else text)


def _is_cumulative(payload: bytes, output: _Output, start: str) -> bool:
    ids = decode(_IDS, payload).output_ids
    tokens = output.meta_info and output.meta_info.completion_tokens
    text = output.text or ""
    if ids and tokens and len(ids) < tokens and text == start:
        return False  # An incremental stream that repeats a token.
    return text.startswith(start.rstrip("\ufffd")) and (bool(ids and tokens) or text != start)


def _deltas(index: int, output: _Output, text: str) -> list[Delta]:
    deltas: list[Delta] = [ReportedError()] if output.error else []
    if text:
        deltas.append(Text(index, text))
    meta = output.meta_info
    if meta and (reason := meta.finish_reason):
        deltas.append(
            ChoiceStop(index, reason if isinstance(reason, str) else str(reason.get("type")))
        )
        deltas.append(Usage(meta.prompt_tokens, meta.cached_tokens, meta.completion_tokens))
    return deltas


def tokens_of(frame: bytes) -> tuple[list[int], int]:
    """A frame's token ids, and the count of all the tokens so far."""
    payload = sse.payload(frame)
    seen = decode(_IDS, payload) if payload[:1] == b"{" else _Ids()
    return seen.output_ids or [], (seen.meta_info and seen.meta_info.completion_tokens) or 0


def cut_generation(last_frame: bytes, *, cumulative: bool) -> bytes:
    """The frames that end a stream at the token limit."""
    output = decode(OBJECT, sse.payload(last_frame))
    meta = output.setdefault("meta_info", {})
    meta["finish_reason"] = {"type": "length", "length": meta.get("completion_tokens")}
    if not cumulative:
        output |= {"text": "", "output_ids": []}
    return sse.frame(output) + sse.DONE_FRAME
