"""Describes an engine to its cache probes, from its health and the topology. No I/O."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..engine.client import EngineClient, Identity
from ..engine.layout import dp_size
from ..engine.roles import Role
from ..engine.topology import Topology
from .cache.target import Target, cache_layout
from .health.probe_window import ProbeWindow


@dataclass(frozen=True, slots=True)
class ProbedServer:
    role: Role
    window: ProbeWindow
    identity: Identity | None = None
    arguments: Mapping[str, Any] | None = None
    """None until it has served."""
    held: bool = False
    """An operator or recovery has drained it, or keeps requests from it."""
    probed: bool = False
    """It gets probes of its own."""
    violation_at: float = -math.inf
    client: EngineClient | None = None


def target_of(own: ProbedServer, behind: Sequence[ProbedServer], *, enabled: bool) -> Target:
    """`behind` are the watched engines to which a router sends its requests."""
    every = (own, *behind)
    prefills = [server for server in behind if server.role is Role.PREFILL]
    arguments = (prefills[0] if prefills else own).arguments or {}
    paired = bool(prefills) or arguments.get("disaggregation_mode") in ("prefill", "decode")
    ruled_out = None
    if not enabled:
        ruled_out = "Probes are off (integrity.enabled, or else health.canary and delete_pod)."
    elif behind and not paired and all(server.probed for server in behind):
        ruled_out = "The engines behind this router are probed one by one."
    layout = cache_layout(arguments, (prefills[0] if prefills else own).identity)
    ranks = own.window.dp_ranks
    return Target(
        enabled=enabled,
        ruled_out=ruled_out,
        ready=own.arguments is not None and all(s.window.is_open and not s.held for s in every),
        out=any(server.window.out for server in every),
        healthy=all(server.window.healthy for server in every),
        launch=(layout, ranks, *(server.window.weights for server in every)),
        weights=[server.window.weights for server in every],
        flushed_at=max(server.window.flushed_at for server in every),
        identity=own.identity,
        layout=layout,
        dp_ranks=ranks if len(ranks) > 1 and own.role is not Role.ROUTER else (None,),
        dp_size=None if own.role is Role.ROUTER else dp_size(arguments),
        paired=paired and own.role is Role.ROUTER,
        prefill_is_probed=len(prefills) == 1 and prefills[0].probed,
        violation_at=own.violation_at,
    )


def find_target(
    name: str,
    topology: Topology,
    describe: Callable[[str], ProbedServer],
    is_probed: Callable[[str], bool],
    *,
    enabled: bool,
    members: Sequence[ProbedServer] = (),
) -> Target:
    """A router's only prefill server is probed through it, with requests that need no decoding.

    `members` are a router's engines that have watchdogs of their own.
    """
    own = describe(name)
    for router in topology.routers_of(name) if own.role is Role.PREFILL else ():
        entrance, behind = describe(router), [describe(each) for each in topology.behind(router)]
        if sum(server.role is Role.PREFILL for server in behind) == 1:
            routed = target_of(entrance, behind, enabled=enabled)
            return replace(
                routed, paired=False, through=entrance.client, violation_at=own.violation_at
            )
    behind = [replace(describe(each), probed=is_probed(each)) for each in topology.behind(name)]
    return target_of(own, (*behind, *members), enabled=enabled)
