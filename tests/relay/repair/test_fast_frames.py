"""The repair-mode fast path. Every test here fails if batching is switched off."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.cases import judge_for
from support.clients import WITH_TOOLS, block, dsml
from support.judging import DONE, ROLE, content_of, deltas_of, event, pieces
from support.repairing import Repairing

LEAK = block(dsml("read", path="a"))
WORDS = st.sampled_from(
    [
        *pieces(LEAK, [9]), LEAK, "{", "[", "]", "|", "a", " b", " ", "\n", "é，",
        "😀", "`", "```", '"', "\\", "<think>", "</think>", "commentary t", "o", "=", "functions.",
    ]
)  # fmt: skip
FIELDS = st.sampled_from(["content"] * 6 + ["reasoning_content"])


def stream_after(*texts, markers=()):
    stream = Repairing(WITH_TOOLS, judge=judge_for(markers=markers))
    for frame in (ROLE, *(event({"content": text}) for text in texts)):
        stream.feed(frame)
    return stream


def try_append(stream, frame):
    return bool(stream.batcher and stream.batcher.try_append(frame, 0, len(frame)))


def escaped(frame):
    return b"data: %b\n\n" % json.dumps(json.loads(frame[6:]), separators=(",", ":")).encode()


def in_content(*texts):
    return [("content", text) for text in texts]


@settings(max_examples=250)
@given(words=st.lists(st.tuples(FIELDS, WORDS), min_size=4), ascii_only=st.booleans())
@example(words=in_content("a", "commentary t", "o", "=", "functions.", " b"), ascii_only=False)
@example(words=in_content("a", " b", *pieces(LEAK, [1])), ascii_only=True)
def test_batching_changes_neither_the_output_nor_the_judgement(words, ascii_only):
    # Two plain frames of reasoning start a batch, and leave the start of the content to `words`.
    opening = [("reasoning_content", "So"), ("reasoning_content", " then")]
    frames = [event({field: text}) for field, text in opening + words]
    frames.append(event(finish="stop"))
    frames = [*map(escaped, frames), DONE] if ascii_only else [*frames, DONE]

    def play(reads, *, batching=True):
        """Returns the number of reads that took the fast path, and what the client got."""
        stream, sent, batched = stream_after(), b"", 0
        for data in reads:
            if batching and try_append(stream, data):
                sent, batched = sent + data, batched + 1
            else:
                sent += stream.feed(data)
        sent += stream.play()
        deltas = [choice["delta"] for choice in deltas_of(sent)]
        calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
        texts = content_of(sent), content_of(sent, "reasoning_content")
        return batched, (texts, calls, stream.repairer.judgement)

    batched, result = play(frames)
    assert batched > 0
    assert play(frames, batching=False) == (0, result)
    assert play([b"".join(frames)])[1] == result


@pytest.mark.parametrize(
    ("before", "text", "passes"),
    [
        ("So", " b\n", True),
        ("So", "，", True),
        ("So", ' "b"', True),
        ("if x", " =", True),
        ("if x", " {", True),
        ("if x", " <= y[0].", True),
        ("So", "<", False),
        ("So", "｜", False),
        ("So\n", "{", True),
        ("commentary to", "=", False),
    ],
)
def test_only_text_that_can_begin_no_markup_is_batched(before, text, passes):
    stream = stream_after("A ", before)
    assert try_append(stream, event({"content": text})) is passes
    assert try_append(stream, event({"content": "word"}))


def test_a_runaway_on_a_raw_route_is_cut_at_a_frame_wherever_the_read_ends():
    stream = Repairing({"prompt": "Go", "stream": True}, "completions")
    flood, sent = b'data: {"choices":[{"index":0,"text":" and again"}]}\n\n' * 20_000, b""
    reads = [flood[:20], *pieces(flood[20:], [len(flood) // 200])]
    while not stream.runaway:
        sent += stream.feed(reads.pop(0))
    assert len(reads) > 150 and flood.startswith(sent) and sent.endswith(b"\n\n")


def test_batching_resumes_with_the_frame_that_releases_held_text():
    assert stream_after("a", " [").batcher is None
    assert try_append(stream_after("a", " [", "0"), event({"content": "1"}))


def test_batching_stops_on_a_runaway():
    stream, frame = stream_after("So"), event({"content": " and again"})
    assert all(try_append(stream, frame) for _ in range(4000))
    stream.catch_up()
    assert stream.batcher is None
    stream.feed(frame)
    assert stream.runaway


def test_nothing_is_batched_while_a_frame_is_incomplete():
    stream, frame = stream_after("So"), event({"content": " then"})
    assert stream.feed(frame[:20]) == b""
    assert stream.batcher is None
    assert stream.feed(frame[20:] + frame) == frame * 2
    assert try_append(stream, frame)


def test_no_text_is_batched_if_a_custom_marker_could_begin_anywhere():
    assert stream_after("So").batcher is not None
    assert stream_after("So", markers=["@@call"]).batcher is None


def test_arguments_are_batched_beside_a_custom_marker_and_arrive_whole():
    def call(arguments, name=None, **more):
        function = {"name": name, "arguments": arguments}
        return event({"tool_calls": [{"index": 0, "function": function, **more}]})

    frames = [call("", "read", id="c"), call('{"path": '), call('"a'), call('b"}')]
    stream = stream_after(markers=["@@call"])
    sent = stream.feed(frames[0]) + stream.feed(frames[1])
    assert try_append(stream, frames[2]) and try_append(stream, frames[3])
    stream.catch_up()
    sent += stream.feed(event(finish="tool_calls") + DONE)
    sent += stream.play()
    assert b"".join(frames) in sent
