"""Batching by shape. Every test here fails if the batcher accepts nothing."""

import contextlib
import json
from random import Random

import pytest
from bench.events import KINDS
from hypothesis import example, given
from hypothesis import strategies as st

from sglang_watchdog.wire import sse
from sglang_watchdog.wire.decoding import Unreadable
from sglang_watchdog.wire.deltas import CallDelta, Text, Usage
from sglang_watchdog.wire.routes import ApiFormat
from sglang_watchdog.wire.text_batching import MAX_LANES, MAX_NEW_SHAPES, TextBatcher
from support.judging import content_of, event
from support.shared import shared

APIS = {"responses": ApiFormat.RESPONSES, "messages": ApiFormat.MESSAGES}


def try_append(batcher, frame):
    return batcher.try_append(frame, 0, len(frame))


def batcher_like(frame):
    batcher = TextBatcher()
    assert batcher.open_after(frame)
    return batcher


def condensed(frames):
    """What a reader is given of the frames, and how many of them were batched."""
    batcher, kept, batched = TextBatcher(), [], 0
    for frame in frames:
        if try_append(batcher, frame):
            batched += 1
        else:
            kept += [batcher.drain(), frame]
            batcher.open_after(frame)
    return b"".join(kept) + batcher.drain(), batched


def meaning(api, frames):
    """Each field's text, each other delta, and the last token counts."""
    texts, others, usage, reader = {}, [], None, api.spec.reader()
    for delta in (delta for frame in sse.split(frames) for delta in reader.frame(frame)):
        match delta:
            case Text(choice, text, reasoning):
                texts[choice, reasoning] = texts.get((choice, reasoning), "") + text
            case CallDelta(choice, index, "", "", text):
                texts["call", choice, index] = texts.get(("call", choice, index), "") + text
            case Usage():
                usage = delta
            case _:
                others.append(delta)
    return texts, others, usage


def stream_of(kind, steps):
    stream = KINDS[kind]()
    middle = [frame for n in range(1, steps + 1) for frame in stream.step(900 + n, n, 10**n % 997)]
    return [*stream.opening(), *middle, *stream.closing(steps)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_traffic_is_batched_and_means_the_same(kind):
    frames, api = stream_of(kind, 300), APIS.get(kind, ApiFormat.CHAT)
    short, batched = condensed(frames)
    assert batched >= 299 and len(short) < len(b"".join(frames)) / 5
    assert meaning(api, short) == meaning(api, b"".join(frames))


@pytest.mark.parametrize("name", ["chat", "completions", "responses", "messages"])
def test_the_frames_of_real_sglang_are_batched(name):
    frames = sse.split(shared(f"captures/healthy/{name}.sse").read_bytes())
    short, batched = condensed(frames)
    assert batched >= 3
    assert meaning(ApiFormat(name), short) == meaning(ApiFormat(name), b"".join(frames))


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_frame_is_refused_or_read_as_it_would_have_been(kind):
    dice, api = Random(kind), APIS.get(kind, ApiFormat.CHAT)
    bits = [b'"', b"\\", b"1", b",", b"}", b"]", b"{", b"null", b'"x"', b',"error":{"a":1}', b""]
    for _ in range(150):
        frames = stream_of(kind, 4)
        damaged = frames[index := dice.randrange(len(frames))]
        at = dice.randrange(len(damaged) - 2)
        end = min(at + dice.choice([0, 1, 4]), len(damaged) - 2)
        frames[index] = damaged[:at] + dice.choice(bits) + damaged[end:]
        short, batched = condensed(frames)
        assert batched
        with contextlib.suppress(Unreadable):
            expected = meaning(api, b"".join(frames))
            assert meaning(api, short) == expected, frames[index]


@given(
    texts=st.lists(st.text('ab "\\/\n\t\x00\x7f{}[],:é中\u2028😀', min_size=1), min_size=1),
    field=st.sampled_from(["content", "reasoning_content", "reasoning"]),
    spaced=st.booleans(),
)
def test_the_drained_frame_holds_the_text_of_all_appended_frames(texts, field, spaced):
    first, *frames = (event({field: text}) for text in ["a", *texts])
    if spaced:
        first, *frames = (
            b"data: %b\n\n" % json.dumps(json.loads(each[6:])).encode() for each in (first, *frames)
        )
    batcher, chat = batcher_like(first), ApiFormat.CHAT
    assert all(try_append(batcher, frame) for frame in frames)
    assert meaning(chat, batcher.drain()) == meaning(chat, b"".join(frames))
    assert batcher.drain() == b""


@pytest.mark.parametrize(
    "frame",
    [
        event({"content": "c"}, "stop"),
        event({"reasoning_content": "c"}),
        event({"content": "c", "refusal": "d"}),
        event({"content": "c"}, index=1),
        event({"content": "c"}, usage={"completion_tokens": 1}),
        event({"content": "c"}) * 2,
        event({"content": "c"}).replace(b'"c"', b'"c\\"'),
    ],
    ids=range(7),
)
def test_a_frame_with_more_than_text_is_refused_and_leaves_no_trace(frame):
    batcher = batcher_like(event({"content": "a"}))
    assert not try_append(batcher, frame)
    assert try_append(batcher, event({"content": "b"}))
    assert content_of(batcher.drain()) == "b"


def test_a_second_choice_cannot_hide_in_the_logprobs():
    def frame(*texts):
        choices = [
            {"index": index, "delta": {"content": text}, "logprobs": {"content": [{"token": text}]}}
            for index, text in enumerate(texts)
        ]
        return sse.frame({"choices": choices})

    batcher = batcher_like(frame("a"))
    assert try_append(batcher, frame("b")) and not try_append(batcher, frame("c", "<tool_call>"))


@pytest.mark.parametrize(
    "delta",
    [
        {"tool_calls": [{"index": 0, "id": "call_1", "function": {"arguments": "{"}}]},
        {"tool_calls": [{"index": 0, "function": {"name": "read", "arguments": "{"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": {"text": "a"}}}]},
        {"content": "a", "reasoning_content": "b"},
        {"content": ""},
    ],
)
def test_a_frame_whose_news_would_be_lost_in_a_batch_has_no_shape(delta):
    assert not TextBatcher().open_after(event(delta))


def test_a_stream_has_a_limited_number_of_lanes_and_shapes():
    batcher = TextBatcher()
    opened = [batcher.open(n, event({"content": "a"}, index=n)) for n in range(MAX_LANES + 1)]
    assert all(opened[:-1]) and not opened[-1]
    fields = ["reasoning", "content"] * MAX_NEW_SHAPES
    opened = [batcher.open(0, event({field: "a"})) for field in fields]
    assert opened.index(None) == MAX_NEW_SHAPES - MAX_LANES


@given(text=st.lists(st.sampled_from([b"a", b'"', b"\\", b",", b":", b"}", b"u", b"refusal"])))
@example(text=[b'a","refusal":"a'])
@example(text=[b"a", b"\\", b'"'])
def test_text_is_appended_exactly_if_it_is_one_json_string(text):
    batcher, raw = batcher_like(event({"content": "a"})), b"".join(text)
    try:
        expected = json.loads(b'"%b"' % raw)
    except ValueError:
        expected = None
    appended = try_append(batcher, event({"content": "?"}).replace(b"?", raw))
    assert appended == (expected is not None)
    assert content_of(batcher.drain()) == (expected or "")
