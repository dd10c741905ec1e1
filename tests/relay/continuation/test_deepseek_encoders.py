"""With DeepSeek's real encoders, a continuation's prompt is the first one plus what was sent."""

import json

import pytest

from sglang_watchdog.relay.continuation.cut import Cut
from sglang_watchdog.relay.continuation.delivered import PartialTurn
from sglang_watchdog.relay.continuation.obstacles import CannotContinue, Obstacle
from sglang_watchdog.relay.continuation.planning import plan
from sglang_watchdog.wire.routes import ApiFormat
from support.clients import READ
from support.deepseek import renderer

pytestmark = pytest.mark.tools

THOUGHT = "\nThey want 東京's log.\n\n So: read it, 🙂 then answer. \n"
ANSWER = '\n\nIt says "a < b".\n\n  Voilà 🙂 '
CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}}
USER = {"role": "user", "content": "What does the log say?"}
HISTORIES = {
    "one_question": {"messages": [USER]},
    "after_a_tool": {
        "tools": [READ],
        "messages": [
            {"role": "system", "content": "Be brief."},
            USER,
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "a < b"},
        ],
    },
    "json": {
        "messages": [USER | {"content": "In JSON?"}],
        "response_format": {"type": "json_object"},
    },
    "second_round": {
        "messages": [
            USER,
            {"role": "assistant", "content": "No.", "reasoning_content": "Hm."},
            USER,
        ]
    },
}


@pytest.fixture(scope="module", params=["dsv4", "dsv41", "dsv32"])
def render(request):
    with renderer(request.param) as render:
        yield render


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("thinking", [True, False], ids=["thinking", "not_thinking"])
async def test_a_cut_after_any_character(render, history, thinking):
    async def ask(_, question):
        if not (ids := render(question).get("ids")):
            raise CannotContinue(Obstacle.REFUSED)
        choice = {"prompt_token_ids": ids} if question.get("return_prompt_token_ids") else {}
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}

    request = HISTORIES[history] | {"chat_template_kwargs": {"thinking": thinking}}
    first, whole_thought = render(request), THOUGHT if thinking else ""
    cuts = [(whole_thought[: size + 1], "") for size in range(len(whole_thought))]
    cuts += [(whole_thought, ANSWER[: size + 1]) for size in range(len(ANSWER))]
    for thought, answer in cuts:
        turn, body = PartialTurn(thought, answer, {}), json.dumps(request).encode()
        planned = await plan(Cut(ApiFormat.CHAT, body, turn, ApiFormat.CHAT), ask)
        second = render(json.loads(planned.body))
        closer = "</think>" if thought and answer else ""
        assert second["prompt"] == first["prompt"] + thought + closer + answer
        assert planned.spent.tokens == len(second["ids"]) - len(first["ids"])
        if second["stage"]:
            assert ("Reasoning" in second["stage"]) == (not answer)
