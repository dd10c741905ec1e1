"""The old process after an upgrade: it only finishes its requests, as the new one directs."""

import asyncio
from functools import partial
from time import monotonic

import structlog

from ...relay.backends.fallback_watch import HUNG_AFTER
from ..app import App
from . import messages
from .channel import TICK
from .successor import Successor

log = structlog.get_logger()


async def retire(app: App, successor: Successor, stop: asyncio.Event, hurry: asyncio.Event) -> None:
    talking = [
        asyncio.create_task(_obey(app, successor, stop)),
        asyncio.create_task(_report(app, successor)),
    ]
    deadline = monotonic() + app.config.relay.upgrade_grace
    while not stop.is_set():
        # The sleep comes first, so that a connection just accepted is counted.
        await asyncio.sleep(TICK)
        for runtime in app.engines.values():
            runtime.overlap.give_up_unchecked(HUNG_AFTER)
        left = sum(
            runtime.listener.give_away_idle(partial(successor.give, name))
            for name, runtime in app.engines.items()
        )
        if not left:
            break
        if monotonic() >= deadline:
            log.warning("relay.upgrade_grace is over, so open requests are cut", connections=left)
            hurry.set()
            break
    await asyncio.gather(*(runtime.listener.shut_down(hurry) for runtime in app.engines.values()))
    await asyncio.sleep(2 * TICK)  # For the last report.
    for task in talking:
        task.cancel()
    await successor.close()


async def _obey(app: App, successor: Successor, stop: asyncio.Event) -> None:
    while message := await successor.channel.receive():
        if isinstance(message, messages.Orders):
            for name, orders in message.engines.items():
                app.engines[name].overlap.obey(orders)
    if not stop.is_set():
        log.error("the new process has ended, so this one stops too")
    stop.set()


async def _report(app: App, successor: Successor) -> None:
    while True:
        engines = app.engines.items()
        ended = {name: runtime.uninspected or 0 for name, runtime in engines}
        report = messages.Remaining({name: e.overlap.report() for name, e in engines}, ended)
        if successor.channel.update(report):
            for runtime in app.engines.values():
                runtime.uninspected = 0
        await asyncio.sleep(TICK)
