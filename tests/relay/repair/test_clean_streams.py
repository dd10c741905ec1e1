"""A stream that needs no repair reaches the client byte for byte, whatever repair had to hold."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.clients import WITH_TOOLS, block, dsml
from support.judging import DONE, ROLE, content_of, deltas_of, event, pieces
from support.repairing import Repairing

PIECES = st.lists(
    st.sampled_from(["a", " word", "\n", " ", " <", "<to", "p>", " |", "[", "\n{", "｜", "`"]),
    max_size=8,
)
ARGUMENTS = '{"path": "a"}'
REQUESTS = {
    "chat": WITH_TOOLS,
    "messages": {"messages": [], "tools": [{"name": "read"}]},
    "responses": {"input": "Hi.", "tools": [{"type": "function", "name": "read"}]},
}


def named(kind, **fields):
    data = json.dumps({"type": kind, "unknown": 1, **fields}).encode()
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def chat(blocks):
    yield ROLE
    for index, (kind, texts) in enumerate(blocks):
        call = {"index": index, "id": f"c{index}", "function": {"name": "read"}}
        call["function"]["arguments"] = ARGUMENTS
        deltas = [{"reasoning_content" if kind == "thinking" else "content": t} for t in texts]
        for delta in [{"tool_calls": [call]}] if kind == "call" else deltas:
            frame = event(delta, usage={"completion_tokens": index}, unknown=index)
            yield frame.replace(b'"logprobs":null', b'"logprobs":{"content":[{"logprob":-1}]}')
        yield b": a comment\n\n"
    yield from (event(finish="stop"), b'data: {"choices":[],"sglext":{}}\n\n', DONE)


def messages(blocks):
    yield named("message_start", message={"usage": {"input_tokens": 1}})
    for index, (kind, texts) in enumerate(blocks):
        start, deltas = {"type": kind}, [{"type": f"{kind}_delta", kind: text} for text in texts]
        if kind == "call":
            start = {"type": "tool_use", "id": f"c{index}", "name": "read"}
            deltas = [{"type": "input_json_delta", "partial_json": ARGUMENTS}]
        elif kind == "thinking":
            deltas.append({"type": "signature_delta", "signature": "signed"})
        yield named("content_block_start", index=index, content_block=start)
        yield from (named("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield from (named("content_block_stop", index=index), named("ping"))
    yield from (named("message_delta", delta={"stop_reason": "end_turn"}), named("message_stop"))


def responses(blocks):
    yield named("response.created", response={"id": "r"})
    for index, (kind, texts) in enumerate(blocks):
        item = {"type": {"text": "message", "thinking": "reasoning"}.get(kind, "function_call")}
        item |= {"name": "read", "arguments": ARGUMENTS} if kind == "call" else {}
        yield named("response.output_item.added", output_index=index, item=item)
        field = "reasoning_text" if kind == "thinking" else "output_text"
        for text in texts if kind != "call" else ():
            yield named(f"response.{field}.delta", delta=text, logprobs=[{"logprob": -1}])
        yield named("response.output_item.done", output_index=index, item=item)
    yield named("response.completed", response={"id": "r", "status": "completed"})


def repairer(api, request):
    return Repairing(request, api)


@pytest.mark.parametrize("write", [chat, messages, responses])
@settings(max_examples=150)
@given(
    blocks=st.lists(st.tuples(st.sampled_from(["text", "thinking", "call"]), PIECES), max_size=4),
    last=PIECES,
    sizes=st.lists(st.integers(1, 600), min_size=1, max_size=3),
)
def test_every_event_and_field_is_kept_in_order(write, blocks, last, sizes):
    given = b"".join(write([*blocks, ("text", ["So", *last])]))
    repair = repairer(write.__name__, REQUESTS[write.__name__])
    sent = b"".join(map(repair.feed, pieces(given, sizes)))
    assert sent + repair.play() == given
    assert repair.repairer.judgement.verdict == "clean"


def test_a_choice_that_has_ended_holds_up_no_other_and_is_not_sent_twice():
    repair = repairer("chat", WITH_TOOLS | {"n": 2})
    call = {"index": 0, "id": "c", "function": {"name": "read", "arguments": ARGUMENTS}}
    first = (
        event({"content": "\n"}, index=1)
        + event({"tool_calls": [call]})
        + event(finish="tool_calls")
    )
    first += event({"content": "Still here.\n"}, index=1)
    assert repair.feed(first) == first
    rest = repair.feed(event({"content": block(dsml("read", path="b"))}, "stop", index=1) + DONE)
    rest += repair.play()
    assert [(c["index"], c["finish_reason"]) for c in deltas_of(rest)] == [
        (1, None),
        (1, "tool_calls"),
    ]


def test_logprobs_outlive_the_removal_of_a_think_tag():
    repair = repairer("chat", WITH_TOOLS)
    given = b"".join(chat([("text", ["<think>", "Hm.", "</think>", "Yes", ", so."])]))
    sent = repair.feed(given) + repair.play()
    assert (content_of(sent), content_of(sent, "reasoning_content")) == ("Yes, so.", "Hm.")
    assert sent.count(b'"logprob":-1') == 5
