"""The path of nearly every token: one event in one chunk, written on as it came.

What costs here is not the instructions but the objects that they touch, since each read finds the
processor's caches cold. So an event is only written and noted, and all else is done for a batch.
"""

from collections.abc import Callable

from .http import chunk

BATCH = 64
"""Events after which one takes the full path, and the batch is handed over."""
END = b"\n\n\r\n"
STARTS = {
    len(chunk(bytes(size))): (b"%x\r\nd" % size, b"%x\r\ne" % size) for size in range(8, 2048)
}
"""How a read of each length begins if it is one chunk with a `data` or an `event` line first."""

Write = Callable[[bytes], None]
Check = Callable[[bytes, int, int], object]
"""Whether the frame between these two offsets may pass."""


def unchunked(chunks: list[bytes]) -> bytes:
    return b"".join([data[data.index(10) + 1 : -2] for data in chunks])
