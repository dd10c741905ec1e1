"""What becomes of a request that the engine's counts no longer have, on real sockets."""

import asyncio
import json
import time

import pytest

from sglang_watchdog.common.traffic import RankCount
from sglang_watchdog.relay.turn.preparation import needs_preparation
from sglang_watchdog.service.lost_watch import LostWatch
from support.clients import HELLO, WITH_TOOLS
from support.judging import ROLE, chat_body, event
from support.raw_engine import STREAM_HEAD, chunk, reply
from support.relay import Relay
from support.waiting import eventually

SILENCE, WHOLE = [b""], [reply(chat_body("Hi"))]


class Counts:
    """An engine that counts no request and answers canaries, while the clock runs ahead."""

    def __init__(self, relay, ranks=1, **arguments):
        self._ranks, self.canary_passed_at = ranks, time.monotonic()
        self._watch = LostWatch(self, relay.backend)
        self._watch.note_arguments(arguments)

    def request_counts(self):
        return [RankCount(self.canary_passed_at, self.canary_passed_at, 0)] * self._ranks

    def run(self, seconds=60):
        """Returns how many requests count towards an incident."""
        lost = 0
        for _ in range(seconds // 2):
            self.canary_passed_at += 2
            lost += self._watch.look(self.canary_passed_at, served=0)[0].bad
        return lost


async def sent(relay, request=HELLO):
    answer = asyncio.create_task(relay.post(request))
    await eventually(lambda: relay.engine.seen)
    return answer


async def test_it_is_sent_again_without_a_restarter_and_without_its_id_and_is_no_suspect():
    async with Relay(SILENCE, WHOLE) as relay:
        answer = await sent(relay, HELLO | {"rid": "mine"})
        assert Counts(relay).run() == 1
        assert (await answer).content == chat_body("Hi")
        assert json.loads(relay.engine.seen[1].body) == HELLO
        assert relay.metric("lost_requests_total") == relay.metric("resent_requests_total") == 1
        relay.fail()
        assert not relay.context.suspects.any


async def test_one_that_is_always_lost_ends_in_an_error_and_counts_once():
    async with Relay(SILENCE) as relay:
        answer, lost = await sent(relay), 0
        for attempt in 1, 2, 3:
            await eventually(lambda n=attempt: len(relay.engine.seen) == n)
            lost += Counts(relay).run()
        response = await answer
    assert (response.status_code, lost) == (502, 1) and "lost this request" in response.text


async def test_in_observe_mode_a_stream_that_has_begun_ends_in_an_error():
    begun = ROLE + event({"content": "Hi"})
    async with Relay([STREAM_HEAD, chunk(begun)]) as relay:
        answer = await sent(relay, HELLO | {"stream": True})
        await eventually(lambda: relay.backend.last_output)
        Counts(relay).run()
        assert (await answer).content.startswith(begun + b'data: {"error"')
        assert len(relay.engine.seen) == 1


@pytest.mark.parametrize(
    ("arguments", "request_", "blocked"),
    [
        pytest.param({"pp_size": 2}, {}, False, id="a pipeline"),
        pytest.param({"dp_size": 2}, {}, False, id="a rank without counts"),
        pytest.param({"dp_size": 1, "attn_dp_size": 2}, {}, False, id="one under DP attention"),
        pytest.param({}, {"lora_path": "a"}, False, id="an adapter that loads"),
        pytest.param({}, {}, True, id="a blocked client"),
    ],
)
async def test_it_is_left_alone(arguments, request_, blocked):
    async with Relay(SILENCE) as relay:
        answer = await sent(relay, HELLO | request_)
        if blocked:
            next(iter(relay.backend.gate.active)).attempt.set_blocked(True)
        Counts(relay, **arguments).run()
        assert relay.metric("lost_requests_total") == 0
        answer.cancel()


def said(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


TEXT, IMAGE = {"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "u"}}


@pytest.mark.parametrize(
    ("request_", "needs"),
    [
        (WITH_TOOLS, False),
        ({"text": "Hi", "sampling_params": {"n": 2}}, False),
        ({"input": [{"content": [{"type": "input_text", "text": "Hi"}]}]}, False),
        (said(TEXT, {"type": "tool_result", "content": [TEXT]}), False),
        (said(TEXT, {"type": "tool_result", "content": [IMAGE]}), True),
        (said(IMAGE), True),
        ({"text": "Hi", "image_data": "u"}, True),
        (HELLO | {"model": "base:adapter"}, True),
        (HELLO | {"response_format": {"type": "json_object"}}, True),
        (HELLO | {"tools": [{"type": "function", "function": {"strict": True}}]}, True),
        ({"input": "Hi", "tools": [{"type": "code_interpreter"}]}, True),
        ({"input": "Hi", "text": {"format": {"type": "json_schema"}}}, True),
        ({"messages": [7]}, True),
    ],
)
def test_which_requests_need_preparation(request_, needs):
    assert needs_preparation(json.dumps(request_).encode()) is needs
