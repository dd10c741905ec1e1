"""What a client gets while its request waits for an engine."""

import asyncio
import json

import pytest

from sglang_watchdog.relay.backends.admission import Gate
from sglang_watchdog.relay.backends.orders import RelayOrders
from sglang_watchdog.relay.settings import RelaySettings
from sglang_watchdog.wire.sse import KEEP_ALIVE
from support.clients import CHAT, HELLO
from support.judging import ROLE, chat_body, chat_stream, event
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply
from support.relay import Relay
from support.waiting import eventually

STREAM = [STREAM_HEAD, chunk(chat_stream("Hi")), LAST_CHUNK]
STREAMED = HELLO | {"stream": True}


async def after_two_comments(relay):
    """Hold a stream until it has had two comments, and return what follows them."""
    relay.fail()
    async with relay.client.stream("POST", CHAT, json=STREAMED) as answer:
        assert answer.headers["content-type"].startswith("text/event-stream")
        body, pieces = b"", answer.aiter_raw()
        while body.count(KEEP_ALIVE) < 2:
            body += await anext(pieces)
        assert not relay.engine.seen
        relay.recover()
        return b"".join([body, *[piece async for piece in pieces]]).replace(KEEP_ALIVE, b"")


@pytest.mark.parametrize("repair", [False, True])
async def test_a_held_stream_gets_comments_and_then_its_answer(repair):
    async with Relay(STREAM, repair=repair, keep_alive_after=0.02) as relay:
        assert await after_two_comments(relay) == chat_stream("Hi")
    assert not any(b"accept-encoding" in line.lower() for line in relay.engine.seen[0].headers)


async def test_a_refusal_after_the_head_keeps_the_engines_message():
    refusal = reply(b'{"object": "error", "message": "The input is too long."}', status=b"400 Bad")
    async with Relay([refusal], keep_alive_after=0.02) as relay:
        error = json.loads((await after_two_comments(relay)).removeprefix(b"data:"))["error"]
    assert (error["message"], error["type"]) == ("The input is too long.", "invalid_request_error")


async def test_an_early_refusal_is_a_real_status():
    async with Relay(STREAM, hold_for=0.05) as relay:
        relay.fail()
        assert (await relay.post(STREAMED)).status_code == 503


async def test_a_whole_request_gets_nothing_but_its_answer():
    async with Relay([reply(chat_body("Hi"))], keep_alive_after=0.01) as relay:
        relay.fail()
        answer = asyncio.create_task(relay.post())
        await eventually(lambda: relay.backend.gate.held)
        await asyncio.sleep(0.1)
        relay.recover()
        assert (await answer).content == chat_body("Hi")


async def test_a_slow_stream_of_a_sound_engine_gets_no_comment():
    async with Relay([], keep_alive_after=0.01) as relay:
        answer = asyncio.create_task(relay.post(STREAMED))
        await eventually(lambda: relay.engine.seen)
        await asyncio.sleep(0.1)
        relay.engine.seen[0].connection.sendall(b"".join(STREAM))
        assert (await answer).content == chat_stream("Hi")


def test_holding_covers_the_load_time_unless_it_is_set():
    gate = Gate(RelaySettings())
    assert gate.hold_for == 300
    gate.apply(RelayOrders(load_time=1200), 0)
    assert gate.hold_for == 2100
    gate.settings = RelaySettings(hold_for=10)
    assert gate.hold_for == 10


@pytest.mark.parametrize("begun", [[], [STREAM_HEAD], [STREAM_HEAD, chunk(ROLE)]], ids=range(3))
async def test_without_holding_a_request_with_no_output_gets_a_status_to_retry(begun):
    async with Relay(begun, hold_requests=False) as relay:
        answer = asyncio.create_task(relay.post(STREAMED))
        await eventually(lambda: relay.engine.seen)
        relay.fail()
        assert (await answer).status_code == 503
    async with Relay([*begun, None], hold_requests=False) as relay:
        assert (await relay.post(STREAMED)).status_code == 502


async def test_without_holding_a_stream_still_arrives_unchanged():
    pieces = [ROLE, event({"content": "Hi"}), chat_stream("").removeprefix(ROLE)]
    async with Relay([STREAM_HEAD, *map(chunk, pieces), LAST_CHUNK], hold_requests=False) as relay:
        assert (await relay.post(STREAMED)).content == chat_stream("Hi")
