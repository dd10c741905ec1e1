"""A stream that cannot be continued rightly ends in an error event, and its reason is counted."""

import pytest

from sglang_watchdog.relay.continuation import delivered
from sglang_watchdog.relay.continuation.obstacles import Obstacle
from sglang_watchdog.simulator.reply import ScriptedCall, ScriptedReply
from support.clients import block, dsml
from support.continuing import (
    Model,
    after,
    assembled,
    events_of,
    outcomes,
    relay_before,
    request_for,
    stream_of,
)
from support.raw_engine import reply

TURN = ScriptedReply("One two three four five.", "Let me count them.")
CALLING = ScriptedReply("One", None, [ScriptedCall("read", '{"path": "notes"}')], "tool_calls")
LEAKING = ScriptedReply(block(dsml("read", path="notes")) + " One two.")
JSON = {"response_format": {"type": "json_object"}}


async def check_stopped(relay, obstacle, api="chat", **fields):
    stream = await stream_of(relay, api, request_for(api, **fields))
    assert "error" in events_of(stream)[-1] and assembled(api, stream) is None
    assert outcomes(relay) == {obstacle: 1}
    return stream


@pytest.mark.parametrize(
    ("obstacle", "turn", "last", "fields"),
    [
        pytest.param(*case, id=case[0].value)
        for case in [
            (Obstacle.CALL_DELIVERED, CALLING, "path", {"tools": True}),
            (Obstacle.GRAMMAR, TURN, " two", JSON),
            (Obstacle.SEVERAL_CHOICES, TURN, " two", {"n": 2}),
            (Obstacle.BAD_TEXT, LEAKING, " One", {"tools": True}),
            (Obstacle.UNSUPPORTED, TURN, " two", {"separate_reasoning": False}),
            (Obstacle.FINISHED, TURN, '"stop"', {}),
        ]
    ],
)
async def test_the_request_or_what_was_sent_rules_it_out(obstacle, turn, last, fields):
    model = Model(turn, cuts=[after(last)])
    async with relay_before(model) as relay:
        await check_stopped(relay, obstacle, **fields)
    assert len(relay.engine.seen) == 1


async def test_too_long(monkeypatch):
    monkeypatch.setattr(delivered, "MAX_TEXT", 20)
    async with relay_before(Model(TURN, cuts=[after(" two")])) as relay:
        await check_stopped(relay, Obstacle.TOO_LONG)
    assert len(relay.engine.seen) == 1


async def test_no_engine():
    async with relay_before(Model(TURN, cuts=[after(" two")]), hold_requests=False) as relay:
        await check_stopped(relay, Obstacle.NO_ENGINE)
    assert len(relay.engine.seen) == 1


async def test_too_often():
    model = Model(TURN, cuts=[after("One"), after(" two"), after(" three")])
    async with relay_before(model) as relay:
        await check_stopped(relay, Obstacle.TOO_OFTEN)
    assert len(model.requests) == 3


async def test_other_model():
    model = Model(TURN, cuts=[after(" two")])
    async with relay_before(model) as relay:
        relay.tell(model="first")
        enter = relay.backend.enter

        def enter_after_a_change(waiter):
            relay.tell(model="second" if model.lost else "first")
            enter(waiter)

        relay.backend.enter = enter_after_a_change
        await check_stopped(relay, Obstacle.OTHER_MODEL)
    assert len(relay.engine.seen) == 1


@pytest.mark.parametrize(
    "refused", [b'"max_tokens":1,', b'"stream":true'], ids=["question", "rest"]
)
async def test_refused(refused):
    model, error = Model(TURN, cuts=[after(" two")]), reply(b"{}", status=b"400 Bad Request")
    async with relay_before(model) as relay:
        relay.engine.answer = lambda seen: (
            [error] if model.lost and refused in seen.body else model.answer(seen)
        )
        await check_stopped(relay, Obstacle.REFUSED)
    assert len(model.requests) == 1


@pytest.mark.parametrize("last", [" count", " two"], ids=["thought", "answer"])
async def test_an_engine_that_ignores_the_flag_is_not_sent_the_request(last):
    model = Model(TURN, "ignores", cuts=[after(last)])
    async with relay_before(model) as relay:
        await check_stopped(relay, Obstacle.IGNORED)
    assert len(model.requests) == 1


async def test_an_answer_that_comes_back_as_a_thought_does_not_reach_the_client():
    model = Model(ScriptedReply("One two three."), cuts=[after(" two")])
    rests = iter([model.turn, ScriptedReply("", " three.")])
    model._rest = lambda *_: next(rests)
    async with relay_before(model) as relay:
        assert b"three" not in await check_stopped(relay, Obstacle.IGNORED)


@pytest.mark.parametrize(
    ("template", "thought", "content"),
    [
        ("field", "Let me count them.", "One two"),
        ("inline", None, "Let me count them.</think>One two"),
        ("opener", None, "<think>Let me count them.</think>One two"),
    ],
    ids=["field", "inline", "opener"],
)
async def test_a_thought_is_carried_in_the_form_that_the_engine_renders(template, thought, content):
    model = Model(TURN, template, cuts=[after(" two")])
    async with relay_before(model) as relay:
        turn, _ = assembled("chat", await stream_of(relay, "chat"))
    assert (turn.reasoning, turn.content) == (TURN.reasoning_content, TURN.content)
    *earlier, last = model.requests[1]["messages"]
    assert earlier == model.requests[0]["messages"]
    assert (last.get("reasoning_content"), last["content"]) == (thought, content)
    assert outcomes(relay) == {"continued": 1}


@pytest.mark.parametrize(
    ("last", "fields"),
    [(" me", {}), (" count", JSON)],
    ids=["as_long_as_the_framing_of_a_turn", "before_a_grammar"],
)
async def test_a_thought_is_continued(last, fields):
    async with relay_before(Model(TURN, cuts=[after(last)])) as relay:
        turn, _ = assembled("chat", await stream_of(relay, "chat", request_for("chat", **fields)))
    assert (turn.reasoning, turn.content) == (TURN.reasoning_content, TURN.content)


@pytest.mark.parametrize("gathers", [False, True])
async def test_system_messages_stand_where_the_responses_route_puts_them(gathers):
    model = Model(TURN, cuts=[after(" two")], gathers_system=gathers)
    given = [{"role": "user", "content": "Count."}, {"role": "developer", "content": "In words."}]
    request = request_for("responses", input=given, instructions="Be brief.")
    async with relay_before(model) as relay:
        assert assembled("responses", await stream_of(relay, "responses", request))
    late = "Developer instructions:\nIn words."
    expected = [f"Be brief.\n\n{late}", "Count."] if gathers else ["Be brief.", "Count.", late]
    assert [message["content"] for message in model.requests[1]["messages"][:-1]] == expected
