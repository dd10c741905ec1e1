"""Whether an engine may be sent a request that is more than a canary. No I/O and no clock."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...common.maintenance_routes import FLUSH
from .assessment import OUT_STATES, Assessment, HealthReason, State
from .rules.maintenance import latest_weight_update
from .rules.rank_view import RankView
from .rules.schedule import canary_is_safe

_UNDER_LOAD = (HealthReason.QUEUE_FULL, HealthReason.LONG_PREFILL, HealthReason.TOOL_CALL)


class ProbeWindow(NamedTuple):
    is_open: bool = False
    out: bool = False
    """The engine is wedged, down or starting."""
    weights: object = None
    """Changes with each launch and each weight update that passes the relay."""
    dp_ranks: tuple[int, ...] = (0,)
    healthy: bool = False
    flushed_at: float = -math.inf
    """When its cache was last flushed by the watchdog, or through its relay."""


def probe_window(
    views: Sequence[RankView], assessment: Assessment, flushed_at: float
) -> ProbeWindow:
    facts, state = views[0].facts, assessment.state
    works = state is State.HEALTHY or (state is State.BUSY and assessment.reason in _UNDER_LOAD)
    safe = not facts.says_paused and all(canary_is_safe(v, after_restart=False) for v in views)
    flushes = (c.known_at for c in facts.traffic.admin_calls if c.accepted and c.path == FLUSH)
    return ProbeWindow(
        is_open=works and safe and facts.has_served,
        out=state in OUT_STATES,
        weights=(facts.launched_at, latest_weight_update(facts.traffic.admin_calls)),
        dp_ranks=tuple(facts.ranks),
        healthy=state is State.HEALTHY,
        flushed_at=max([flushed_at, *flushes]),
    )
