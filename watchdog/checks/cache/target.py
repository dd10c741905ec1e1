"""What the probes must know about their engine at one moment."""

import math
from dataclasses import dataclass, field

from ...engine.client import EngineClient, Identity
from .asking import CacheLayout


@dataclass(frozen=True, slots=True)
class Target:
    enabled: bool = True
    ruled_out: str | None = None
    """Why it gets no probes of its own, as a sentence."""
    ready: bool = False
    """It serves, and is in no pause, weight update, drain or restart."""
    out: bool = False
    """It is wedged, down or starting. For a router, that goes for the engines behind it too."""
    healthy: bool = False
    """It is not even busy, so any outage is over."""
    launch: object = None
    """Changes with each launch and each weight update, after which earlier answers are void."""
    identity: Identity | None = None
    layout: CacheLayout = field(default_factory=CacheLayout)
    dp_ranks: tuple[int | None, ...] = (None,)
    dp_size: int | None = None
    """How many ranks its flags give it. `dp_ranks` has just one until a launch has reported."""
    paired: bool = False
    """It is a router before a prefill and a decode server."""
    prefill_is_probed: bool = False
    """The pair's cache has probes of its own, so these count only faults of the transfer."""
    through: EngineClient | None = None
    """For a prefill server, its router, which `identity` then describes."""
    violation_at: float = -math.inf
    """When its log last had a `kv_canary` violation."""
    accept_rate: float | None = None
