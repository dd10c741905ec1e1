"""The prober's loop, on an engine that is not always ready for a probe."""

import asyncio
import contextlib
import math
from time import monotonic

from prometheus_client import CollectorRegistry

from sglang_watchdog.checks.cache import prober as module
from sglang_watchdog.checks.cache import sending
from sglang_watchdog.checks.cache.metrics import IntegrityMetrics
from sglang_watchdog.checks.cache.reads import Fault, Source
from sglang_watchdog.checks.cache.settings import IntegritySettings
from sglang_watchdog.checks.cache.target import Target
from sglang_watchdog.engine.client import Identity
from sglang_watchdog.engine.roles import Role
from support.scoring_engine import ScoringEngine
from support.waiting import eventually


class LoadedEngine(ScoringEngine):
    """It is not ready for a while after each answer, as a loaded pair often is."""

    def __init__(self, unready_for):
        super().__init__()
        self.unready_for, self.ready_at = unready_for, -math.inf

    def target(self):
        ready = monotonic() >= self.ready_at
        return Target(ready=ready, identity=Identity(Role.ROUTER))

    async def answer(self, client, identity, request):
        assert self.target().ready
        self.ready_at = monotonic() + self.unready_for
        return await self.ask(request)


@contextlib.asynccontextmanager
async def probing(engine, monkeypatch):
    monkeypatch.setattr(sending, "send_probe", engine.answer)
    monkeypatch.setattr(sending, "LOOK_AGAIN", 0.005)
    settings = IntegritySettings(interval=0.01, token_floor=10_000_000)
    metrics = IntegrityMetrics(CollectorRegistry())
    prober = module.Prober("engine", None, settings, engine.target, metrics)
    task = asyncio.create_task(prober.run())
    try:
        yield prober
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_a_stale_cache_is_found_in_an_engine_that_is_often_unready(monkeypatch):
    engine = LoadedEngine(unready_for=0)
    async with probing(engine, monkeypatch) as prober:
        await eventually(lambda: prober.tally(0).cached >= 3)
        engine.unready_for = 0.02
        engine.stale = lambda source, rank: source is not Source.UNCACHED
        found = await eventually(lambda: prober.corruption, 15, "the corruption")
    assert found.fault is Fault.CACHE


async def test_a_burst_does_not_wait_for_an_engine_that_stays_unready(monkeypatch):
    monkeypatch.setattr(sending, "PATIENCE", 0.2)
    engine = LoadedEngine(unready_for=3600)
    async with probing(engine, monkeypatch) as prober:
        await eventually(lambda: engine.requests)
        assert (await asyncio.wait_for(prober.burst(), 5)).total == 0
    assert len(engine.requests) == 1
