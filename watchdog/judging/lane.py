"""Recognises, without decoding it, a chat frame whose text can begin no markup.

Such a frame can pass at once and be inspected later, in a batch. It must differ from the last
plain frame only in its text and in its header's values; anything else takes the full path.
"""

import re
from collections.abc import Callable
from functools import lru_cache

from ..inspection.scanner import SIGN_STARTS

Lane = Callable[[bytes, int, int], bool]
"""Whether the frame between these two offsets may pass."""

_UNSAFE = re.compile(
    b"|".join([rb'"(?<!\\")', rb"\\u", *(re.escape(c.encode()) for c in SIGN_STARTS)])
).search
_SHAPE = re.compile(
    rb'data: \{[^\[\n]+(\[\{"index":0,"delta":\{(?:"\w+":null,)*"\w+":")(?:[^"\\]|\\.)*'
    rb'("(?:,"\w+":null)*\}(?:,"\w+":null)*\}\](?:,"usage":null)?\}\n\n)'
)


def lane_after(frame: bytes) -> Lane | None:
    shape = _SHAPE.fullmatch(frame)
    return shape and _lane(shape.start(1), shape[1], shape[2])


@lru_cache(maxsize=64)
def _lane(header: int, before: bytes, after: bytes) -> Lane:
    text_begins, tail = header + len(before), len(after)

    def passes(data: bytes, start: int, end: int) -> bool:
        return (
            data.startswith(before, start + header)
            and data.startswith(after, end - tail)
            and start + text_begins < end - tail
            and not _UNSAFE(data, start + text_begins, end - tail)
        )

    return passes
