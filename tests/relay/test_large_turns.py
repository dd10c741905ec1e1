"""A large turn is repaired in slices, between which other requests are served."""

import asyncio
import json

import pytest
from bench.events import TEXT

from sglang_watchdog.relay.turn import repair_filter
from sglang_watchdog.relay.turn.sound_words import SoundWords
from support.clients import CHAT, WITH_TOOLS, block, dsml
from support.judging import DONE, ROLE, content_of, deltas_of, event
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply
from support.relay import Relay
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


@pytest.fixture
def pauses(monkeypatch):
    """Repair pauses wherever it can. This lists the filter of each pause."""
    paused, feed, end = [], repair_filter.RepairFilter.feed, repair_filter.RepairFilter.end

    def noting(method):
        def noted(self, *arguments, **options):
            result = method(self, *arguments, **options)
            paused.extend([self] * self.busy)
            return result

        return noted

    monkeypatch.setattr(repair_filter, "SLICE", 0)
    monkeypatch.setattr(repair_filter.RepairFilter, "feed", noting(feed))
    monkeypatch.setattr(repair_filter.RepairFilter, "end", noting(end))
    return paused


async def test_a_whole_answer_is_repaired_across_many_turns_of_the_loop(pauses):
    async with Relay(whole(PROSE + LEAK), repair=True) as relay:
        message = (await relay.post(REQUEST)).json()["choices"][0]["message"]
    assert len(pauses) > 40 and message["content"] == PROSE
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["read"]


@pytest.mark.parametrize("end", [LAST_CHUNK, None], ids=["ended", "closed"])
@pytest.mark.parametrize("size", [len(PROSE), 20], ids=["one frame", "a burst"])
async def test_a_stream_loses_nothing_while_repair_is_paused(pauses, size, end):
    texts = [PROSE[start : start + size] for start in range(0, len(PROSE), size)]
    async with Relay(stream(*texts, LEAK, end=end), repair=True) as relay:
        body = (await relay.post(REQUEST | {"stream": True})).content
    assert pauses and content_of(body) == PROSE and body.endswith(DONE)
    assert sum("tool_calls" in choice["delta"] for choice in deltas_of(body)) == 1


async def test_the_retry_that_a_paused_ending_asks_for_is_made(pauses):
    async with Relay(whole("and again " * 4000), whole("Fine."), repair=True) as relay:
        answer = await relay.post(REQUEST)
    assert pauses and answer.json()["choices"][0]["message"]["content"] == "Fine."


async def test_a_small_request_overtakes_a_large_one(pauses):
    async with Relay(whole(TEXT * 2), whole("Fine."), repair=True) as relay:
        large = asyncio.create_task(relay.post())
        while not pauses:
            await asyncio.sleep(0)
        assert (await relay.post()).is_success and pauses[0].busy
        assert (await large).json()["choices"][0]["message"]["content"] == TEXT * 2


@pytest.mark.parametrize("answer", [whole(TEXT), stream(TEXT)], ids=["whole", "stream"])
async def test_a_client_may_leave_while_repair_is_paused(pauses, answer):
    async with Relay(answer, whole("Fine."), repair=True) as relay:
        asking = asyncio.create_task(relay.client.post(CHAT, json=REQUEST))
        while not pauses:
            await asyncio.sleep(0)
        asking.cancel()
        await eventually(lambda: relay.metric("requests_total", route="chat", outcome="cancelled"))
        assert (await relay.post()).json()["choices"][0]["message"]["content"] == "Fine."
        assert not relay.metric("inspection_errors_total") and len(relay.engine.seen) == 2


async def test_the_end_is_judged_only_once_the_client_has_the_text_before_it(pauses, monkeypatch):
    shown, words = [], PROSE[:3000].strip() + "."

    def can_continue(self, _):
        shown.append(self._delivered.partial_turn().answer)
        return False

    # A pause in judging the end would send the text by luck.
    monkeypatch.setattr("sglang_watchdog.wire.request.pause_point", lambda: None)
    monkeypatch.setattr(SoundWords, "can_continue", can_continue)
    call = {"index": 0, "id": "a", "function": {"name": "read", "arguments": '{"pa'}}
    frames = [event({"content": words}), event({"tool_calls": [call]}, "tool_calls"), DONE]
    async with Relay([STREAM_HEAD + chunk(b"".join(frames)) + LAST_CHUNK], repair=True) as relay:
        await relay.post(REQUEST | {"stream": True})
    assert pauses and shown == [words]
