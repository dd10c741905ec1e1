"""Recognises the frames of which repair knows beforehand what it will do with them.

Text that can begin no markup passes at once, and more of a call's arguments is held. Both are
inspected later, in a batch. Anything else takes the full path.
"""

import re

from msgspec.json import Decoder

from ...inspection.markup.dialects import MARKUP_STARTS
from ...inspection.markup.scanner import may_begin_markup
from ...wire.decoding import decode
from ...wire.text_batching import Lane, TextBatcher

_STRING = Decoder(str)
_NEEDS_DECODING = frozenset(b"\\") | {start.encode()[0] for start in MARKUP_STARTS}


class PlainTextLane(Lane):
    __slots__ = ("_check_shape", "preceding")

    def __init__(self, shape: re.Pattern[bytes]) -> None:
        super().__init__(shape)
        self._check_shape, self.check = self.check, PlainTextLane._is_plain  # type: ignore[assignment]
        self.preceding = ""
        """The last two characters before this batch, to catch markup that spans two batches."""

    def drain(self) -> bytes:
        if self.text:
            self.preceding = self._decoded()[-2:]
        return super().drain()

    def _is_plain(self, frame: re.Match[bytes]) -> bool:
        if self._check_shape and not self._check_shape(self, frame):
            return False
        if _NEEDS_DECODING.isdisjoint(text := frame["text"]):
            return True
        try:
            piece = _STRING.decode(b'"%b"' % text)
            return not (may_begin_markup("", piece) and may_begin_markup(self._decoded(), piece))
        except ValueError:
            return False

    def _decoded(self) -> str:
        return self.preceding + decode(_STRING, b'"%b"' % bytes(self.text))


class ArgumentBatcher(TextBatcher):
    """Also keeps the frames themselves, which the client gets once the call has been judged."""

    __slots__ = ("_frames",)

    def __init__(self) -> None:
        super().__init__()
        self.passes = False
        self._frames = bytearray()

    def try_append(self, data: bytes, start: int, end: int) -> bool:
        if appended := super().try_append(data, start, end):
            self._frames += data[start:end]
        return appended

    def take_frames(self) -> bytes:
        frames, self._frames = bytes(self._frames), bytearray()
        return frames
