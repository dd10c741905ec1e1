"""Probes an engine once, without a running watchdog."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import cycle
from random import Random
from time import monotonic
from typing import Any

from ...engine.client import EngineClient, Identity
from ...engine.layout import dp_ranks
from ...wire.cache_salt import new_salt
from .reads import TIERS, Read, ReadCounts, Source, tally
from .request import CannotProbe, ProbeRequest, send_probe, why_not_probed
from .target import CacheLayout, cache_layout
from .tester import CacheTester, Send

_NO_AGEING = 3600.0
_PLANTS = 32
_FILLER_TOKENS, _FILLER_IDS = 2048, range(1000, 20_000)
_TRIES = 3
"""The probes give up after so many tries for each read that they want."""


async def check(
    client: EngineClient,
    identity: Identity,
    arguments: Mapping[str, Any],
    reads: int,
    stop_at: int = 3,
    on_progress: Callable[[ReadCounts], None] = lambda _: None,
    tiers: Collection[Source] = (),
) -> ReadCounts:
    """Read cached probes `reads` times, or until `stop_at` answers have been wrong.

    If `tiers` lie below the device, and the engine has such, only reads from there count. Otherwise
    a few uncached reads come on top. Raises `UserError` if a probe fails, or if they keep missing.
    """
    if reason := why_not_probed(identity):
        raise CannotProbe(reason)
    ranks = dp_ranks(arguments) if identity.native else (None,)
    layout, send = cache_layout(arguments, identity), partial(send_probe, client, identity)
    has_cache, lower = bool(layout.tiers), set(tiers) & set(layout.tiers)
    layout = layout._replace(tiers=TIERS, ageing_probes=0)
    tester = CacheTester(send, layout, ranks, monotonic, Random())
    rounds, wanted = _hot_reads(tester), {*TIERS, Source.UNCACHED}
    if lower and Source.DEVICE not in tiers:
        if type(capacity := arguments.get("max_total_num_tokens")) is not int:
            raise CannotProbe("The size of the device's pool is not known, so it cannot be filled.")
        rounds, wanted = _evicted_reads(tester, send, ranks, capacity, layout), lower
    found: list[Read] = []
    for _ in range(_TRIES * reads + _PLANTS):
        for read in await anext(rounds):
            # Without a cache the probes keep their first salt, so that every launch gets one test.
            read = read if has_cache else read._replace(source=Source.UNCACHED)
            found += [read] if read.source in wanted or read.wrong else []
        so_far = tally(found)
        enough = (so_far.cached if has_cache else so_far.total) >= reads
        if so_far.cached or so_far.wrong or not has_cache:
            on_progress(so_far)
        if enough or so_far.wrong >= stop_at:
            return so_far
    where = " or ".join(tier for tier in TIERS if tier in wanted)
    raise CannotProbe(f"Too few probes were read from the {where} tier to show anything.")


async def _hot_reads(tester: CacheTester) -> AsyncIterator[list[Read]]:
    while True:
        yield await tester.run_round(_NO_AGEING)


async def _evicted_reads(
    tester: CacheTester, send: Send, ranks: Sequence[int | None], capacity: int, layout: CacheLayout
) -> AsyncIterator[list[Read]]:
    """Each read keeps its own prompt on the device, so many are planted and then pushed out."""
    random = Random()
    for rank in cycle(ranks):
        longs = (layout.long_probes and number % 4 == 0 for number in range(_PLANTS))
        plants = [(await tester.plant(rank, long=long))[0] for long in longs]
        for _ in range(capacity // _FILLER_TOKENS + 2):
            filler = random.choices(_FILLER_IDS, k=_FILLER_TOKENS)
            await send(ProbeRequest(filler, _FILLER_TOKENS - 2, new_salt(), rank))
        for probe in plants:
            yield [] if probe.retired else await tester.read(probe, cached=True)
