import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_watchdog.relay.steps import BadTurn
from sglang_watchdog.wire.decoding import MAX_DOCUMENT
from support.clients import WITH_TOOLS, block, dsml
from support.judging import DONE, ROLE, chat_body, chat_stream, content_of, deltas_of, event, pieces
from support.repairing import STREAM, WHOLE, Repairing

LEAK = block(dsml("read", path="a"))
USELESS = block(dsml("nope"))


def repairer(kind=STREAM, encoding="", **fields):
    return Repairing(WITH_TOOLS | fields, "chat", kind, encoding)


def play(repairing, data, sizes=(200,)):
    return repairing.play(pieces(data, sizes))


def calls_of(data):
    return [call for choice in deltas_of(data) for call in choice["delta"].get("tool_calls") or ()]


def finishes_of(data):
    return [choice["finish_reason"] for choice in deltas_of(data) if choice["finish_reason"]]


def test_only_what_could_start_a_marker_is_held_and_only_until_it_cannot():
    stream = repairer()
    stream.feed(ROLE)
    said = [
        content_of(stream.feed(event({"content": text})))
        for text in ("So ", "a <", "to", "p>", " b")
    ]
    assert said == ["So ", "", "", "a <top>", " b"]


def test_a_plain_frame_passes_as_the_same_object():
    stream, frame = repairer(), event({"content": " word"})
    stream.feed(ROLE + frame)
    assert stream.feed(frame) is frame


@given(
    text=st.text("ab <>/|[]{}=`\n｜", min_size=1, max_size=60),
    size=st.integers(1, 6),
    sizes=st.lists(st.integers(1, 400), min_size=1, max_size=3),
)
def test_a_clean_stream_keeps_its_text_and_its_ending(text, size, sizes):
    data = play(stream := repairer(), chat_stream("x" + text, size=size), sizes=sizes)
    assert (content_of(data), stream.repairer.actions) == ("x" + text, [])
    assert data.endswith(event(finish="stop") + DONE)


@pytest.mark.parametrize("between", ["No, not that one.", "No, not that one. " + "-" * 130])
def test_only_the_call_that_ends_the_turn_is_made(between):
    last = block(dsml("read", path="b"))
    data = play(repairer(), chat_stream(f"Before.\n{LEAK}\n{between}\n{last}"))
    assert content_of(data).split() == f"Before. {LEAK} {between}".split()
    assert [call["function"]["arguments"] for call in calls_of(data)] == ['{"path": "b"}']


@pytest.mark.parametrize("text", [f"{LEAK}\nThat is how it is written.", f'It says "{LEAK}"'])
def test_an_answer_that_writes_about_markup_is_counted_and_neither_changed_nor_retried(text):
    for kind, answer in (
        ("text/event-stream", chat_stream(text)),
        ("application/json", chat_body(text)),
    ):
        repair = repairer(kind)
        assert play(repair, answer) == answer and repair.wants is None
        assert (repair.repairer.judgement.verdict, repair.repairer.actions) == ("leak", [])


def test_calls_survive_the_loop_that_follows_them():
    data = play(repairer(), chat_stream(LEAK + "\nthe ledger" * 400, "length"))
    assert len(calls_of(data)) == 1 and "DSML" not in content_of(data)


def test_a_salvaged_call_follows_the_engines_own():
    own = {"index": 0, "id": "call_own", "function": {"name": "read", "arguments": '{"path": "b"}'}}
    tail = event({"tool_calls": [own]}) + event(finish="tool_calls") + DONE
    data = play(repairer(), chat_stream(LEAK).replace(event(finish="stop") + DONE, tail))
    assert [(call["index"], call["id"] == "call_own") for call in calls_of(data)] == [
        (0, True),
        (1, False),
    ]


def test_a_last_frame_with_text_and_finish_reason_is_repaired():
    data = play(
        repairer(),
        event({"role": "assistant", "content": "Hi\n" + LEAK[:9]})
        + event({"content": LEAK[9:]}, "stop")
        + DONE,
    )
    assert (content_of(data), len(calls_of(data)), finishes_of(data)) == ("Hi\n", 1, ["tool_calls"])


def test_each_choice_is_repaired_alone():
    frames = (
        event({"content": LEAK}, index=1)
        + event({"content": "Fine."})
        + event(finish="stop")
        + event(finish="stop", index=1)
    )
    data = play(repairer(n=2), frames + DONE)
    assert {c["index"]: c["finish_reason"] for c in deltas_of(data) if c["finish_reason"]} == {
        0: "stop",
        1: "tool_calls",
    }


def test_a_stream_that_becomes_unreadable_loses_nothing():
    data = play(
        repairer(),
        ROLE + event({"content": "a <｜DS"}) + b"data: {oops\n\n" + event({"content": "b"}) + DONE,
    )
    before, after = data.split(b"data: {oops\n\n")
    assert (content_of(before), after) == ("a <｜DS", event({"content": "b"}) + DONE)


def test_an_error_event_is_passed_on_and_no_call_is_made():
    error = b'data: {"error": {"message": "gone"}}\n\n'
    data = play(repairer(), ROLE + event({"content": LEAK}) + error + DONE)
    assert (content_of(data), calls_of(data)) == (LEAK, [])
    assert data.endswith(error + DONE)


@pytest.mark.parametrize(
    ("text", "fields", "bad"),
    [
        (USELESS, {}, BadTurn()),
        ("Hello. " + USELESS, {}, BadTurn(begun=True)),
        (USELESS, {"bootstrap_room": 0}, BadTurn(repeatable=False)),
    ],
)
def test_a_leak_is_reported_and_passes_unchanged_if_it_gets_no_second_answer(text, fields, bad):
    stream = repairer(**fields)
    data = stream.judge([chat_stream(text)])
    assert stream.wants == bad
    data += stream.ending()
    assert (content_of(data), finishes_of(data)) == (text, ["stop"])


@pytest.mark.parametrize(
    ("second", "complete", "content", "outcome"),
    [
        ("Fine.", True, "Fine.", "succeeded"),
        (block(dsml("other")), True, USELESS, "bad_again"),
        ("", True, USELESS, "bad_again"),
        ("", False, USELESS, "failed"),
    ],
)
@pytest.mark.parametrize("kind", [STREAM, WHOLE])
def test_a_retry_takes_the_first_answers_place_only_if_it_is_better(
    kind, second, complete, content, outcome
):
    repair, write = repairer(kind), chat_stream if kind == STREAM else chat_body
    data = repair.judge([write(USELESS)])
    repair.retry()
    data += repair.play([write(second)] if complete else [], complete)
    if kind == STREAM:
        assert (content_of(data), finishes_of(data)) == (content, ["stop"])
        assert sum("role" in choice["delta"] for choice in deltas_of(data)) == 1
    else:
        assert data == chat_body(content)
    assert repair.repairer.judgement.verdict == "leak"
    assert repair.repairer.actions == [("retry", outcome)]


def test_a_bad_retry_whose_content_has_been_sent_ends_as_itself():
    stream = repairer()
    data = stream.judge([chat_stream(USELESS)])
    stream.retry()
    data += play(stream, chat_stream(second := "So. " + block(dsml("other"))))
    assert (content_of(data), finishes_of(data)) == (second, ["stop"])


def test_a_compressed_body_is_repaired_or_left_as_it_came():
    clean = gzip.compress(chat_body("Fine."))
    assert play(repairer("application/json", "gzip"), clean) == clean
    data = play(repairer("application/json", "gzip"), gzip.compress(chat_body(LEAK)))
    assert json.loads(data)["choices"][0]["finish_reason"] == "tool_calls"


def test_a_load_test_with_ignore_eos_is_left_alone():
    data = chat_stream("loop " * 2000, "length")
    assert play(repairer(ignore_eos=True), data) == data


def test_a_response_with_several_choices_is_not_retried():
    stream = repairer(n=2)
    frames = [event({"content": USELESS}, "stop", index=index) for index in range(2)]
    stream.judge([*frames, DONE])
    assert not stream.wants.repeatable


def test_frames_held_past_their_limit_are_released_unchanged(monkeypatch):
    call = event({"tool_calls": [{"index": 0, "function": {"name": "read", "arguments": "1"}}]})
    monkeypatch.setattr("sglang_watchdog.relay.repair.held_frames.MAX_HELD_FRAMES", 2 * len(call))
    stream = repairer()
    assert [stream.feed(call) for _ in range(4)] == [b"", b"", call * 3, call]
    stream.play()
    assert stream.repairer.judgement.skipped == "too_large"


def test_text_held_past_its_limit_is_released(monkeypatch):
    text = f"{USELESS}{' ' * 500}"
    assert content_of(repairer().feed(event({"content": text}))) == ""
    monkeypatch.setattr("sglang_watchdog.relay.repair.choice.MAX_HELD", 25)
    assert content_of(repairer().feed(event({"content": text}))) == text


def test_a_whole_response_past_the_limit_passes_unchanged():
    whole, body = repairer("application/json"), chat_body(LEAK) + b" " * MAX_DOCUMENT
    assert whole.feed(body) + whole.feed(b"\n") == body + b"\n"
    assert whole.play() == b""
    assert whole.repairer.judgement.skipped == "too_large"


def test_a_fragment_at_the_end_of_the_body_is_not_made_into_a_frame():
    whole = ROLE + event({"content": "So"})
    assert play(repairer(), whole + event({"content": " far"})[:50]) == whole


def test_a_rewritten_ending_keeps_the_closing_sglext_frames():
    details = b'data: {"id":"x","choices":[],"sglext":{"cached_tokens_details":{"device":3}}}\n\n'
    ids = b'event: sglext_ids\ndata: {"id":"x","choices":[],"sglext":{"input_ids":[1]}}\n\n'
    usage = b'data: {"id":"x","choices":[],"usage":{"completion_tokens":9}}\n\n'
    data = play(repairer(), chat_stream(LEAK).replace(DONE, details + ids + usage + DONE))
    *_, finish, first, second, counts, done, _ = data.split(b"\n\n")
    assert finishes_of(finish) == ["tool_calls"] and done + b"\n\n" == DONE and b"usage" in counts
    assert first.startswith(b"data:") and b'{"cached_tokens_details":{"device":3}}' in first
    assert second.startswith(b"event: sglext_ids\ndata:") and b'{"input_ids":[1]}' in second
