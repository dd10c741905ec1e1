"""What the probes must know about their engine at one moment."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...engine.client import EngineClient, Identity
from .prompts import LONG_LIST_TOKENS
from .reads import TIERS, Source

_SPARSE_MODELS = re.compile("DeepseekV4|DeepseekV32|GlmMoeDsa")


class CacheLayout(NamedTuple):
    tiers: tuple[Source, ...] = TIERS
    page_size: int = 1
    ageing_probes: int = 16
    """How many probes each DP rank keeps in the cache, to be read at growing ages."""
    sparse: bool = False
    """The model attends to the positions that an indexer picks, which has a cache of its own."""
    long_probes: bool = False


def cache_layout(arguments: Mapping[str, Any], identity: Identity | None = None) -> CacheLayout:
    """A tier is ruled out only by an argument that says so, as a router may report none."""
    given = arguments.get("page_size")
    facts = {**arguments, **(identity.model_facts if identity else {})}
    sparse = bool(_SPARSE_MODELS.search(str(facts.get("architectures"))))
    context = (identity and identity.context_length) or math.inf
    layout = CacheLayout(
        page_size=given if type(given) is int and given > 0 else 1,
        sparse=sparse,
        long_probes=sparse and context > 2 * LONG_LIST_TOKENS,
    )
    if arguments.get("disable_radix_cache") is True:
        return layout._replace(tiers=(), ageing_probes=0)
    if arguments.get("enable_hierarchical_cache") is False:
        return layout._replace(tiers=(Source.DEVICE,), ageing_probes=2)
    return layout


@dataclass(frozen=True, slots=True)
class Target:
    enabled: bool = True
    """Probes or audits are on."""
    audits: bool = True
    ruled_out: str | None = None
    """Why it gets no probes of its own, as a sentence."""
    ready: bool = False
    """It serves, and is in no pause, weight update, drain or restart."""
    out: bool = False
    """It is wedged, down or starting. For a router, that goes for the engines behind it too."""
    healthy: bool = False
    """It is not even busy, so any outage is over."""
    launch: object = None
    """Changes with each launch and each weight update, which make the references out of date."""
    weights: object = None
    """The part of that which also makes earlier answers out of date."""
    flushed_at: float = -math.inf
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
