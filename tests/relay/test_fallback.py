"""Which requests leave an engine in trouble, and what becomes of them at the fallback."""

import asyncio
import json
import time

import pytest
from msgspec.structs import replace

from sglang_watchdog.common.traffic import OpenRequest
from sglang_watchdog.relay.backends.diversion import GradualReturn, MovePacer, StalledPart, is_stuck
from support.clients import CHAT, HELLO, WITH_TOOLS, block, dsml
from support.judging import ROLE, chat_body, chat_stream, event
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply
from support.relay import Relay
from support.waiting import eventually

OWN, OTHER = [reply(chat_body("Own"))], [reply(chat_body("Other"))]
MARK = "x-request-id-watchdog-moved"
ONE_RANK = StalledPart(ranks=frozenset({2}), others_flow=True)


@pytest.mark.parametrize(
    ("stall", "request_", "stuck"),
    [
        (StalledPart(), {}, False),
        (StalledPart(whole=True), {}, True),
        (StalledPart(whole=True), {"last_output": None, "streamed": False}, True),
        (StalledPart(whole=True), {"last_output": 99.5}, False),
        (StalledPart(whole=True), {"client_blocked": True}, False),
        (ONE_RANK, {}, True),
        (ONE_RANK, {"dp_rank": 2, "last_output": None, "has_tools": True}, True),
        (ONE_RANK, {"dp_rank": 1}, False),
        (ONE_RANK, {"last_output": None}, False),
        (ONE_RANK, {"last_output": 96.0}, False),
        (ONE_RANK, {"has_tools": True}, False),
        (StalledPart(ranks=frozenset({2}), others_flow=False), {}, False),
    ],
)
def test_only_a_request_that_is_known_to_be_stuck_moves(stall, request_, stuck):
    silent_stream = OpenRequest(80.0, 90.0, True, False, None, 100, False)
    assert is_stuck(replace(silent_stream, **request_), stall, 6.0, 100.0) is stuck


def test_moves_are_paced_also_after_a_quiet_time():
    pacer, moves = MovePacer(), []
    for tick in range(100):
        pacer.earn(10, 0.1, 1000 + tick / 10)
        while pacer.allows:
            pacer.spend()
            moves.append(tick)
    assert moves.count(0) == 2 and 99 <= len(moves) <= 102


def test_traffic_returns_gradually():
    back = GradualReturn()
    back.out_at = 0.0
    diverted = [back.diverts(30, tenth / 10) for tenth in range(400)]
    shares = [sum(diverted[start : start + 100]) for start in range(0, 400, 100)]
    assert shares == pytest.approx([83, 50, 17, 0], abs=1)


def header(seen, name):
    fields = dict(line.decode().lower().split(": ", 1) for line in seen.headers)
    return fields.get(name)


async def test_new_requests_go_to_the_fallback_only_while_the_engine_is_out():
    relay = Relay(OWN, return_over=0)
    other = relay.add_fallback(OTHER)
    async with relay:
        assert (await relay.post()).content == chat_body("Own")
        relay.fail(restart_coming=False)
        pinned = HELLO | {"routed_dp_rank": 3}
        answer = await relay.post(pinned, headers={"X-Data-Parallel-Rank": "3"})
        assert answer.content == chat_body("Other")
        relay.recover()
        assert (await relay.post()).content == chat_body("Own")
        await eventually(lambda: len(relay.judgements) == 2)
        assert relay.metric("responses_not_inspected_total", reason="fallback") == 1
    [seen] = other.seen
    assert json.loads(seen.body) == HELLO and header(seen, "x-data-parallel-rank") is None
    assert header(seen, MARK) == "0"


@pytest.mark.parametrize("hold_requests", [None, False])
async def test_an_open_request_leaves_a_stalled_engine_and_is_cancelled_there(hold_requests):
    relay = Relay([STREAM_HEAD], hold_requests=hold_requests)
    other = relay.add_fallback([STREAM_HEAD, chunk(chat_stream("Hi")), LAST_CHUNK])
    async with relay:
        answer = asyncio.create_task(relay.post(HELLO | {"stream": True}))
        await eventually(lambda: relay.engine.seen)
        relay.tell(stalled=True)
        assert (await answer).content == chat_stream("Hi")
        await eventually(lambda: relay.engine.seen[0].connection.fileno() == -1)
        assert relay.metric("moved_requests_total", request="open") == 1
        assert relay.metric("cancellations_total") == 0
    assert header(other.seen[0], MARK)


async def test_a_stream_that_cannot_be_continued_stays(monkeypatch):
    monkeypatch.setattr("sglang_watchdog.relay.backends.diversion.QUIET", 0)
    relay = Relay([STREAM_HEAD, chunk(ROLE + event({"content": "Hi"}))])
    other = relay.add_fallback(OTHER)
    async with relay, relay.client.stream("POST", CHAT, json=HELLO) as answer:
        pieces = answer.aiter_raw()
        body = await anext(pieces)
        relay.tell(stalled=True)
        await asyncio.sleep(0.1)
        rest = chunk(chat_stream("").removeprefix(ROLE)) + LAST_CHUNK
        relay.engine.seen[0].connection.sendall(rest)
        assert body + b"".join([piece async for piece in pieces]) == chat_stream("Hi")
    assert not other.seen


@pytest.mark.parametrize(
    "failure",
    [[None], *([reply(status=b"%d No" % status)] for status in (401, 404, 429, 500, 503))],
    ids=["closes", "401", "404", "429", "500", "503"],
)
async def test_a_fallback_that_fails_leaves_requests_held(failure):
    relay = Relay(OWN, return_over=0, move_rate=1000)
    other = relay.add_fallback(failure)
    async with relay:
        relay.fail(restart_coming=False)
        answer = asyncio.create_task(relay.post())
        await eventually(lambda: len(other.seen) >= 2 and relay.backend.gate.held)
        relay.recover()
        assert (await answer).content == chat_body("Own")


async def test_the_fallbacks_answer_to_a_bad_request_is_passed_on():
    relay = Relay(OWN)
    relay.add_fallback([reply(b"too long", status=b"400 Bad")])
    async with relay:
        relay.fail()
        assert (await relay.post()).content == b"too long"


async def test_held_requests_move_once_the_fallback_is_usable():
    relay = Relay(OWN)
    other = relay.add_fallback(OTHER)
    relay.context.fallback.problem = "It has loaded another model."
    async with relay:
        relay.fail()
        answer = asyncio.create_task(relay.post())
        await eventually(lambda: relay.backend.gate.held)
        await asyncio.sleep(0.05)
        assert not other.seen
        relay.context.fallback.problem = None
        assert (await answer).content == chat_body("Other")
        assert relay.metric("moved_requests_total", request="held") == 1


async def test_a_moved_request_is_handed_back_and_never_moves_on():
    relay = Relay([])
    other = relay.add_fallback(OTHER)
    async with relay:
        answer = asyncio.create_task(relay.post(headers={MARK: "0"}))
        await eventually(lambda: relay.engine.seen)
        relay.fail()
        assert (await answer).status_code == 503
        assert (await relay.post(headers={MARK: "0"})).status_code == 503
    assert not other.seen and len(relay.engine.seen) == 1


async def test_half_of_a_pairs_request_never_moves():
    relay = Relay(OWN)
    other = relay.add_fallback(OTHER)
    async with relay:
        relay.fail()
        assert (await relay.post(HELLO | {"bootstrap_room": 7})).status_code == 503
    assert not other.seen


async def test_a_request_that_needs_the_engines_state_never_moves():
    relay = Relay(OWN, hold_for=0.1)
    other = relay.add_fallback(OTHER)
    async with relay:
        relay.fail()
        request = {"input": "And then?", "previous_response_id": "resp_1"}
        assert (await relay.post(request, "/v1/responses")).status_code == 503
    assert not other.seen


async def test_while_traffic_returns_only_the_own_engine_refuses_a_request():
    relay = Relay(OWN, return_over=1e6)
    other = relay.add_fallback([reply(b"too long", status=b"400 Bad")])
    async with relay:
        relay.fail()
        relay.context.fallback.note_time(time.monotonic())
        relay.recover()
        for _ in range(3):
            assert (await relay.post()).content == chat_body("Own")
    assert other.seen


async def test_requests_move_during_a_shutdown():
    relay = Relay([])
    relay.add_fallback(OTHER)
    async with relay:
        answer = asyncio.create_task(relay.post())
        await eventually(lambda: relay.engine.seen)
        relay.fail()
        await relay.listener.shut_down(asyncio.Event())
        assert (await answer).content == chat_body("Other")


async def test_the_models_are_listed_during_an_outage():
    relay = Relay([None])
    relay.add_fallback([reply(b"models")])
    async with relay:
        relay.fail()
        assert (await relay.client.get("/v1/models")).content == b"models"


@pytest.mark.parametrize("marked", [True, False], ids=["by a watchdog", "by a client"])
async def test_the_rest_of_a_turn_is_never_made_a_call(marked):
    quoted = chat_stream(block(dsml("read", path="a")))
    begun = {"role": "assistant", "content": "I will not run this:\n```\n"}
    request = WITH_TOOLS | {"messages": [*HELLO["messages"], begun], "continue_final_message": True}
    headers = {"x-request-id-watchdog-continued": "1"} if marked else {}
    async with Relay([STREAM_HEAD, chunk(quoted), LAST_CHUNK], repair=True) as relay:
        assert (await relay.post(request, headers=headers)).content == quoted
