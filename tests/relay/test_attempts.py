"""What follows a failed attempt, on real sockets."""

import asyncio
import json
import threading
import time

import pytest
from bench.events import KINDS

from sglang_watchdog.wire.routes import ApiFormat
from support.clients import CHAT, HELLO, WITH_TOOLS
from support.judging import ROLE, chat_body, chat_stream, event
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, RawEngine, chunk, reply
from support.relay import Relay
from support.waiting import eventually

both_modes = pytest.mark.parametrize("repair", [False, True])
WHOLE = [reply(chat_body("Hi"))]
STREAM = [STREAM_HEAD, chunk(chat_stream("Hi")), LAST_CHUNK]
HEAD_ONLY = [reply(chat_body("Lost"))[: -len(chat_body("Lost"))], None]


@both_modes
@pytest.mark.parametrize(
    ("first", "second", "body"),
    [
        ([None], WHOLE, chat_body("Hi")),
        (HEAD_ONLY, WHOLE, chat_body("Hi")),
        ([STREAM_HEAD, None], STREAM, chat_stream("Hi")),
        ([STREAM_HEAD, chunk(ROLE), None], STREAM, chat_stream("Hi")),
    ],
    ids=["nothing", "a head", "a stream's head", "a preamble"],
)
async def test_a_resend_leaves_no_trace_and_is_judged_once(repair, first, second, body):
    async with Relay(first, second, repair=repair, hold_requests=True) as relay:
        assert (await relay.post()).content == body
        await eventually(lambda: relay.judgements)
        assert relay.metric("resent_requests_total") == 1
    assert [judgement.verdict for judgement in relay.judgements] == ["clean"]


@both_modes
async def test_a_stream_with_output_is_not_resent_and_ends_in_an_error(repair):
    begun = ROLE + event({"content": "Hi"})
    cut = [STREAM_HEAD, chunk(begun), None]
    async with Relay(cut, repair=repair, hold_requests=True, continue_streams=False) as relay:
        body = (await relay.post()).content
    assert body.startswith(begun + b'data: {"error"') and len(relay.engine.seen) == 1


@both_modes
@pytest.mark.parametrize("kind", ["text", "responses", "messages"])
async def test_a_stream_that_lacks_only_its_last_chunk_is_whole(repair, kind):
    stream, route = KINDS[kind](), "chat" if kind == "text" else kind
    frames = [*stream.opening(), *stream.step(20_000, 1, 1), *stream.closing(1)]
    async with Relay([STREAM_HEAD, *map(chunk, frames), None], repair=repair) as relay:
        assert (await relay.post(path=ApiFormat(route).path)).content == b"".join(frames)
        assert relay.metric("requests_total", route=route, outcome="ok") == 1


@pytest.mark.parametrize("kind", ["text", "responses", "messages"])
async def test_a_final_frame_whose_blank_line_was_lost_is_closed(kind):
    stream, route = KINDS[kind](), "chat" if kind == "text" else kind
    whole = b"".join([*stream.opening(), *stream.step(20_000, 1, 1), *stream.closing(1)])
    async with Relay([STREAM_HEAD, chunk(whole[:-1]), None]) as relay:
        assert (await relay.post(path=ApiFormat(route).path)).content.startswith(whole)


async def test_a_request_that_kills_every_engine_is_sent_three_times():
    async with Relay([None], hold_requests=True) as relay:
        assert (await relay.post()).status_code == 502
    assert len(relay.engine.seen) == 3


async def test_an_error_in_answer_to_a_resend_ends_the_begun_stream():
    answers = [STREAM_HEAD, chunk(ROLE), None], [reply(status=b"500 Oops")]
    async with Relay(*answers, hold_requests=True) as relay:
        body = (await relay.post()).content
    assert body.startswith(ROLE) and b"The engine answered with HTTP 500" in body


async def test_an_error_event_does_not_show_that_the_engine_works():
    error = b'data: {"error":{"message":"It is gone.","type":"server_error","code":500}}\n\n'
    async with Relay([STREAM_HEAD, chunk(ROLE), chunk(error), chunk(b"")]) as relay:
        assert b"It is gone." in (await relay.post()).content
    assert relay.backend.traffic().last_output is None


async def test_a_later_attempt_can_go_to_another_backend():
    def dies_after_the_switch():
        yield STREAM_HEAD + chunk(ROLE)
        switched.wait(30)
        yield None

    switched = threading.Event()
    with RawEngine() as standby:
        standby.answer = lambda _: STREAM
        async with Relay(dies_after_the_switch(), hold_requests=True) as relay:
            answer = asyncio.create_task(relay.post())
            await eventually(lambda: relay.engine.seen)
            relay.context.backend = other = relay.backend_for(standby)
            switched.set()
            assert (await answer).content == chat_stream("Hi")
    assert (len(relay.engine.seen), len(standby.seen)) == (1, 1)
    assert relay.backend.traffic().last_output is None and other.traffic().last_output
    assert not (relay.backend.gate.active or other.gate.active)


@pytest.mark.parametrize("path", [CHAT, "/v1/embeddings"])
async def test_abandon_cuts_only_the_connections_to_the_old_engine(path):
    def late():
        abandoned.wait(30)
        yield from WHOLE

    abandoned = threading.Event()
    async with Relay(late(), late()) as relay:
        old = asyncio.create_task(relay.post(path=path))
        await eventually(lambda: relay.engine.seen)
        replaced_at = time.monotonic()
        new = asyncio.create_task(relay.post(path=path))
        await eventually(lambda: len(relay.engine.seen) == 2)
        relay.tell(abandoned_before=replaced_at)
        abandoned.set()
        assert "was restarted" in (await old).text and (await new).status_code == 200


LOST_TURN = chat_body("<｜DSML｜tool_calls>\n<｜DSML｜invoke name=")


@pytest.mark.parametrize(
    "retry",
    [[reply(status=b"500 Oops")], HEAD_ONLY, [reply(LOST_TURN + b"  ")], STREAM],
    ids=["refused", "cut", "bad again", "of another form"],
)
async def test_when_a_retry_fails_the_client_gets_the_first_answer_with_its_own_head(retry):
    async with Relay([reply(LOST_TURN, b"X-Try: 1")], retry, repair=True) as relay:
        response = await relay.post(WITH_TOOLS)
    assert (response.content, response.headers["x-try"]) == (LOST_TURN, "1")
    assert len(relay.engine.seen) == 2


async def test_a_wedge_during_a_retry_gives_the_first_answer():
    async with Relay([reply(LOST_TURN)], [], repair=True) as relay:
        answer = asyncio.create_task(relay.post(WITH_TOOLS))
        await eventually(lambda: len(relay.engine.seen) == 2)
        relay.fail(restart_coming=False)
        assert (await answer).content == LOST_TURN


async def test_a_retry_has_a_fresh_salt_and_not_the_first_request_s_id():
    async with Relay([reply(LOST_TURN)], WHOLE, repair=True) as relay:
        response = await relay.post(WITH_TOOLS | {"rid": "mine", "cache_salt": "old"})
    assert (response.content, response.headers["x-watchdog-repaired"]) == (chat_body("Hi"), "retry")
    retry = json.loads(relay.engine.seen[1].body)
    assert retry["cache_salt"].startswith("watchdog-") and "rid" not in retry


@pytest.mark.parametrize(
    ("first", "second", "bypass"),
    [
        (None, 0, "confirmed"),
        (40, None, "confirmed"),
        (40, 40, "contradicted"),
        (None, None, "unknown"),
    ],
)
async def test_only_a_count_of_cached_tokens_confirms_a_retry_s_bypass(first, second, bypass):
    def with_count(body, cached):
        usage = {"prompt_tokens": 50, "prompt_tokens_details": {"cached_tokens": cached}}
        return [reply(json.dumps(json.loads(body) | {"usage": usage}).encode())]

    answers = with_count(LOST_TURN, first), with_count(chat_body("Hi"), second)
    async with Relay(*answers, repair=True) as relay:
        await relay.post(WITH_TOOLS)
        assert relay.metric("retry_cache_bypasses_total", bypass=bypass) == 1


async def test_a_client_that_leaves_after_pipelining_cancels_its_request():
    async with Relay([]) as relay:
        _, writer = await asyncio.open_connection("127.0.0.1", relay.client.base_url.port)
        writer.write(b"POST %b HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}" % CHAT.encode() * 2)
        await eventually(lambda: relay.engine.seen)
        writer.close()
        await eventually(lambda: relay.metric("requests_total", route="chat", outcome="cancelled"))
    assert len(relay.engine.seen) == 1


async def test_an_admin_call_is_noted_with_its_status():
    async with Relay([reply(status=b"202 Accepted")]) as relay:
        await relay.post(HELLO, "/pause_generation")
        [call] = relay.backend.traffic().admin_calls
    assert (call.path, call.status) == ("/pause_generation", 202) and call.ended_at >= call.sent_at


async def test_a_shutdown_during_the_drain_of_a_restart_lets_an_open_stream_finish():
    def slow():
        yield STREAM_HEAD
        time.sleep(0.3)
        yield chunk(chat_stream("Hi")) + LAST_CHUNK

    async with Relay(slow()) as relay:
        answer = asyncio.create_task(relay.post())
        await eventually(lambda: relay.engine.seen)
        relay.tell(held=True)
        await relay.listener.shut_down(asyncio.Event())
        assert (await answer).content == chat_stream("Hi")
