import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_watchdog.relay.repair.selection import make_repairer
from sglang_watchdog.wire.decoding import MAX_DOCUMENT
from sglang_watchdog.wire.routes import ApiFormat
from support.cases import judge_for
from support.clients import WITH_TOOLS, block, dsml
from support.judging import DONE, ROLE, chat_body, chat_stream, content_of, deltas_of, event, pieces

LEAK = block(dsml("read", path="a"))
USELESS = block(dsml("nope"))


def repairer(kind="text/event-stream", encoding="", **fields):
    return make_repairer(
        judge_for(),
        ApiFormat.CHAT,
        json.dumps(WITH_TOOLS | fields).encode(),
        kind,
        encoding,
    )


def play(repairer, data, *, retry=False, sizes=(200,)):
    sent = b""
    for piece in pieces(data, sizes):
        sent += repairer.feed(piece)
        if repairer.runaway:
            break
    ending = repairer.end(complete=not repairer.runaway, may_retry=lambda: retry)
    return sent + ending.data, ending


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
    data, ending = play(repairer(), chat_stream("x" + text, size=size), sizes=sizes)
    assert (content_of(data), ending.changed) == ("x" + text, False)
    assert data.endswith(event(finish="stop") + DONE)


@pytest.mark.parametrize("between", ["No, not that one.", "No, not that one. " + "-" * 130])
def test_only_the_call_that_ends_the_turn_is_made(between):
    last = block(dsml("read", path="b"))
    data, _ = play(repairer(), chat_stream(f"Before.\n{LEAK}\n{between}\n{last}"))
    assert content_of(data).split() == f"Before. {LEAK} {between}".split()
    assert [call["function"]["arguments"] for call in calls_of(data)] == ['{"path": "b"}']


@pytest.mark.parametrize("text", [f"{LEAK}\nThat is how it is written.", f'It says "{LEAK}"'])
def test_an_answer_that_writes_about_markup_is_counted_and_neither_changed_nor_retried(text):
    for kind, answer in (
        ("text/event-stream", chat_stream(text)),
        ("application/json", chat_body(text)),
    ):
        repair = repairer(kind)
        assert play(repair, answer, retry=True)[0] == answer
        assert (repair.judgement.verdict, repair.actions) == ("leak", [])


def test_calls_survive_the_loop_that_follows_them():
    data, _ = play(repairer(), chat_stream(LEAK + "\nthe ledger" * 400, "length"))
    assert len(calls_of(data)) == 1 and "DSML" not in content_of(data)


def test_a_salvaged_call_follows_the_engines_own():
    own = {"index": 0, "id": "call_own", "function": {"name": "read", "arguments": '{"path": "b"}'}}
    tail = event({"tool_calls": [own]}) + event(finish="tool_calls") + DONE
    data, _ = play(repairer(), chat_stream(LEAK).replace(event(finish="stop") + DONE, tail))
    assert [(call["index"], call["id"] == "call_own") for call in calls_of(data)] == [
        (0, True),
        (1, False),
    ]


def test_a_last_frame_with_text_and_finish_reason_is_repaired():
    data, _ = play(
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
    data, _ = play(repairer(n=2), frames + DONE)
    assert {c["index"]: c["finish_reason"] for c in deltas_of(data) if c["finish_reason"]} == {
        0: "stop",
        1: "tool_calls",
    }


def test_a_stream_that_becomes_unreadable_loses_nothing():
    data, _ = play(
        repairer(),
        ROLE + event({"content": "a <｜DS"}) + b"data: {oops\n\n" + event({"content": "b"}) + DONE,
    )
    before, after = data.split(b"data: {oops\n\n")
    assert (content_of(before), after) == ("a <｜DS", event({"content": "b"}) + DONE)


def test_an_error_event_is_passed_on_and_no_call_is_made():
    error = b'data: {"error": {"message": "gone"}}\n\n'
    data, _ = play(repairer(), ROLE + event({"content": LEAK}) + error + DONE, retry=True)
    assert (content_of(data), calls_of(data)) == (LEAK, [])
    assert data.endswith(error + DONE)


def test_a_retry_is_salted_made_once_and_counted_by_the_first_answer():
    stream = repairer(rid="mine", cache_salt="old")
    first, ending = play(stream, chat_stream("\n\n" + USELESS), retry=True)
    again = json.loads(ending.retry_body)
    assert content_of(first) == "" and again["cache_salt"] != "old" and "rid" not in again
    second, ending = play(stream, chat_stream(USELESS), retry=True)
    assert (content_of(second), ending.retry_body) == (USELESS, None)
    assert (stream.judgement.verdict, stream.actions) == ("leak", [("retry", "bad_again")])
    assert sum("role" in choice["delta"] for choice in deltas_of(first + second)) == 1


@pytest.mark.parametrize(
    ("first", "second", "bypass"),
    [(40, None, "confirmed"), (40, 40, "contradicted"), (None, None, "unknown")],
)
def test_a_retry_says_whether_it_bypassed_the_cache(first, second, bypass):
    whole = repairer("application/json")
    for text, cached in ((USELESS, first), ("Fine.", second)):
        assert whole.bypass is None
        usage = {"prompt_tokens": 50, "prompt_tokens_details": {"cached_tokens": cached}}
        body = json.loads(chat_body(text)) | {"usage": usage}
        play(whole, json.dumps(body).encode(), retry=True)
    assert (whole.bypass, whole.actions) == (bypass, [("retry", "succeeded")])


@pytest.mark.parametrize(
    ("text", "fields", "retry", "outcome"),
    [
        ("Hello. " + USELESS, {}, True, "too_late"),
        (USELESS, {"bootstrap_room": 0}, True, "not_allowed"),
        (USELESS, {}, False, "no_budget"),
    ],
)
def test_a_leak_that_is_not_retried_passes_unchanged(text, fields, retry, outcome):
    stream = repairer(**fields)
    data, _ = play(stream, chat_stream(text), retry=retry)
    assert (content_of(data), finishes_of(data), stream.actions) == (
        text,
        ["stop"],
        [("retry", outcome)],
    )


def test_when_the_retry_fails_the_first_answer_is_given():
    stream, whole = repairer(), repairer("application/json")
    play(stream, chat_stream(USELESS), retry=True)
    play(whole, chat_body(USELESS), retry=True)
    assert content_of(stream.retry_failed().data) == USELESS
    assert whole.retry_failed().data == chat_body(USELESS)


def test_a_compressed_body_is_repaired_or_left_as_it_came():
    clean = gzip.compress(chat_body("Fine."))
    assert play(repairer("application/json", "gzip"), clean)[0] == clean
    data, ending = play(repairer("application/json", "gzip"), gzip.compress(chat_body(LEAK)))
    assert ending.changed and json.loads(data)["choices"][0]["finish_reason"] == "tool_calls"


def test_a_load_test_with_ignore_eos_is_left_alone():
    data = chat_stream("loop " * 2000, "length")
    assert play(repairer(ignore_eos=True), data)[0] == data


def test_a_response_with_several_choices_is_not_retried():
    stream = repairer(n=2)
    frames = [event({"content": USELESS}, "stop", index=index) for index in range(2)]
    _, ending = play(stream, b"".join(frames) + DONE, retry=True)
    assert (ending.retry_body, stream.actions) == (None, [("retry", "not_allowed")])


def test_frames_held_past_their_limit_are_released_unchanged(monkeypatch):
    call = event({"tool_calls": [{"index": 0, "function": {"name": "read", "arguments": "1"}}]})
    monkeypatch.setattr("sglang_watchdog.relay.repair.held_frames.MAX_HELD_FRAMES", 2 * len(call))
    stream = repairer()
    assert [stream.feed(call) for _ in range(4)] == [b"", b"", call * 3, call]
    stream.end(complete=True, may_retry=lambda: False)
    assert stream.judgement.skipped == "too_large"


def test_text_held_past_its_limit_is_released(monkeypatch):
    text = f"{USELESS}{' ' * 500}"
    assert content_of(repairer().feed(event({"content": text}))) == ""
    monkeypatch.setattr("sglang_watchdog.relay.repair.choice.MAX_HELD", 25)
    assert content_of(repairer().feed(event({"content": text}))) == text


def test_an_empty_second_answer_does_not_replace_the_first():
    whole, first = repairer("application/json", tools=[]), chat_body("Ã©tÃ© " * 20)
    assert play(whole, first, retry=True)[1].retry_body
    assert play(whole, chat_body(""))[0] == first
    assert whole.actions == [("retry", "bad_again")]


def test_a_whole_response_past_the_limit_passes_unchanged():
    whole, body = repairer("application/json"), chat_body(LEAK) + b" " * MAX_DOCUMENT
    assert whole.feed(body) + whole.feed(b"\n") == body + b"\n"
    assert whole.end(complete=True, may_retry=lambda: True).data == b""
    assert whole.judgement.skipped == "too_large"


def test_a_fragment_at_the_end_of_the_body_is_not_made_into_a_frame():
    whole = ROLE + event({"content": "So"})
    assert play(repairer(), whole + event({"content": " far"})[:50])[0] == whole


def test_a_rewritten_ending_keeps_the_closing_sglext_frames():
    details = b'data: {"id":"x","choices":[],"sglext":{"cached_tokens_details":{"device":3}}}\n\n'
    ids = b'event: sglext_ids\ndata: {"id":"x","choices":[],"sglext":{"input_ids":[1]}}\n\n'
    usage = b'data: {"id":"x","choices":[],"usage":{"completion_tokens":9}}\n\n'
    data, _ = play(repairer(), chat_stream(LEAK).replace(DONE, details + ids + usage + DONE))
    *_, finish, first, second, counts, done, _ = data.split(b"\n\n")
    assert finishes_of(finish) == ["tool_calls"] and done + b"\n\n" == DONE and b"usage" in counts
    assert first.startswith(b"data:") and b'{"cached_tokens_details":{"device":3}}' in first
    assert second.startswith(b"event: sglext_ids\ndata:") and b'{"input_ids":[1]}' in second
