"""What the relay knows about its traffic, as evidence for `health`.

Every time is a reading of `time.monotonic`. In an upgrade, the old process sends `OpenRequest` and
`AdminCall` to the new one, so a field that is added to them needs a default.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

LONG_SILENCE = 20.0
"""After this many seconds without output, a request is looked for in the engine's counts."""


class OpenRequest(Struct, frozen=True, gc=False):
    """A generation request that is at the engine now. Requests held by the relay are not."""

    sent_at: float
    last_output: float | None
    """When the engine last sent body bytes for it."""
    streamed: bool
    has_tools: bool
    dp_rank: int | None
    """Known only when the client pinned one."""
    size: int
    """Bytes in the request body."""
    client_blocked: bool
    """The relay is waiting for the client, so silence is not the engine's fault."""


class Stay(NamedTuple):
    """One attempt's time at the engine, for comparison with the schedulers' counts."""

    sent_at: float
    quiet_since: float
    """Since when the relay has waited for the engine alone. It may be in the future."""
    output: tuple[float, float] | None
    """When its first and its latest output came."""
    streamed: bool
    size: int
    may_wait_unseen: bool
    """It may rightly spend minutes where no scheduler counts it. Known only where that matters."""
    ended_at: float = math.inf


class RankCount(NamedTuple):
    """The requests that one scheduler had, at a moment between `earliest` and `latest`."""

    earliest: float
    latest: float
    running: int
    waiting: int = 0
    has_queue: bool = False
    """If so, it may also have requests that it does not count."""
    prefill_seconds: float | None = None
    """Since the engine started."""


class AdminCall(Struct, frozen=True):
    """A call that may pause the engine or change its weights, such as `/pause_generation`."""

    path: str
    sent_at: float
    ended_at: float | None
    """None while its caller waits for the answer."""
    status: int | None
    """None if no answer has come."""
    tags: frozenset[str] = frozenset()
    """The kinds of memory that it releases or resumes. None are named if it means all."""

    @property
    def accepted(self) -> bool:
        return self.status is not None and 200 <= self.status < 300

    @property
    def known_at(self) -> float:
        """When the last was heard of it."""
        return self.ended_at or self.sent_at


class CancelStorm(NamedTuple):
    """Many clients hung up at once."""

    began_at: float
    ended_at: float
    cancelled: int


@dataclass(frozen=True, slots=True)
class Traffic:
    requests: tuple[OpenRequest, ...] = ()
    last_output: float | None = None
    """When the engine last sent body bytes of a successful generation, open or finished."""
    last_output_by_rank: Mapping[int, float] = field(default_factory=dict)
    """The same for requests whose DP rank is known."""
    admin_calls: tuple[AdminCall, ...] = ()
    """For each route, the oldest open call, and by tags the last accepted and unanswered ones."""
    last_failure: float | None = None
    """When a generation last got a server error, or lost its connection to the engine."""
    cancels: tuple[float, ...] = ()
    """When clients last hung up on open generation requests, oldest first."""
    last_storm: CancelStorm | None = None
    served_sent_at: float = -math.inf
    """When the newest request was sent that has had output."""


class Opening(Struct):
    """A response's headers, and enough of its body to hold its id. Nothing is copied or parsed."""

    MAX_WHOLE = 4 << 20
    MAX_STREAMED = 256 << 10

    headers: Mapping[bytes, bytes]
    is_stream: bool
    pieces: list[bytes] = []
    room: int = 0

    def __post_init__(self) -> None:
        self.room = self.MAX_STREAMED if self.is_stream else self.MAX_WHOLE

    def add(self, data: bytes) -> None:
        if self.room > 0:
            self.pieces.append(data)
            self.room -= len(data)
            # The first event of a stream is enough, if its end can be seen.
            if self.is_stream and b"}\n" in data and b"content-encoding" not in self.headers:
                self.room = 0


class RequestMeta(Struct, frozen=True, gc=False):
    """What the relay knows about a request beyond its body. It is stored with the verdict."""

    api: str
    concurrency: int
    dp_rank: int | None
    """The rank that the request's header pins. A rank in its body is in the judgement."""
    replayed: bool
    client_key: bytes
    """The client's API key, kept only so that it can be masked if the text repeats it."""
    sent_at: float = 0.0
    """When the request was last admitted to an engine."""
    headers: Mapping[bytes, bytes] = {}
    """The request's, by their names in lower case. Only a few are ever stored."""
    openings: tuple[Opening | None, ...] = ()
    """Of the response that the client got, and of the engine's that was judged."""
    abridged: bool = False
    """Most of the prompt is missing from the request that was judged."""
    salt: bytes | None = None
    """The watchdog's own, if the request was sent under one."""
    continued: bool = False
    """The response was begun by an engine that was then lost."""
