"""Server-sent events: cutting a byte stream into frames, and writing frames."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable

from .decoding import MAX_DOCUMENT, OBJECT, Json, TooLarge, Unreadable, decode, encode

DONE = b"[DONE]"
DONE_FRAME = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"
FRAME = re.compile(rb".*?\r?\n\r?\n", re.DOTALL)
"""One frame of a stream whose line endings are still the engine's."""


def is_stream(content_type: str) -> bool:
    return "text/event-stream" in content_type.lower()


class Splitter:
    """Takes bytes split anywhere, and returns complete frames with LF line endings."""

    __slots__ = ("_after_cr", "rest")

    def __init__(self) -> None:
        self.rest = bytearray()
        """The beginning of a frame that is still incomplete."""
        self._after_cr = False

    def feed(self, data: bytes) -> bytes:
        if self._after_cr or b"\r" in data:
            data = self._with_line_feeds(data)
        rest = self.rest
        if not rest and data[-2:] == b"\n\n":
            return data
        searched = max(len(rest) - 1, 0)
        rest += data
        end = rest.rfind(b"\n\n", searched)
        if end < 0:
            if len(rest) > MAX_DOCUMENT:
                raise TooLarge(f"an event is longer than {MAX_DOCUMENT >> 20} MiB")
            return b""
        frames = bytes(rest[: end + 2])
        self.rest = rest[end + 2 :]
        return frames

    def flush(self) -> bytes:
        """The last frame of a stream that ended without a blank line."""
        rest, self.rest = bytes(self.rest).strip(), bytearray()
        return rest + b"\n\n" if rest else b""

    def _with_line_feeds(self, data: bytes) -> bytes:
        if not data:
            return data
        skipped = 1 if self._after_cr and data[:1] == b"\n" else 0
        self._after_cr = data[-1:] == b"\r"
        return data[skipped:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class WholeLines:
    """Keeps back an unfinished line, and an `event` line until its data has come. No byte changes.

    Whole frames are not waited for, since a stream whose events lack blank lines would then stall.
    """

    __slots__ = ("rest",)

    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, data: bytes) -> bytes:
        rest = self.rest
        rest += data
        if len(rest) > MAX_DOCUMENT:
            end = len(rest)
        elif b"\n" not in data and b"\r" not in data:
            return b""
        else:
            end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
            last_line = rest.rfind(b"\n", 0, end - 1) + 1
            end = last_line if rest.startswith(b"event:", last_line, end) else end
        whole, self.rest = bytes(rest[:end]), rest[end:]
        return whole


def split(frames: bytes) -> list[bytes]:
    """Splits complete frames into single ones, each with its closing blank line."""
    return [frame + b"\n\n" for frame in frames.split(b"\n\n")[:-1]]


def whole_frames(data: bytes) -> bytes:
    """The bytes up to the end of the last frame in them, with their line endings unchanged."""
    ends = [data.rfind(blank) + len(blank) for blank in (b"\n\n", b"\r\n\r\n") if blank in data]
    return data[: max(ends, default=0)]


def payload(frames: bytes) -> bytes:
    """The contents of the `data` lines, one to a line. Empty if there are only comments."""
    lines = frames.removeprefix(BOM_UTF8).split(b"\n")
    return b"\n".join([line[5:] for line in lines if line[:5] == b"data:"]).strip()


def json_object(frame: bytes) -> Json:
    """The JSON object in a frame, or an empty one for a comment or the end marker."""
    data = payload(frame)
    return decode(OBJECT, data) if data[:1] == b"{" else {}


def has_event_besides(*types: str) -> Callable[[bytes], bool]:
    """Makes a test of whether complete frames hold an event of any other type."""
    known = re.compile(f'"type": ?"(?:{"|".join(map(re.escape, types))})"'.encode())
    return lambda frames: any(not known.search(p) for p in map(payload, split(frames)) if p)


def is_whole(frame: bytes) -> bool:
    """Whether a last frame, which lacks its blank line, holds all of its data."""
    try:
        return payload(frame) == DONE or bool(json_object(frame))
    except Unreadable:
        return False


def frame(data: object) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_frame(event: Json) -> bytes:
    """A frame with its `type` also on an `event` line, as in the Responses and Messages APIs."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))
