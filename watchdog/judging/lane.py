"""Recognises, without decoding it, a chat frame whose text can begin no markup.

Such a frame can pass at once and be inspected later, in a batch. It must differ from the last
plain frame only in its text and in its header's values; anything else takes the full path.
"""

import re
from functools import lru_cache

from msgspec.json import Decoder

from ..inspection.scanner import SIGN_STARTS, may_begin_markup
from ..wire.decoding import decode

_DOUBTFUL = re.compile(
    b"|".join([rb'"', rb"\\(?:u|\Z)", *(re.escape(c.encode()) for c in SIGN_STARTS)])
).search
_SHAPE = re.compile(
    rb'data: \{[^\[\n]+(\[\{"index":0,"delta":\{(?:"\w+":null,)*"\w+":")(?:[^"\\]|\\.)*'
    rb'("(?:,"\w+":null)*\}(?:,"\w+":null)*\}\](?:,"usage":null)?\}\n\n)'
)
_STRING = Decoder(str)


class Lane:
    __slots__ = ("_after", "_before", "_header", "_tail", "_text_at", "_texts", "lead", "reasoning")

    def __init__(self, header: int, before: bytes, after: bytes, *, reasoning: bool) -> None:
        self.reasoning = reasoning
        self.lead = ""
        """The end of the text before that which the lane has taken."""
        self._before, self._after = _shared(before, after)
        self._header, self._text_at, self._tail = header, header + len(before), len(after)
        self._texts: list[bytes] = []

    def fits(self, frame: bytes) -> bool:
        return frame.startswith(self._before, self._header) and frame.endswith(self._after)

    def takes(self, data: bytes, start: int, end: int) -> bool:
        """Whether the frame between these offsets may pass. If so, its text is kept for `drain`."""
        end -= self._tail
        if (
            data.startswith(self._before, start + self._header)
            and data.startswith(self._after, end)
            and (text := data[start + self._text_at : end])
            and (not _DOUBTFUL(text) or self._is_plain(text))
        ):
            self._texts.append(text)
            return True
        return False

    def drain(self) -> str:
        """The text that has passed since the last call."""
        if not self._texts:
            return ""
        texts, self._texts = self._texts, []
        text = decode(_STRING, b'"%b"' % b"".join(texts))
        self.lead = text[-2:]
        return text

    def _is_plain(self, text: bytes) -> bool:
        try:
            lead = self.lead + _STRING.decode(b'"%b"' % b"".join(self._texts[-2:]))
            return not may_begin_markup(lead, _STRING.decode(b'"%b"' % text))
        except ValueError:
            return False


def lane_like(frame: bytes, *, reasoning: bool) -> Lane | None:
    shape = _SHAPE.fullmatch(frame)
    return Lane(shape.start(1), shape[1], shape[2], reasoning=reasoning) if shape else None


@lru_cache(maxsize=64)
def _shared(before: bytes, after: bytes) -> tuple[bytes, bytes]:
    """One copy for all streams, which stays in the processor's cache."""
    return before, after
