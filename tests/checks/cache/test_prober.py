"""The prober's loop, on an engine that is not always ready for a probe."""

import asyncio
import contextlib
import math
from time import monotonic

import pytest
from prometheus_client import CollectorRegistry

from sglang_watchdog.checks.cache import prober as module
from sglang_watchdog.checks.cache import sending, turn_audits
from sglang_watchdog.checks.cache.metrics import IntegrityMetrics
from sglang_watchdog.checks.cache.reads import Fault, Read, Source
from sglang_watchdog.checks.cache.scoring_server import ScoringServer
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


class Pair:
    """The prober of a pair. Its audits show what they are told to, and its probes are real."""

    def __init__(self, monkeypatch, **kind):
        self.engine = ScoringEngine()
        self.target = Target(ready=True, identity=Identity(Role.ROUTER), **kind)
        monkeypatch.setattr(sending, "send_probe", lambda _, __, sent: self.engine.ask(sent))
        metrics = IntegrityMetrics(CollectorRegistry())
        self.prober = module.Prober("pair", None, IntegritySettings(), lambda: self.target, metrics)

    async def audit(self, times, rank, **shown):
        async def run(*_, **__):
            return [Read(monotonic(), Source.DEVICE, rank, turn_tokens=500, **shown)]

        self.prober.audits.run = run
        self.prober._follow_launch()
        for _ in range(times):
            await self.prober._audit(None, turn_audits.Occasion.BURST)

    async def verdict(self):
        await self.prober._locate()
        self.prober._publish(self.target)
        return self.prober.corruption


@pytest.fixture(params=[{"paired": True}, {"through": "router"}], ids=["router", "prefill"])
def pair(request, monkeypatch):
    return Pair(monkeypatch, **request.param)


async def test_the_audits_of_a_pair_name_the_rank_of_its_prefill_server(pair):
    await pair.audit(3, rank=1, wrong=True)
    assert (await pair.verdict()).dp_ranks == (1,)
    assert {request.dp_rank for request in pair.engine.requests} == {None}
    await pair.audit(150, rank=0)
    assert pair.prober.corruption
    await pair.audit(150, rank=1)
    assert not pair.prober.corruption


async def test_a_wrong_probe_of_a_pair_may_have_been_on_any_rank(pair):
    await pair.audit(3, rank=1, wrong=True)
    await pair.audit(1, rank=0)
    pair.engine.stale = lambda source, rank: source is not Source.UNCACHED
    for _ in range(5):
        await pair.prober._run_round()
    assert pair.prober.tally(0).wrong > 3
    found = await pair.verdict()
    assert found.dp_ranks == () and "rank" not in found.summary


async def test_a_fault_of_decode_is_not_put_on_a_rank_of_prefill(monkeypatch):
    pair = Pair(monkeypatch, paired=True)
    await pair.audit(3, rank=1, wrong=True, only_in_decode=True)
    found = await pair.verdict()
    assert (found.fault, found.dp_ranks) == (Fault.TRANSFER, ())


async def test_a_rank_that_the_prefill_server_no_longer_has_needs_no_reads(pair):
    await pair.audit(3, rank=3, wrong=True)
    assert await pair.verdict()
    pair.prober.audits._server = ScoringServer(None, None, range(2)), None, math.inf
    await pair.audit(150, rank=0)
    assert not pair.prober.corruption
