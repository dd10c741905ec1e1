"""Takes requests away from an engine in trouble: to the fallback, or back to their sender."""

import asyncio
import math
from collections.abc import Iterator
from time import monotonic

from ..context import RelayContext
from ..turn.generation import Generation
from .diversion import MovePacer, StalledPart, is_stuck


async def divert(context: RelayContext) -> None:
    pacer = MovePacer()
    while True:
        timing = context.timing
        await asyncio.sleep(timing.divert if context.backend.in_trouble else timing.divert_idle)
        if context.backend.in_trouble:
            await _divert_some(context, pacer, monotonic())


async def _divert_some(context: RelayContext, pacer: MovePacer, now: float) -> None:
    fallback, gate = context.fallback, context.backend.gate
    pacer.earn(context.settings.move_rate, context.timing.divert, now)
    if fallback:
        fallback.note_time(now)
    for generation in _stranded(context, now):
        if not pacer.allows:
            return
        if (generation in gate.active or generation in gate.held) and await generation.divert():
            pacer.spend()


def _stranded(context: RelayContext, now: float) -> Iterator[Generation]:
    """Streams that have begun come first, since their readers see the pause."""
    backend = context.backend
    stall = StalledPart(whole=True) if backend.orders.wholly_failed else backend.orders.stall
    stuck = {}
    for waiter in backend.gate.active:
        request = waiter.describe()
        if request is None:  # It is connecting.
            if stall.whole:
                stuck[waiter] = (False, math.inf)
        elif is_stuck(request, stall, context.settings.move_after, now):
            stuck[waiter] = (request.last_output is None, request.sent_at)
    held = list(backend.gate.held) if backend.is_out else []
    waiters = [*sorted(stuck, key=stuck.__getitem__), *held]
    return (waiter for waiter in waiters if isinstance(waiter, Generation))
