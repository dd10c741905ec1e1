"""The record of what a client has been sent of a stream.

Most streams are never continued. So frames are only collected as they pass, and are read when a
good many have gathered or the record is needed.
"""

from array import array
from copy import deepcopy
from io import StringIO
from typing import NamedTuple

from ...wire import sse
from ...wire.decoding import Json, Unreadable
from ...wire.deltas import CallDelta, ChoiceStop, Delta, Done, Text, Usage
from ...wire.generate import GenerateReader, tokens_of
from ...wire.routes import ApiFormat
from ...wire.writing import Writer
from .obstacles import CannotContinue, Obstacle

MAX_TEXT = 1 << 20
"""A stream that has delivered more characters, or more token ids, is not continued."""
_MAX_UNREAD = 16 << 10


class PartialTurn(NamedTuple):
    """What the client has of the model's turn."""

    reasoning: str
    answer: str
    first_event: Json
    """The stream's first event, which has its id."""
    writer: Writer | None = None
    """For the formats with blocks: writes frames that follow those which the client has."""
    token_ids: tuple[int, ...] = ()
    token_count: int = 0
    cumulative: bool | None = None
    """These three are known only for `/generate`. None if one event did not show it."""


class Delivered:
    __slots__ = ("_reading", "_unread", "api", "size")

    def __init__(self, api: ApiFormat) -> None:
        self.api = api
        self.size = 0
        self._unread = bytearray()
        self._reading: _Reading | None = None

    def add(self, frames: bytes) -> None:
        self.size += len(frames)
        if self._reading and self._reading.obstacle:
            return
        self._unread += frames
        if len(self._unread) > _MAX_UNREAD:
            self._read()

    def partial_turn(self) -> PartialTurn:
        """Raises `CannotContinue` unless the client has only the beginning of a turn's text."""
        return deepcopy(self._read()).partial_turn()

    def _read(self) -> "_Reading":
        self._reading = self._reading or _Reading(self.api)
        if self._unread:
            unread, self._unread = bytes(self._unread), bytearray()
            for start in range(0, len(unread), _MAX_UNREAD):
                self._reading.feed(unread[start : start + _MAX_UNREAD])
        return self._reading


class _Reading:
    def __init__(self, api: ApiFormat) -> None:
        self._splitter = sse.Splitter()
        self._reader = api.spec.reader()
        self._writer = api.new_writer() if api.spec.has_blocks else None
        self._first_event: Json = {}
        self._answer, self._reasoning = StringIO(newline=""), StringIO(newline="")
        self._token_ids, self._token_count = array("q"), 0
        self.obstacle: Obstacle | None = None

    def feed(self, data: bytes) -> None:
        try:
            if not self.obstacle:
                self._read_frames(self._splitter.feed(data))
        except (Unreadable, OverflowError):
            self._give_up(Obstacle.UNSUPPORTED)

    def partial_turn(self) -> PartialTurn:
        self.feed(b"\n\n" if self._splitter.rest else b"")
        if self.obstacle:
            raise CannotContinue(self.obstacle)
        reader = self._reader
        return PartialTurn(
            self._reasoning.getvalue(),
            self._answer.getvalue(),
            self._first_event,
            self._writer,
            tuple(self._token_ids),
            self._token_count,
            reader.cumulative if isinstance(reader, GenerateReader) else None,
        )

    def _read_frames(self, frames: bytes) -> None:
        for frame in sse.split(frames):
            if self.obstacle:
                return
            self._first_event = self._first_event or sse.json_object(frame)
            deltas = self._reader.frame(frame)
            if isinstance(self._reader, GenerateReader):
                self._note_tokens(*tokens_of(frame))
            elif self._writer and len(deltas) == 1 and type(deltas[0]) is Text:
                self._writer.note_sent_text(deltas[0], frame)
            elif self._writer:
                self._writer.note_frame(frame, sent=True)
            for delta in deltas:
                self._note(delta)

    def _note_tokens(self, ids: list[int], count: int) -> None:
        if count and len(ids) == count:  # A cumulative event repeats the earlier ids.
            del self._token_ids[:]
        self._token_ids.extend(ids)
        self._token_count = max(count, self._token_count)
        if len(self._token_ids) > MAX_TEXT:
            self._give_up(Obstacle.TOO_LONG)

    def _note(self, delta: Delta) -> None:
        if self.obstacle or isinstance(delta, Usage):
            return
        if isinstance(delta, CallDelta):
            self._give_up(Obstacle.CALL_DELIVERED)
        elif isinstance(delta, ChoiceStop | Done):
            self._give_up(Obstacle.FINISHED)
        elif not isinstance(delta, Text) or (delta.reasoning and self._answer.tell()):
            self._give_up(Obstacle.UNSUPPORTED)
        elif delta.choice:
            self._give_up(Obstacle.SEVERAL_CHOICES)
        else:
            (self._reasoning if delta.reasoning else self._answer).write(delta.text)
            if self._answer.tell() + self._reasoning.tell() > MAX_TEXT:
                self._give_up(Obstacle.TOO_LONG)

    def _give_up(self, obstacle: Obstacle) -> None:
        """Keep only the reason, and free the rest."""
        self.obstacle, self._writer, self._token_ids = obstacle, None, array("q")
        self._answer, self._reasoning = StringIO(), StringIO()
