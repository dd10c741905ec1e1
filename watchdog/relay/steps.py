"""What a filter returns: the bytes for the client, and what it wants the relay to do next."""

from msgspec import Struct

from ..wire.text_batching import Batcher
from .continuation.obstacles import Obstacle

BATCH = 64
"""Events that pass on the fast path before the filter sees them."""


class FastPath(Struct, frozen=True, gc=False):
    """The events that `batcher` accepts need no `feed`. They go to `catch_up`, `size` at a time."""

    batcher: Batcher
    size: int = BATCH


class StopEngine(Struct, frozen=True):
    """The output is a runaway. The request to the engine should be closed, and the filter ended."""


class BadTurn(Struct, frozen=True, kw_only=True):
    """The turn has ended, and repair cannot make it usable without a second answer."""

    repeatable: bool = True
    """False for a request with several choices, or one that cannot be rewritten."""
    begun: bool = False
    """The client has some of its content, so it can only be continued."""
    degenerate: bool = False
    """That content holds degenerate text, other than a loop of exact copies."""
    loop_period: int = 0
    """The length of each copy, if that content ends in such a loop."""


class NotContinued(Struct, frozen=True):
    """The engine was asked for the rest of a turn, and does not give it."""

    obstacle: Obstacle


class ErrorAnswer(Struct, frozen=True):
    """The response is an error, of which the client has got nothing yet."""

    body: bytes


class Step(Struct, frozen=True, gc=False):
    data: bytes = b""
    """What the client should get now."""
    then: FastPath | StopEngine | BadTurn | NotContinued | ErrorAnswer | None = None
    holding: bool = False
    """Output is held back, so the client needs keep-alive comments."""
    finished: bool = False
    """The engine has given its finish reason, although the client may not have it yet."""


class Ending(Struct, frozen=True, gc=False):
    data: bytes = b""
    """The last bytes for the client."""
    whole: bool = True
    """False if the client's response lacks its end, so that an error must follow."""
    repairs: str = ""
    """The actions that have made `data` a new body. Such a body is never compressed."""
