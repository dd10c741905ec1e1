"""Decides which requests leave an engine in trouble, and how fast. No I/O; time is passed in."""

import math
from dataclasses import dataclass

from ...common.token_bucket import TokenBucket
from ...common.traffic import OpenRequest

QUIET = 2.0
"""A request that has had output within this many seconds works, whatever is said of its engine."""


@dataclass(frozen=True, slots=True)
class StalledPart:
    """The part of an engine that has stood still for `relay.move_after`, with no known cause."""

    whole: bool = False
    ranks: frozenset[int] = frozenset()
    others_flow: bool = False
    """No other data-parallel rank is busy with something that keeps its streams silent."""


def is_stuck(request: OpenRequest, stall: StalledPart, move_after: float, now: float) -> bool:
    if request.client_blocked:
        return False
    if stall.whole or request.dp_rank in stall.ranks:
        return request.last_output is None or now - request.last_output >= QUIET
    # The rank of most requests is unknown. A stream of plain text that has begun falls silent only
    # on a rank that stalls, whereas any other request may be queued, or writing a tool call.
    if request.dp_rank is not None or request.last_output is None or request.has_tools:
        return False
    silent = request.streamed and now - request.last_output >= move_after
    return silent and bool(stall.ranks) and stall.others_flow


class MovePacer:
    """Allows `rate` moves a second, and saves up none while there is nothing to move."""

    def __init__(self) -> None:
        self._bucket = TokenBucket(0, -math.inf)

    def earn(self, rate: float, tick: float, now: float) -> None:
        self._bucket.refill(now, rate=rate, capacity=max(1.0, 2 * rate * tick))

    @property
    def allows(self) -> bool:
        return self._bucket.tokens >= 1

    def spend(self) -> None:
        self._bucket.take()


class GradualReturn:
    """After an outage, the fallback's share of new requests falls evenly from all to none."""

    def __init__(self) -> None:
        self.out_at = -math.inf
        """When the engine was last seen to be out."""
        self._owed = 0.0

    def diverts(self, return_over: float, now: float) -> bool:
        """Whether the next request goes to the fallback."""
        if now - self.out_at >= return_over:
            return False
        self._owed += 1 - (now - self.out_at) / return_over
        diverted = self._owed >= 1
        self._owed -= diverted
        return diverted
