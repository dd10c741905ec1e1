"""Probes an engine once, without a running watchdog."""

from collections.abc import Callable, Mapping
from functools import partial
from random import Random
from time import monotonic
from typing import Any

from ...engine.client import EngineClient, Identity
from ...engine.loads import MAX_RANKS
from .reads import TIERS, Read, ReadCounts, tally
from .request import CannotProbe, send_probe, why_not_probed
from .target import cache_layout
from .tester import CacheTester

_NO_AGEING = 3600.0


async def check(
    client: EngineClient,
    identity: Identity,
    arguments: Mapping[str, Any],
    reads: int,
    stop_at: int = 3,
    on_progress: Callable[[ReadCounts], None] = lambda _: None,
) -> ReadCounts:
    """Read cached probes `reads` times, or until `stop_at` answers have been wrong.

    They are read under their first salt even if the engine has no cache, so that every launch gets
    the same test. A few uncached reads come on top. Raises `UserError` if a probe fails.
    """
    if reason := why_not_probed(identity):
        raise CannotProbe(reason)
    size = arguments.get("dp_size") if identity.native else None
    ranks = range(min(size, MAX_RANKS)) if type(size) is int and size > 1 else [None]
    layout = cache_layout(arguments)._replace(tiers=TIERS, ageing_probes=0)
    tester = CacheTester(partial(send_probe, client, identity), layout, ranks, monotonic, Random())
    found: list[Read] = []
    for _ in range(2 * reads + 10):
        found += await tester.run_round(_NO_AGEING)
        on_progress(so_far := tally(found))
        if so_far.total - so_far.uncached >= reads or so_far.wrong >= stop_at:
            break
    return tally(found)
