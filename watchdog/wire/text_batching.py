"""Collects the frames that pass on the fast path, so that they can be read later and together.

A frame is fifty times the size of its text. So of frames that have the same shape, only the text
and the last frame are kept. Put together they make one frame that any reader understands.
"""

import re
from collections.abc import Callable
from typing import Protocol

from msgspec import MsgspecError, Raw
from msgspec.json import Decoder

from . import sse
from .endings import NO_PROGRESS
from .shapes import MAX_EXAMPLE, shape_of

MAX_LANES = 16
MAX_NEW_SHAPES = 256
"""A stream whose shape changes more often than this is read frame by frame from then on."""
_CHOICE = re.compile(rb'"choices": ?\[\{.*?"index": ?(\d{1,6})')
_ANY_VALUE = Decoder(Raw)


class Batcher(Protocol):
    passes: bool
    """Whether the client may have a frame as soon as it has been appended."""

    def try_append(self, data: bytes, start: int, end: int) -> bool:
        """Adds `data[start:end]` to the batch and returns True, or refuses it and keeps nothing."""

    def drain(self) -> bytes:
        """Empties the batch, and returns frames that say the same as those which were in it."""


class FrameBatcher:
    """Keeps frames of any shape as they are. It refuses a frame that shows no progress."""

    __slots__ = ("_frames",)
    passes = True

    def __init__(self) -> None:
        self._frames: list[bytes] = []

    def try_append(self, data: bytes, start: int, end: int) -> bool:
        frame = data[start:end]
        is_event = frame.startswith((b"data", b"event")) and frame[-2:] == b"\n\n"
        if not is_event or frame.startswith(NO_PROGRESS):
            return False
        self._frames.append(frame)
        return True

    def drain(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)


class Lane:
    """The batched frames of one choice, which all have the same shape."""

    __slots__ = ("check", "fullmatch", "last", "text")

    def __init__(self, shape: re.Pattern[bytes]) -> None:
        self.fullmatch = shape.fullmatch
        self.check: Callable[[Lane, re.Match[bytes]], bool] | None = None
        """If set, it must also agree to each frame that has the shape."""
        if "logprobs" in shape.groupindex:
            self.check = has_only_logprobs
        self.text = bytearray()
        """Still JSON-escaped."""
        self.last: re.Match[bytes] | None = None

    def drain(self) -> bytes:
        """The last frame, which has the latest counts, with the text of all of them."""
        if (last := self.last) is None:
            return b""
        (start, end), data, text = last.span("text"), last.string, self.text
        self.last, self.text = None, bytearray()
        return b"".join((data[last.start() : start], text, data[end : last.end()]))


def has_only_logprobs(_: Lane, frame: re.Match[bytes]) -> bool:
    """Whether no other field has been taken for a part of the logprobs."""
    try:
        _ANY_VALUE.decode(frame["logprobs"])
    except (MsgspecError, ValueError, RecursionError):
        return False
    return True


class TextBatcher:
    """Accepts a frame if it has the shape of an open lane. Drain it before changing the lanes."""

    __slots__ = ("_known", "_make_lane", "_new_shapes", "lanes", "passes")

    def __init__(self, make_lane: Callable[[re.Pattern[bytes]], Lane] = Lane) -> None:
        self.passes = True
        self.lanes: list[Lane] = []
        """The open ones. Choices take turns, so the lane that has waited longest comes first."""
        self._known: dict[int, Lane] = {}
        self._make_lane = make_lane
        self._new_shapes = 0

    def open(self, choice: int, frame: bytes) -> Lane | None:
        """Accepts frames with the shape of this one, in place of the choice's earlier shape."""
        self.close(choice)
        lane = self._known.get(choice)
        if not (lane and lane.fullmatch(frame)):
            has_room = lane is not None or len(self._known) < MAX_LANES
            shape = has_room and self._new_shapes < MAX_NEW_SHAPES and shape_of(frame)
            if not shape:
                return None
            self._new_shapes += 1
            lane = self._known[choice] = self._make_lane(shape)
        self.lanes.append(lane)
        return lane

    def open_after(self, frames: bytes) -> bool:
        """Opens a lane for each choice's last frame. Returns whether the very last got one."""
        opened: set[int] = set()
        for frame in reversed(sse.split(frames[-2 * MAX_EXAMPLE :])):
            choice = int(found[1]) if (found := _CHOICE.search(frame)) else 0
            if choice in opened or not self.open(choice, frame):
                break
            opened.add(choice)
        return bool(opened)

    def close(self, choice: int) -> None:
        if (lane := self._known.get(choice)) and lane in self.lanes:
            self.lanes.remove(lane)

    def try_append(self, data: bytes, start: int, end: int) -> bool:
        lanes = self.lanes
        for lane in lanes:
            if frame := lane.fullmatch(data, start, end):
                if lane.check and not lane.check(lane, frame):
                    return False
                lane.text += frame["text"]
                lane.last = frame
                if lane is not lanes[-1]:
                    lanes.remove(lane)
                    lanes.append(lane)
                return True
        return False

    def drain(self) -> bytes:
        return b"".join([lane.drain() for lane in self.lanes])
