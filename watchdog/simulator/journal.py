"""The record of what the simulator was asked, and how each request ended."""

import time
from collections import deque
from typing import Any

from msgspec import Struct, field

_KEPT = 5000


class Entry(Struct):
    """Times are readings of `time.monotonic`, which all processes on a host share."""

    method: str
    path: str
    headers: dict[str, str]
    received_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None
    cancelled_at: float | None = None
    status: int | None = None
    body: dict[str, Any] | None = None
    memory_released: bool = False
    """It came while the memory was released, which would have crashed SGLang."""
    probe: bool = False
    kind: str | None = None
    """`healthy`, `scripted`, or the kind of bad turn; None until it is admitted."""
    rank: int | None = None
    concurrency: int = 0
    cached_tokens: int = 0
    pieces: int = 0


class Journal:
    """Generation requests are kept apart, so that polling cannot push them out."""

    def __init__(self) -> None:
        self.generations: deque[Entry] = deque(maxlen=_KEPT)
        self.others: deque[Entry] = deque(maxlen=_KEPT)

    def clear(self) -> None:
        self.generations.clear()
        self.others.clear()
