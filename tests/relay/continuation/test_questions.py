"""What the questions before a continuation carry, and what is made of their answers."""

import json

import pytest

from sglang_watchdog.relay.continuation.cut import Cut
from sglang_watchdog.relay.continuation.delivered import PartialTurn
from sglang_watchdog.relay.continuation.planning import plan
from sglang_watchdog.wire.as_chat import from_messages
from sglang_watchdog.wire.carried_fields import pack, unpack
from sglang_watchdog.wire.routes import ApiFormat

USER = {"role": "user", "content": "Why?"}
BLOCKS = [{"type": "thinking", "thinking": "Earlier."}, {"type": "text", "text": "Because."}]


def rendered(messages, *, native):
    def text(content):
        return content if isinstance(content, str) else "".join(part["text"] for part in content)

    return "".join(
        f"|{m.get('reasoning_content', '') * native}{text(m['content'])}" for m in messages
    )


async def continued(request, client_api, *, placing="native"):
    """As SGLang does, the Messages route passes on, wraps or drops an earlier thought."""
    questions = []

    async def ask(api, question):
        questions.append(question)
        messages = question["messages"]
        if api is ApiFormat.MESSAGES:
            messages = from_messages(question)["messages"]
            if placing == "wrapped":
                messages[1]["content"] = f"<think>{messages[1]['reasoning_content']}\n</think>"
        closed = messages[-1]["role"] == "assistant" and not question.get("continue_final_message")
        tokens = len(rendered(messages, native=placing == "native")) + 9 * closed
        return {"choices": [{}], "usage": {"prompt_tokens": tokens}}

    cut = Cut(
        ApiFormat.CHAT, json.dumps(request).encode(), PartialTurn("", "It is", {}), client_api
    )
    return json.loads((await plan(cut, ask)).body), questions


async def test_every_question_stays_in_the_client_s_part_of_the_cache():
    salts = {"cache_salt": "a", "extra_key": "b"}
    _, questions = await continued({"messages": [USER]} | salts, ApiFormat.CHAT)
    assert questions and all(salts.items() <= question.items() for question in questions)


@pytest.mark.parametrize(
    ("placing", "earlier"),
    [
        ("native", "|Earlier.Because."),
        ("wrapped", "|<think>Earlier.\n</think>Because."),
        ("dropped", "|Because."),
    ],
)
async def test_an_earlier_thought_stands_where_the_messages_route_puts_it(placing, earlier):
    history = [USER, {"role": "assistant", "content": BLOCKS}, USER]
    request = from_messages({"messages": history, "max_tokens": 99})
    body, _ = await continued(request, ApiFormat.MESSAGES, placing=placing)
    assert rendered(body["messages"][1:2], native=placing == "native") == earlier


@pytest.mark.parametrize("own", [{}, {"chat_template_kwargs": {"thinking": True}}])
def test_ids_are_carried_and_given_back_unchanged(own):
    request = {"messages": [USER], "input_ids": [1, 2]} | own
    packed = pack(json.dumps(request).encode())
    assert "input_ids" not in json.loads(packed) and json.loads(unpack(packed)) == request
    for untouched in b'{"input_ids": [1]}', b'{"text": "\\"watchdog_carried\\""', b"{}":
        assert pack(untouched) == unpack(untouched) == untouched
