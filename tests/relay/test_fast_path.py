"""Events that are read one at a time take the fast path, and it loses nothing."""

import json
import random
import threading
from unittest import mock

import pytest
from bench.events import KINDS, TOKENS

from sglang_watchdog.relay.http.fast_path import take_chunks
from sglang_watchdog.relay.http.upstream_connection import UpstreamConnection
from sglang_watchdog.relay.steps import BATCH
from sglang_watchdog.wire.text_batching import FrameBatcher
from support.clients import CHAT, HELLO, tool
from support.judging import DONE, ROLE, event
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk
from support.relay import Relay
from support.waiting import eventually


class Lockstep:
    """The engine sends each frame only once the client has the one before, so it is read alone."""

    def __init__(self, frames, end=LAST_CHUNK):
        self._frames, self._end, self._received = frames, end, threading.Semaphore(0)
        self._sent = 0

    def __iter__(self):
        yield STREAM_HEAD
        for number, read in enumerate(self._frames, 1):
            frames = read if isinstance(read, list) else [read]
            # Repair holds the end of the last read until the response has ended.
            self._sent += sum(map(len, frames)) if number < len(self._frames) else 1
            yield b"".join(map(chunk, frames))
            assert self._received.acquire(timeout=30)
        yield self._end

    async def read(self, relay, path=CHAT, request=HELLO):
        body, self.fast_events = b"", relay.count_fast_events()
        async with relay.client.stream("POST", path, json=request) as response:
            async for data in response.aiter_raw():
                body += data
                if len(body) >= self._sent:
                    self._received.release()
        return body


def words(count):
    dice = random.Random(count)
    marks = ["", "", "", '"', "\\", "\n", "é", " = "]
    return [f" {dice.randbytes(6).hex()}{dice.choice(marks)}" for _ in range(count)]


@pytest.mark.parametrize("repair", [False, True])
@pytest.mark.parametrize("count", [10, 700, pytest.param(9000, marks=pytest.mark.slow)])
async def test_it_loses_no_byte_no_text_and_no_gap(repair, count):
    thought, said = words(300), words(count)
    frames = [event({"reasoning_content": word}) for word in thought]
    frames += [event({"content": word}) for word in said]
    # Repair holds the ending until it is whole, so that comes as one piece with the last word.
    frames = [ROLE, *frames[:-1], frames[-1] + event(finish="stop") + DONE]
    answer = Lockstep(frames)
    async with Relay(answer, repair=repair) as relay:
        assert await answer.read(relay) == b"".join(frames)
        [choice] = (await eventually(lambda: relay.judgements))[0].choices
        assert relay.metric("token_gap_seconds_count") == len(frames) - 2
    assert len(frames) - 6 <= answer.fast_events() < len(frames)
    assert (choice.output.reasoning, choice.output.content) == ("".join(thought), "".join(said))
    assert relay.judgements[0].verdict == "clean"


@pytest.mark.parametrize("repair", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "arguments"])
async def test_every_kind_of_traffic_takes_it(kind, repair):
    stream, path = KINDS[kind](), f"/v1/{kind}" if kind in ("responses", "messages") else CHAT
    positions = [n for n in range(20_000, 30_000) if all(map(is_word, range(n, 0, -5000)))][:150]
    steps = [stream.step(position, count, 1) for count, position in enumerate(positions, 1)]
    reads = [stream.opening() + steps[0], *steps[1:-1], steps[-1] + stream.closing(len(steps))]
    request = HELLO | {"n": len(steps[0]), "stream": True}
    async with Relay(answer := Lockstep(reads), repair=repair) as relay:
        assert await answer.read(relay, path, request) == b"".join(map(b"".join, reads))
        output = (await eventually(lambda: relay.judgements))[0].choices[0].output
    # A read of several chunks leaves it where a batch is full.
    events = sum(map(len, steps))
    assert answer.fast_events() >= events - (4 + events // BATCH) * len(steps[0])
    said = output.reasoning or output.content
    assert said == "".join(TOKENS[position] for position in positions)


def is_word(position):
    return TOKENS[position].strip().isalpha()


@pytest.mark.parametrize("repair", [False, True])
async def test_arguments_take_it_whether_they_pass_or_are_held(repair):
    stream, read = KINDS["arguments"](), threading.Semaphore(0)
    steps = [stream.step(position, 0, 1)[0] for position in range(300)]
    frames = [*stream.opening(), *steps, *stream.closing(0)]

    def answer():
        yield STREAM_HEAD
        for frame in frames:
            yield chunk(frame)
            assert read.acquire(timeout=30)
        yield LAST_CHUNK

    async with Relay(answer(), repair=repair) as relay:
        fast_events = relay.count_fast_events()
        with after_each_read(read.release):
            tools = [tool("write_file", path="string", content="string")]
            response = await relay.post(HELLO | {"tools": tools, "stream": True})
        [choice] = (await eventually(lambda: relay.judgements))[0].choices
    assert response.content == b"".join(frames) and fast_events() >= len(frames) - 8
    assert json.loads(choice.output.calls[0].arguments)["content"] == "".join(TOKENS[:300])


def after_each_read(action):
    received = UpstreamConnection.data_received

    def data_received(connection, data):
        received(connection, data)
        for _ in range(data.count(b"\n\n")):
            action()

    return mock.patch.object(UpstreamConnection, "data_received", data_received)


@pytest.mark.parametrize("keep_alive", [b": ping\n\n", b'event: ping\ndata: {"type":"ping"}\n\n'])
async def test_a_keep_alive_is_no_sign_of_progress(keep_alive):
    frames = [event({"content": "a"}, logprobs={}), event({"content": "b"}, logprobs={})]
    answer = Lockstep([*frames, keep_alive, keep_alive])
    async with Relay(answer) as relay:
        await answer.read(relay)
        assert relay.metric("token_gap_seconds_count") == 1


async def test_a_stream_that_is_cut_on_it_is_still_judged():
    frames = [ROLE, *(event({"content": piece}) for piece in ["So", " then", "<tool_call>", " a"])]
    answer = Lockstep(frames, end=None)
    async with Relay(answer) as relay:
        body = await answer.read(relay)
        assert body.startswith(b"".join(frames)) and b'"error"' in body
        await eventually(lambda: relay.metric("responses_total", verdict="leak") == 1)
    assert answer.fast_events() == len(frames) - 2


async def test_a_client_that_leaves_with_the_final_frame_has_not_cancelled():
    answer = Lockstep([ROLE, event({"content": "Fine."}), event(finish="stop"), DONE], end=b"")
    async with Relay(answer) as relay:
        async with relay.client.stream("POST", CHAT, json=HELLO) as response:
            async for data in response.aiter_raw():
                answer._received.release()
                if data == DONE:
                    break
        await eventually(lambda: relay.judgements)
        assert relay.metric("requests_total", route="chat", outcome="ok") == 1
        assert relay.metric("cancellations_total") == 0


def test_no_more_of_a_burst_passes_unread_than_the_batch_has_room_for():
    one = chunk(event({"content": "a"}))
    assert take_chunks(one * 100, FrameBatcher(), 7) == (7, 7 * len(one))
