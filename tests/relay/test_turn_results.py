"""Each turn is counted once, by whether its client could use it."""

import asyncio

import pytest

from sglang_watchdog.relay.metrics import TurnResult
from support.clients import HELLO, WITH_TOOLS, block, dsml
from support.judging import ROLE, chat_body, chat_stream, event
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply
from support.relay import Relay
from support.waiting import eventually

CALL = block(dsml("read", path="a.py"))
CLEAN, LEAK = [reply(chat_body("Hi"))], [reply(chat_body(CALL))]
DAMAGED = [reply(chat_body(CALL.replace("read", "undeclared")))]
BEGUN = [STREAM_HEAD, chunk(ROLE + event({"content": "Hi"}))]
ABORTED = [*BEGUN, chunk(b'data: {"error": {"code": 500}}\n\n'), LAST_CHUNK]
COUNTED = "x-request-id-watchdog-counted"


def status(number):
    return [b"HTTP/1.1 %d No\r\nContent-Length: 2\r\n\r\n{}" % number]


async def results(relay):
    await eventually(lambda: relay.context.inspection.idle and not relay.backend.gate.active)
    counts = {str(each): relay.metric("turns_total", result=each) for each in TurnResult}
    return {result: count for result, count in counts.items() if count}


@pytest.mark.parametrize(
    ("answers", "observed", "repaired"),
    [
        ([CLEAN], "clean", "clean"),
        ([[STREAM_HEAD, chunk(chat_stream("Hi")), LAST_CHUNK]], "clean", "clean"),
        ([[None], CLEAN], "clean", "clean"),
        ([LEAK], "bad", "repaired"),
        ([DAMAGED, CLEAN], "bad", "repaired"),
        ([DAMAGED], "bad", "bad"),
        ([[reply(b"Not JSON")]], "uninspected", "uninspected"),
        ([[None]], "failed", "failed"),
        ([[*BEGUN, None]], "failed", "failed"),
        ([ABORTED], "failed", "failed"),
        ([status(500)], "failed", "failed"),
        ([status(429)], "failed", "failed"),
        ([status(400)], None, None),
    ],
)
@pytest.mark.parametrize("repair", [False, True])
async def test_a_turn_has_one_result(answers, observed, repaired, repair):
    async with Relay(*answers, repair=repair, hold_requests=True, continue_streams=False) as relay:
        await relay.post(WITH_TOOLS)
        expected = repaired if repair else observed
        assert await results(relay) == ({expected: 1} if expected else {})


async def test_what_the_request_accounts_for_is_neither_clean_nor_bad():
    async with Relay([reply(chat_body(CALL[:50], finish="length"))]) as relay:
        await relay.post(WITH_TOOLS | {"max_tokens": 9})
        assert await results(relay) == {"excused": 1}


async def test_a_turn_that_inspection_had_no_room_for_is_not_called_clean():
    async with Relay(CLEAN) as relay:
        relay.context.inspection._backlog = 1 << 40
        await relay.post()
        assert await results(relay) == {"uninspected": 1}


async def test_a_refusal_and_a_client_that_gives_up_in_an_outage_are_failures():
    async with Relay(CLEAN) as relay:
        assert relay.metric("engine_available") == 1
        relay.fail()
        assert relay.metric("engine_available") == 0
        waiting = asyncio.create_task(relay.post())
        await eventually(lambda: relay.backend.gate.held)
        waiting.cancel()
        await eventually(lambda: not relay.backend.gate.held)
        relay.tell(draining=True)
        assert (await relay.post()).status_code == 503
        assert await results(relay) == {"failed": 2}


async def test_a_client_that_leaves_a_serving_engine_is_not_counted():
    async with Relay(BEGUN) as relay:
        async with relay.client.stream("POST", "/v1/chat/completions", json=HELLO) as response:
            await anext(response.aiter_raw())
        assert await results(relay) == {}
        assert relay.metric("requests_total", route="chat", outcome="cancelled") == 1


@pytest.mark.parametrize("is_router", [False, True])
async def test_only_a_routers_watchdog_says_that_it_counts_the_turn(is_router):
    async with Relay(CLEAN) as relay:
        relay.tell(is_router=is_router)
        await relay.post()
        assert await results(relay) == {"clean": 1}
    assert (COUNTED in str(relay.engine.seen[0].headers)) is is_router


@pytest.mark.parametrize(("header", "behind"), [(COUNTED, 1), ("x-request-id-watchdog-moved", 0)])
async def test_a_turn_that_another_watchdog_counts_is_judged_but_not_counted(header, behind):
    async with Relay(CLEAN, LEAK, repair=True) as relay:
        for _ in range(2):
            await relay.post(WITH_TOOLS, headers={header: "1"})
        assert await results(relay) == {} and len(relay.judgements) == 2
        assert relay.metric("turns_repaired_behind_router_total") == behind
