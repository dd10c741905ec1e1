"""Seeded damage to each thing that is read to continue a stream. The client always gets an end."""

import asyncio
import json
import re
from random import Random

import pytest

from sglang_watchdog.simulator.reply import ScriptedCall, ScriptedReply
from support.continuing import PATHS, RAW, Model, outcomes, relay_before, request_for
from support.fuzzing import misshapen
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply

TRIALS = 12
TURN = ScriptedReply(
    "It is in the log.",
    "Look it up.",
    [ScriptedCall("read", '{"path": "a"}')],
    "tool_calls",
    piece=6,
)
_EVENT = re.compile(rb"^data: (\{.*)$", re.MULTILINE)
_CALL = {"id": "c", "name": "read"}
HISTORY = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "input": {}, **_CALL}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "a"}]},
    ],
    "input": [
        {"role": "developer", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "a"},
    ],
}


def with_a_misshapen_event(stream, rng):
    found = rng.choice(list(_EVENT.finditer(stream)))
    event = json.dumps(misshapen(json.loads(found[1]), rng)).encode()
    return stream[: found.start(1)] + event + stream[found.end(1) :]


class BrokenEngine:
    """It cuts its first stream, and breaks one part of what the relay then reads."""

    def __init__(self, model, part, rng):
        self._model, self._part, self._rng = model, part, rng
        self.sound_request = None
        """The next request is answered as if it were this one."""

    def answer(self, seen):
        if request := self.sound_request:
            self.sound_request, seen.body = None, json.dumps(request).encode()
            stream = self._stream(seen)
            events = [found.end() for found in re.finditer(b"\n\n", stream)]
            stream = stream[: events[len(events) // 2 - 1]]
            return [STREAM_HEAD, chunk(self._broken("first stream", stream)), None]
        try:
            if json.loads(seen.body).get("stream"):
                return [STREAM_HEAD, chunk(self._broken("rest", self._stream(seen))), LAST_CHUNK]
            document = json.loads(self._model.answer(seen)[0].partition(b"\r\n\r\n")[2])
        except Exception:  # The model cannot read this request either.
            return [b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n"]
        document = misshapen(document, self._rng) if self._part == "answers" else document
        return [reply(json.dumps(document).encode(), b"Content-Type: application/json")]

    def _stream(self, seen):
        _, *chunks, _ = self._model.answer(seen)
        return b"".join(each.partition(b"\r\n")[2][:-2] for each in chunks)

    def _broken(self, part, stream):
        return with_a_misshapen_event(stream, self._rng) if part == self._part else stream


@pytest.mark.slow
@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("part", ["request", "first stream", "answers", "rest"])
async def test_a_misshapen_part_ends_the_stream_and_is_no_fault_of_the_relay(api, part):
    rng, faults = Random(api + part), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
    model = Model(ScriptedReply("It is in the log, near its end.") if api in RAW else TURN)
    engine, sound = BrokenEngine(model, part, rng), request_for(api, tools=True)
    field = {"messages": "messages", "responses": "input"}.get(api)
    rich = sound | ({field: HISTORY[field]} if field else {})
    async with relay_before(engine, repair=True) as relay:
        for _ in range(TRIALS):
            engine.sound_request = sound
            request = misshapen(rich, rng) if part == "request" else sound
            await relay.post(request, PATHS[api])  # It raises if the response has no proper end.
            assert not faults and not relay.metric("inspection_errors_total"), request
        assert outcomes(relay)
