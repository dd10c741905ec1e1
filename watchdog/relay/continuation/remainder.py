"""Takes from a joined stream what the client still lacks, and writes it in the client's format."""

from ...wire import sse
from ...wire.chat import ChatReader
from ...wire.decoding import MAX_DOCUMENT, TooLarge
from ...wire.deltas import CallDelta, ChoiceStop, Done, FinishReason, ReportedError, Text, Usage
from ...wire.errors import error_event
from ...wire.reading import NO_USAGE
from ...wire.routes import ApiFormat
from ...wire.writing import Rewrite, WholeCall, Writer
from .delivered import PartialTurn

_FRAMES_PER_COMMENT = 64


class Remainder:
    """For the raw formats, whose replayed beginning is one frame that repair never holds."""

    def __init__(self) -> None:
        self._splitter = sse.Splitter()
        self._is_first = True

    def feed(self, data: bytes) -> bytes:
        """Raises `Unreadable`."""
        return b"".join(map(self._frame, sse.split(self._splitter.feed(data))))

    def _frame(self, frame: bytes) -> bytes:
        was_first, self._is_first = self._is_first, False
        return b"" if was_first else frame


class ChatRemainder(Remainder):
    """Repair may hold the end of the replayed text and write it later, in frames of its own."""

    def __init__(self, turn: PartialTurn) -> None:
        super().__init__()
        self._sent = {"reasoning_content": turn.reasoning, "content": turn.answer}
        """The text that the client has, and that has not come by here yet."""

    def _frame(self, frame: bytes) -> bytes:
        if not (any(self._sent.values()) or b'"role":"' in frame):
            return frame
        event = sse.json_object(frame)
        match event:
            case {"choices": [{"delta": dict(delta)} as choice]}:
                delta.pop("role", None)
                for field, sent in self._sent.items():
                    if sent and (text := delta.get(field)):
                        same = _common_length(sent, text)
                        # After a difference, repair has removed the rest of what was replayed.
                        self._sent[field] = sent[same:] if same == len(text) else ""
                        delta[field] = text[same:]
                more = (*delta.values(), choice.get("finish_reason"), choice.get("logprobs"))
                return sse.frame(event) if any(more) else b""
        return frame


def _common_length(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return next(index for index in range(shorter) if one[index] != other[index])


class TranslatedRemainder(ChatRemainder):
    """Writes a chat stream as the rest of a Messages or Responses stream. Calls come whole."""

    def __init__(self, turn: PartialTurn, api: ApiFormat, writer: Writer) -> None:
        super().__init__(turn)
        self._api, self._writer, self._reader = api, writer, ChatReader()
        self._calls: dict[int, list[CallDelta]] = {}
        self._call_frames = self._call_size = 0
        self._reason: str | None = None
        self._usage = NO_USAGE
        self._ended = False

    def _frame(self, frame: bytes) -> bytes:
        if frame[:1] == b":":
            return frame
        written = []
        for delta in () if self._ended else self._reader.frame(super()._frame(frame)):
            match delta:
                case Text():
                    written.append(self._writer.text(delta))
                case CallDelta():
                    written.append(self._keep(delta))
                case ChoiceStop():
                    self._reason = delta.reason
                case Usage():
                    self._usage = delta
                case Done() | ReportedError():
                    self._ended = True
                    written.append(self._ending(failed=isinstance(delta, ReportedError)))
        return b"".join(written)

    def _keep(self, delta: CallDelta) -> bytes:
        self._calls.setdefault(delta.index, []).append(delta)
        self._call_frames += 1
        self._call_size += len(delta.arguments) + 1
        if self._call_size > MAX_DOCUMENT:
            raise TooLarge("the calls of a continued stream are too long")
        return b"" if self._call_frames % _FRAMES_PER_COMMENT else sse.KEEP_ALIVE

    def _ending(self, *, failed: bool) -> bytes:
        usual = (FinishReason.STOP, FinishReason.LENGTH, FinishReason.TOOL_CALLS)
        if failed or self._reason not in usual:
            message = "The engine gave up on the rest of this response."
            return error_event(self._api, 502, "engine_unreachable", message)
        calls = [
            WholeCall(
                parts[0].id,
                next((part.name for part in parts if part.name), ""),
                "".join(part.arguments for part in parts),
            )
            for parts in self._calls.values()
        ]
        return self._writer.ending([Rewrite(0, [], calls, self._reason)], self._usage)


def remainder_for(client_api: ApiFormat, turn: PartialTurn) -> Remainder:
    if turn.writer:
        return TranslatedRemainder(turn, client_api, turn.writer)
    return Remainder() if client_api.raw else ChatRemainder(turn)
