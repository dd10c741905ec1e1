"""Holds an engine's frames whole, so that they can be released as they came and in order."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ...wire.decoding import MAX_DOCUMENT
from ...wire.deltas import CallDelta, ChoiceStop, Delta, Done, ReportedError, Text

MAX_HELD_FRAMES = 4 * MAX_DOCUMENT
"""The most bytes of frames that may be held. Past this, the rest of the stream is not repaired."""


class Frame(NamedTuple):
    data: bytes
    texts: list[Text]
    others: list[Delta]

    @property
    def choices(self) -> set[int]:
        deltas = (*self.texts, *self.others)
        return {
            delta.choice for delta in deltas if isinstance(delta, Text | CallDelta | ChoiceStop)
        }

    def has(self, *kinds: type[Delta]) -> bool:
        return any(isinstance(delta, kinds) for delta in self.others)


class HeldFrames:
    """A frame may go once repair has approved all of its text, and every frame before it has gone.

    A call or an ending waits until its choice has been found clean.
    """

    def __init__(self) -> None:
        self.frames: deque[Frame] = deque()
        self._size = 0
        self._approved: dict[tuple[int, bool], str] = {}
        """The text that repair has released and the client lacks, by choice and field."""

    @property
    def is_full(self) -> bool:
        return self._size > MAX_HELD_FRAMES

    def add(self, frame: Frame) -> None:
        self.frames.append(frame)
        self._size += len(frame.data)

    def approve(self, texts: Iterable[Text]) -> None:
        for text in texts:
            field = text.choice, text.reasoning
            self._approved[field] = self._approved.get(field, "") + text.text

    def release(self, clean_choices: Collection[int]) -> Iterator[Frame]:
        frames, approved = self.frames, self._approved
        while frames and self._may_go(frame := frames[0], clean_choices):
            for text in frame.texts:
                field = text.choice, text.reasoning
                approved[field] = approved.get(field, "")[len(text.text) :]
            self._size -= len(frame.data)
            yield frames.popleft()

    def _may_go(self, frame: Frame, clean_choices: Collection[int]) -> bool:
        if frame.has(Done, ReportedError):
            return False
        if frame.has(CallDelta, ChoiceStop) and not frame.choices.issubset(clean_choices):
            return False
        needed: dict[tuple[int, bool], int] = {}
        for text in frame.texts:
            field = text.choice, text.reasoning
            needed[field] = needed.get(field, 0) + len(text.text)
        return all(len(self._approved.get(field, "")) >= size for field, size in needed.items())

    def take_all(self) -> tuple[list[Text], list[Frame]]:
        """Empty it. Returns the approved text, with reasoning first, and the frames."""
        fields = sorted(self._approved.items(), key=lambda item: not item[0][1])
        texts = [Text(choice, text, reasoning) for (choice, reasoning), text in fields if text]
        frames, self._size, self._approved = list(self.frames), 0, {}
        self.frames.clear()
        return texts, frames
