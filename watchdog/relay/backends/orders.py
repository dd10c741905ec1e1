"""All that the relay is told about an engine. `Backend.apply` takes it."""

import math

from msgspec import Struct

from .diversion import StalledPart


class RelayOrders(Struct, frozen=True, kw_only=True):
    """An upgrade sends these to the old process, so no field may change its name or its type."""

    # From health.
    failed: bool = False
    """The engine is wedged, down or restarting."""
    partly: bool = False
    """Some of its ranks still serve."""
    stalled: bool = False
    stalled_ranks: frozenset[int] = frozenset()
    others_flow: bool = False
    canary_passed_at: float = -math.inf

    # From recovery.
    restart_coming: bool = False
    """If the engine fails, it will be replaced."""
    held: bool = False
    """New generation requests wait, while the engine is restarted or flushed."""
    draining: bool = False
    """New generation requests are refused."""
    cap: int | None = None
    bypass: bool = False
    """Each generation request gets a salt of its own, so that none reads the prefix cache."""
    abandoned_before: float | None = None
    """Connections that were opened before this time lead to an engine that will never answer."""
    passes_probes: bool = False
    """The relay answers `/health` itself, so that no platform ends a restart that is in hand."""
    load_time: float = 0.0
    """Seconds that a new engine is known to need."""

    # What the engine says of itself, as far as that is known.
    is_router: bool = False
    half_of_a_pair: bool = False
    model: str = ""
    tool_parser: str = ""
    stores_responses: bool = False
    """It keeps the turns of the Responses API, for later requests."""

    @property
    def stall(self) -> StalledPart:
        return StalledPart(self.stalled, self.stalled_ranks, self.others_flow)

    @property
    def wholly_failed(self) -> bool:
        return self.failed and not self.partly
