"""The path of nearly every token: one event in one chunk, written on as it came.

What costs here is not the instructions but the objects that they touch, since each read finds the
processor's caches cold. So an event is only written and noted, and all else is done for a batch.
"""

from collections.abc import Callable

from .http import chunk

BATCH = 64
"""Events after which the listener is told of them."""
END = b"\n\n\r\n"
STARTS = {
    len(chunk(bytes(size))): (b"%x\r\nd" % size, b"%x\r\ne" % size) for size in range(8, 2048)
}
"""How a read of each length begins if it is one chunk with a `data` or an `event` line first."""

Write = Callable[[bytes], None]
Take = Callable[[bytes, int, int], bool]
"""Whether the frame between these two offsets may pass. It keeps what it needs of one that does."""
Writes = list[tuple[Write, bytes]]
"""The events that one turn of the loop has read. They are written together as that turn ends:
it waits for no further event, and wakes a reader on the same host once, not once for each."""


def flush(writes: Writes) -> None:
    for write, data in writes:
        try:  # noqa: SIM105 (a context manager costs more than the write)
            write(data)
        except RuntimeError:
            pass  # uvloop closes a failed socket one turn before it reports the loss.
    writes.clear()


def unchunked(chunks: list[bytes]) -> bytes:
    return b"".join([data[data.index(10) + 1 : -2] for data in chunks])
