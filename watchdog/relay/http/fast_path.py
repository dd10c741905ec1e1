"""The fast path, which nearly every token takes: a read of whole events is forwarded as it is.

Each read finds the processor's caches cold, so the cost lies in the number of objects touched. An
event is therefore only written and timed, and all other work is done later for a whole batch.
"""

import asyncio
import re
from time import monotonic
from typing import Protocol

from ...wire.text_batching import Batcher
from ..metrics import TokenGapHistogram
from .messages import chunk

SIZE_LINES = {len(chunk(bytes(size))): b"%x\r\n" % size for size in range(8, 2048)}
"""For each length of a read, the chunk-size line that it begins with if it is one chunk."""
_SIZE_LINE = re.compile(rb"([0-9a-fA-F]{1,4})\r\n")
_MAX_TAKEN = 32 << 10


class Destination(Protocol):
    def write(self, data: bytes, /) -> None: ...


class Nowhere:
    """The destination of events that their batcher holds back."""

    def write(self, data: bytes, /) -> None: ...


def take_chunks(data: bytes, batcher: Batcher, most: int) -> tuple[int, int]:
    """Offers chunks until the batcher refuses one. Returns how many it took, and their size."""
    count = taken = 0
    while count < most and taken < _MAX_TAKEN and (line := _SIZE_LINE.match(data, taken)):
        end = (start := line.end()) + int(line[1], 16)
        if not (data[end : end + 2] == b"\r\n" and batcher.try_append(data, start, end)):
            break
        count, taken = count + 1, end + 2
    return count, taken


class WriteBatch:
    """The events that one turn of the loop has read from an engine.

    They are written together as that turn ends. No event waits for a later one, and a client on
    the same host is woken once for all of them.
    """

    __slots__ = ("_histogram", "began_at", "gaps", "writes")

    def __init__(self, histogram: TokenGapHistogram) -> None:
        self.began_at = 0.0
        self.writes: list[tuple[Destination, bytes]] = []
        self.gaps = histogram.unsorted
        self._histogram = histogram

    def begin(self) -> None:
        self.began_at = monotonic()
        asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        for client, data in self.writes:
            try:  # noqa: SIM105 (a context manager costs more than the write)
                client.write(data)
            except RuntimeError:
                pass  # uvloop closes a failed socket one turn before it reports the loss.
        self.writes.clear()
        self._histogram.settle_if_full()
