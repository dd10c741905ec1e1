"""Makes the engine's continuation read as the rest of the stream that was cut.

The result, after the `replayed` beginning, is one whole stream with one id and one usage. So
inspection and repair see the whole turn, and know that a call stands inside a quotation which was
opened before the cut.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ...wire import sse
from ...wire.decoding import Json
from ...wire.deltas import FinishReason
from ...wire.generate import GenerateReader
from ...wire.routes import ApiFormat
from .delivered import PartialTurn
from .obstacles import CannotContinue, Obstacle

_ENVELOPE = ("id", "object", "created", "model", "system_fingerprint")
_REPLAYED_PIECE = 4096


class Spent(NamedTuple):
    """The tokens that the client has, which the continuation's prompt now holds."""

    tokens: int = 0
    reasoning_tokens: int = 0
    exhausted: bool = False
    """They are all that the request allows. The engine is asked only for the usage."""


def replayed(api: ApiFormat, turn: PartialTurn) -> list[bytes]:
    """The partial turn as the first frames of a stream."""
    if api is ApiFormat.GENERATE:
        return [sse.frame({"text": turn.answer})]
    if api is ApiFormat.COMPLETIONS:
        return [sse.frame({"choices": [{"index": 0, "text": turn.answer}]})]
    deltas = [{"role": "assistant"}]
    for field, text in ("reasoning_content", turn.reasoning), ("content", turn.answer):
        starts = range(0, len(text), _REPLAYED_PIECE)
        deltas += [{field: text[start : start + _REPLAYED_PIECE]} for start in starts]
    chunks = (_envelope(turn) | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas)
    return list(map(sse.frame, chunks))


def _envelope(turn: PartialTurn) -> Json:
    return {name: turn.first_event[name] for name in _ENVELOPE if name in turn.first_event}


class Joiner(ABC):
    """Its methods raise `CannotContinue` or `Unreadable`."""

    def __init__(self, turn: PartialTurn, spent: Spent) -> None:
        self._turn, self._spent = turn, spent
        self._splitter = sse.Splitter()

    def feed(self, data: bytes) -> bytes:
        return self._frames(self._splitter.feed(data))

    def flush(self) -> bytes:
        """The last frame of a whole stream, if it lacked its blank line."""
        return self._frames(self._splitter.flush())

    def _frames(self, frames: bytes) -> bytes:
        joined = []
        for frame in sse.split(frames):
            event = sse.json_object(frame)
            joined.append(self._join(event, frame) if event and not event.get("error") else frame)
        return b"".join(joined)

    @abstractmethod
    def _join(self, event: Json, frame: bytes) -> bytes: ...

    def _count_the_whole(self, usage: Json) -> None:
        spent = self._spent
        if spent.exhausted:
            usage |= {
                name: 0 for name in ("completion_tokens", "reasoning_tokens") if name in usage
            }
        _add(usage, "prompt_tokens", -spent.tokens)
        _add(usage, "completion_tokens", spent.tokens)
        for counts in usage, usage.get("completion_tokens_details"):
            _add(counts, "reasoning_tokens", spent.reasoning_tokens)
        prompt = usage.get("prompt_tokens") or 0
        for counts in usage, usage.get("prompt_tokens_details"):
            if isinstance(counts, dict) and (counts.get("cached_tokens") or 0) > prompt:
                counts["cached_tokens"] = prompt
        if "total_tokens" in usage:
            usage["total_tokens"] = prompt + (usage.get("completion_tokens") or 0)


def _add(counts: object, name: str, tokens: int) -> None:
    if isinstance(counts, dict) and type(counts.get(name)) is int:
        counts[name] = max(counts[name] + tokens, 0)


class ChoicesJoiner(Joiner):
    """For chat and completions."""

    _has_answered = False

    def _join(self, event: Json, frame: bytes) -> bytes:
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            thinks = delta.get("reasoning_content") or delta.get("reasoning")
            if thinks and self._turn.answer and not self._has_answered:
                raise CannotContinue(Obstacle.IGNORED)
            self._has_answered |= bool(delta.get("content"))
            if self._spent.exhausted:
                nothing: Json = {"delta": {}} if "delta" in choice else {"text": ""}
                choice |= nothing
                reason = choice.get("finish_reason") and FinishReason.LENGTH
                choice |= {"logprobs": None, "finish_reason": reason}
        if event.get("usage"):
            self._count_the_whole(event["usage"])
        return sse.frame(event | _envelope(self._turn))


class GenerateJoiner(Joiner):
    """The events are cumulative or incremental as the client's have been, whatever these are."""

    def __init__(self, turn: PartialTurn, spent: Spent) -> None:
        super().__init__(turn, spent)
        self._reader = GenerateReader()
        self._text, self._ids = turn.answer, list(turn.token_ids)
        self._undecided: list[tuple[Json, str, list[int]]] = []

    def _join(self, event: Json, frame: bytes) -> bytes:
        meta, ids = event.get("meta_info") or {}, event.get("output_ids") or []
        text = "".join(getattr(delta, "text", "") for delta in self._reader.frame(frame))
        if len(ids) == meta.get("completion_tokens"):
            ids = ids[self._new_ids() :]
        self._count_the_whole(meta)
        meta["id"] = self._turn.first_event.get("meta_info", {}).get("id", meta.get("id"))
        reason = meta.get("finish_reason")
        if reason and (self._spent.exhausted or "length" in reason):
            meta["finish_reason"] = {"type": "length", "length": meta.get("completion_tokens")}
        self._undecided.append((event, "", []) if self._spent.exhausted else (event, text, ids))
        known = (
            form for form in (self._turn.cumulative, self._reader.cumulative) if form is not None
        )
        cumulative = next(known, True if reason else None)
        if cumulative is None:  # It takes two events of one stream to tell the forms apart.
            return b""
        events, self._undecided = self._undecided, []
        return b"".join(self._frame(*each, cumulative=cumulative) for each in events)

    def _new_ids(self) -> int:
        """How many ids the continuation has given so far."""
        waiting = sum(len(ids) for _, _, ids in self._undecided)
        return len(self._ids) - len(self._turn.token_ids) + waiting

    def _frame(self, event: Json, text: str, ids: list[int], *, cumulative: bool) -> bytes:
        self._ids += ids
        if cumulative:
            self._text += text
            text, ids = self._text, self._ids
        fields: Json = {"text": text, "output_ids": ids}
        return sse.frame(event | {name: fields[name] for name in fields if name in event})


def joiner_for(api: ApiFormat, turn: PartialTurn, spent: Spent) -> Joiner:
    return (GenerateJoiner if api is ApiFormat.GENERATE else ChoicesJoiner)(turn, spent)
