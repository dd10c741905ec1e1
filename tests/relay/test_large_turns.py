"""A large turn is repaired in slices, between which other requests are served."""

import asyncio
import json

import pytest
from bench.events import TEXT

from support.clients import CHAT, HELLO, WITH_TOOLS, block, dsml
from support.judging import DONE, ROLE, content_of, deltas_of, event
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply
from support.relay import QUICK, Relay
from support.waiting import eventually

PROSE = TEXT[:40_000].replace("`", "").replace('"', "") + "\n\nI will read it.\n\n"
LEAK = block(dsml("read", path="a"))
REQUEST = WITH_TOOLS | {"messages": [{"role": "user", "content": TEXT[-100_000:]}]}


def whole(text):
    choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
    return [reply(json.dumps({"choices": [choice]}).encode(), b"Content-Type: application/json")]


def stream(*texts, end=LAST_CHUNK):
    frames = [ROLE, *(event({"content": text}) for text in texts), event(finish="stop"), DONE]
    return [STREAM_HEAD + b"".join(map(chunk, frames)), end]


def pausing(*answers):
    """A relay whose repair pauses wherever it can."""
    return Relay(*answers, repair=True, timing=QUICK._replace(repair_slice=0))


async def with_the_relay(relay, request):
    """Begin a request, and return once the engine's whole answer is with the relay."""
    asking = asyncio.create_task(relay.client.post(CHAT, json=request))
    while not relay.engine.seen or relay.backend.attempts:
        await asyncio.sleep(0)
    return asking


async def test_a_whole_answer_is_repaired_across_many_turns_of_the_loop():
    async with pausing(whole(PROSE + LEAK)) as relay:
        asking, turns = await with_the_relay(relay, REQUEST), 0
        while relay.backend.gate.active:
            await asyncio.sleep(0)
            turns += 1
        message = (await asking).json()["choices"][0]["message"]
    assert turns > 40 and message["content"] == PROSE
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["read"]


@pytest.mark.parametrize("end", [LAST_CHUNK, None], ids=["ended", "closed"])
@pytest.mark.parametrize("size", [len(PROSE), 20], ids=["one frame", "a burst"])
async def test_a_stream_loses_nothing_while_repair_is_paused(size, end):
    texts = [PROSE[start : start + size] for start in range(0, len(PROSE), size)]
    async with pausing(stream(*texts, LEAK, end=end)) as relay:
        body = (await relay.post(REQUEST | {"stream": True})).content
    assert content_of(body) == PROSE and body.endswith(DONE)
    assert sum("tool_calls" in choice["delta"] for choice in deltas_of(body)) == 1


async def test_the_retry_that_a_paused_ending_asks_for_is_made():
    async with pausing(whole("and again " * 4000), whole("Fine.")) as relay:
        answer = await relay.post(REQUEST)
    assert answer.json()["choices"][0]["message"]["content"] == "Fine."


async def test_a_small_request_overtakes_a_large_one():
    async with pausing(whole(TEXT * 2), whole("Fine.")) as relay:
        large = await with_the_relay(relay, HELLO)
        assert (await relay.post()).is_success and relay.backend.gate.active
        assert (await large).json()["choices"][0]["message"]["content"] == TEXT * 2


@pytest.mark.parametrize("answer", [whole(TEXT), stream(TEXT)], ids=["whole", "stream"])
async def test_a_client_may_leave_while_repair_is_paused(answer):
    async with pausing(answer, whole("Fine.")) as relay:
        (await with_the_relay(relay, REQUEST)).cancel()
        await eventually(lambda: relay.metric("requests_total", route="chat", outcome="cancelled"))
        assert (await relay.post()).json()["choices"][0]["message"]["content"] == "Fine."
        assert not relay.metric("inspection_errors_total") and len(relay.engine.seen) == 2


async def test_a_bad_turn_is_continued_from_text_that_came_in_the_same_read_as_its_end():
    words = PROSE[:3000].strip() + "."
    call = {"index": 0, "id": "a", "function": {"name": "read", "arguments": '{"pa'}}
    frames = [event({"content": words}), event({"tool_calls": [call]}, "tool_calls"), DONE]
    first = [STREAM_HEAD + chunk(b"".join(frames)) + LAST_CHUNK]
    counted = [reply(b'{"usage": {"prompt_tokens": 9}}')]
    async with pausing(first, counted) as relay:
        await relay.post(REQUEST | {"stream": True})
    asked = [json.loads(each.body)["messages"][-1]["content"] for each in relay.engine.seen[1:]]
    assert words in asked
