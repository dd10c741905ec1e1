"""Takes requests away from an engine in trouble: to the fallback, or back to their sender."""

import asyncio
import math
from collections.abc import Iterator
from time import monotonic

from ..context import RelayContext
from ..turn.generation import Generation
from .diversion import MovePacer, StalledPart, is_stuck

TICK = 0.1
IDLE_TICK = 0.5


async def divert(context: RelayContext) -> None:
    pacer = MovePacer()
    while True:
        await asyncio.sleep(TICK if context.backend.in_trouble else IDLE_TICK)
        if context.backend.in_trouble:
            await _divert_some(context, pacer, monotonic())


async def _divert_some(context: RelayContext, pacer: MovePacer, now: float) -> None:
    fallback, gate = context.fallback, context.backend.gate
    pacer.earn(context.settings.move_rate, TICK, now)
    if fallback:
        fallback.note_time(now)
    for generation in _stranded(context, now):
        if not pacer.allows:
            return
        if fallback and fallback.usable:
            await generation.prepare_to_move()
        if generation not in gate.active and generation not in gate.held:
            continue
        moved = fallback and fallback.usable and generation.move_to(fallback.backend, now)
        if moved or (context.backend.wholly_failed and generation.hand_back()):
            pacer.spend()


def _stranded(context: RelayContext, now: float) -> Iterator[Generation]:
    """Streams that have begun come first, since their readers see the pause."""
    backend = context.backend
    stall = StalledPart(whole=True) if backend.wholly_failed else backend.stall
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
