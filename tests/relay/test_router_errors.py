"""Which of a router's errors are reasons to send a request again, and which are its answer."""

import asyncio
import json
import time

import pytest

from sglang_watchdog.relay.turn.filters import MAX_ERROR
from sglang_watchdog.relay.turn.next_attempt import MAX_REFUSALS
from sglang_watchdog.wire.endings import server_error_at
from support.clients import HELLO
from support.judging import DONE, ROLE, chat_body, chat_stream, event
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply
from support.relay import Relay
from support.waiting import eventually

both_modes = pytest.mark.parametrize("repair", [False, True])
WHOLE = [reply(chat_body("Hi"))]
STREAM = [STREAM_HEAD, chunk(chat_stream("Hi")), LAST_CHUNK]
STREAMED = HELLO | {"stream": True}


def error(status, code="x"):
    return [reply(json.dumps({"error": {"code": code}}).encode(), status=b"%d Error" % status)]


def error_frame(status):
    return b'data: {"error": {"message": "transfer failed", "code": %d}}\n\n' % status


def before_router(*answers, hold_requests=True, **settings):
    relay = Relay(*answers, hold_requests=hold_requests, **settings)
    relay.tell(is_router=True)
    return relay


@pytest.mark.parametrize(
    "first", [error(502), error(503), error(500, "call_upstream_request_error")], ids=range(3)
)
async def test_a_router_without_an_engine_is_asked_again(first):
    async with before_router(first, first, first, WHOLE) as relay:
        assert (await relay.post()).content == chat_body("Hi")


@pytest.mark.parametrize("status", [400, 401, 429, 500, 504])
async def test_any_other_error_is_the_answer(status):
    async with before_router(error(status), WHOLE) as relay:
        answer = await relay.post()
    assert (answer.status_code, answer.json()) == (status, {"error": {"code": "x"}})
    assert len(relay.engine.seen) == 1


async def test_an_engines_own_503_is_the_answer():
    async with Relay(error(503), WHOLE, hold_requests=True) as relay:
        assert (await relay.post()).status_code == 503


async def test_nothing_is_sent_again_if_nothing_is_held():
    async with before_router(error(503), WHOLE, hold_requests=None) as relay:
        assert (await relay.post()).json() == {"error": {"code": "x"}}


async def test_a_refusal_that_no_outage_explains_is_passed_on_in_the_end():
    async with before_router(error(503)) as relay:
        assert (await relay.post()).json() == {"error": {"code": "x"}}
    assert len(relay.engine.seen) == 1 + MAX_REFUSALS


async def test_an_error_too_long_to_keep_passes_whole():
    body = b"x" * (3 * MAX_ERROR)
    async with before_router([reply(body, status=b"503 Busy")]) as relay:
        assert (await relay.post()).content == body


@both_modes
@pytest.mark.parametrize(
    "lost",
    [[error_frame(500) + DONE], [ROLE + error_frame(503) + DONE], [ROLE]],
    ids=["an error", "an error after the role", "an early end"],
)
async def test_a_stream_that_the_router_gives_up_is_sent_again(repair, lost):
    first = [STREAM_HEAD, *map(chunk, lost), LAST_CHUNK]
    async with before_router(first, STREAM, repair=repair, continue_streams=False) as relay:
        assert (await relay.post(STREAMED)).content == chat_stream("Hi")


@both_modes
@pytest.mark.parametrize(
    "body",
    [
        error_frame(400) + DONE,
        ROLE + event({"content": "Hi"}) + error_frame(500) + DONE,
        chat_stream('data: {"error": {"code": 500}}\n\n', size=100),
        chat_stream("Hi").removesuffix(DONE),
    ],
    ids=["the request's fault", "after output", "as text", "no end marker"],
)
async def test_a_stream_that_cannot_be_bettered_passes_unchanged(repair, body):
    answer = [STREAM_HEAD, chunk(body), LAST_CHUNK]
    async with before_router(answer, repair=repair, continue_streams=False) as relay:
        assert (await relay.post(STREAMED)).content == body
    assert len(relay.engine.seen) == 1


@both_modes
async def test_a_stream_that_the_router_cuts_and_that_cannot_be_continued_ends_in_an_error(repair):
    answer = [STREAM_HEAD, chunk(ROLE + event({"content": "Hi"})), LAST_CHUNK]
    async with before_router(answer, repair=repair, continue_streams=True) as relay:
        body = (await relay.post(STREAMED | {"n": 2})).content
        assert relay.metric("requests_total", route="chat", outcome="failed") == 1
    assert b"ended its stream too early" in body


@both_modes
async def test_a_finished_stream_needs_no_end_marker(repair):
    usage = b'data: {"choices": [], "usage": {"prompt_tokens": 1}}\n\n'
    frames = chat_stream("Hi").removesuffix(DONE), usage
    answer = [STREAM_HEAD, *map(chunk, frames), LAST_CHUNK]
    async with before_router(answer, repair=repair, continue_streams=True) as relay:
        assert (await relay.post(STREAMED)).content == b"".join(frames)


@pytest.mark.parametrize(
    "frame",
    [
        b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\r\n\r\n',
        b'event: response.failed\ndata: {"response":{"error":{"code":"server_error"}}}\n\n',
        b'data: {"meta_info":{"finish_reason":{"type":"abort","status_code":500}}}\n\n',
    ],
    ids=["messages", "responses", "generate"],
)
def test_each_formats_server_error_is_found(frame):
    assert server_error_at(b'of a frame"}\n\n' + ROLE + frame) == len(ROLE) + 14
    assert server_error_at(ROLE + frame[:-2]) is None


async def test_a_request_that_was_open_during_two_wedges_is_not_sent_again():
    async with Relay([], hold_requests=True) as relay:
        answer = asyncio.create_task(relay.post())
        for sent in 1, 2:
            await eventually(lambda sent=sent: len(relay.engine.seen) == sent)
            relay.tell(canary_passed_at=time.monotonic())
            relay.fail()
            relay.recover()
        assert (await answer).status_code == 422
    assert len(relay.engine.seen) == 2
