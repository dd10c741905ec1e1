"""The relay in this process, where inspection can be made to fail or to lag."""

import asyncio
import contextlib

import httpx
import pytest
from prometheus_client import CollectorRegistry

from sglang_watchdog.common.address import Address, listen_on
from sglang_watchdog.inspection.decay import Decay
from sglang_watchdog.inspection.settings import InspectionSettings
from sglang_watchdog.judging.judge import Judge
from sglang_watchdog.judging.settings import RepairSettings
from sglang_watchdog.relay.link import Link
from sglang_watchdog.relay.metrics import EngineMetrics, RelayMetrics
from sglang_watchdog.relay.relay import Relay
from sglang_watchdog.relay.settings import RelaySettings
from support.clients import CHAT, HELLO
from support.judging import chat_body, chat_stream, content_of, pieces
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, RawEngine, chunk, reply
from support.waiting import eventually

TEXT = "One <b>two</b> three FAULT four five."


@contextlib.asynccontextmanager
async def relaying(answer, *, repair=False, **settings):
    registry = CollectorRegistry()
    with RawEngine() as engine:
        engine.answer = lambda _: answer
        metrics = EngineMetrics(RelayMetrics(registry), "e")
        link = Link(
            "e",
            engine.url,
            RelaySettings(**settings),
            Judge(InspectionSettings()),
            metrics,
            lambda *_: None,
        )
        link.repair = RepairSettings() if repair else None
        relay, listener = Relay(link), listen_on(Address("127.0.0.1", 0), "a test")
        await relay.listen(listener)
        async with httpx.AsyncClient(trust_env=False) as client:
            response = await client.post(
                f"http://127.0.0.1:{listener.getsockname()[1]}{CHAT}", json=HELLO
            )

        def skipped(reason):
            return registry.get_sample_value(
                "sglang_watchdog_responses_not_inspected_total", {"engine": "e", "reason": reason}
            )

        yield response.content, skipped
        await relay.shut_down(asyncio.Event())


@pytest.mark.parametrize("repair", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_fault_in_inspection_is_counted_and_never_touches_the_traffic(
    monkeypatch, repair, stream
):
    def feed(_, text):
        if "U" in text:
            raise RuntimeError("a bug")

    monkeypatch.setattr(Decay, "feed", feed)
    answer = (
        [STREAM_HEAD, *map(chunk, pieces(chat_stream(TEXT), [300])), LAST_CHUNK]
        if stream
        else [reply(chat_body(TEXT))]
    )
    async with relaying(answer, repair=repair) as (body, skipped):
        assert content_of(body) == TEXT if stream else body == chat_body(TEXT)
        await eventually(lambda: skipped("inspection_error") == 1)


async def test_when_inspection_cannot_keep_up_traffic_wins():
    data = chat_stream(" ".join(map(str, range(3000))))
    async with relaying([STREAM_HEAD + chunk(data) + LAST_CHUNK], inspection_backlog=1) as (
        body,
        skipped,
    ):
        assert body == data
        await eventually(lambda: skipped("overload") == 1)
