"""A repeat is held only while it is suspect, and is released as it came if the text recovers."""

import json
from random import Random

import pytest

from sglang_watchdog.inspection.degeneration.loops import without_repeats
from sglang_watchdog.inspection.settings import InspectionSettings
from sglang_watchdog.judging.observer import Judge
from sglang_watchdog.repair import choice
from sglang_watchdog.repair.selection import make_repairer
from sglang_watchdog.simulator.reply import Reply
from sglang_watchdog.wire.routes import ApiFormat
from support.clients import WITH_TOOLS, block, dsml
from support.continuing import Model, assembled, relay_before, request_for, stream_of
from support.judging import DONE, ROLE, chat_stream, content_of, event, pieces
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk

START, UNIT = "The index is missing.", " Let me look at the table once more."
WORDS = ("the", "a", "index", "lock", "is", "was", "slow", "held", "row.", "<b>", "\n", "東京")


def repairer(request=WITH_TOOLS):
    body = json.dumps(request).encode()
    made = make_repairer(Judge(InspectionSettings()), ApiFormat.CHAT, body, "text/event-stream")
    made.allow_continuation(lambda _: True)
    return made


def said(stream, text):
    return content_of(b"".join(stream.feed(event({"content": p})) for p in pieces(text, [4])))


def test_a_repeat_is_held_until_the_first_text_that_differs():
    stream, text = repairer(), START + UNIT * 12
    sent = said(stream, text)
    assert len(sent) == 256 and stream.holding and stream.batcher is None
    assert sent + said(stream, " No.") == text + " No."


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        (START + UNIT * 12, f'Write "{UNIT.strip()}" 20 times.'),
        ("| 0 | 0 | 0 |\n" * 40 + "Done.", "Hello"),
    ],
    ids=["asked for", "data"],
)
def test_a_repeat_that_is_no_fault_is_not_held(text, prompt):
    stream = repairer(WITH_TOOLS | {"messages": [{"role": "user", "content": prompt}]})
    assert said(stream, text) == text


def test_no_more_than_the_limit_is_held(monkeypatch):
    monkeypatch.setattr(choice, "MAX_SUSPECT", 700)
    text = START + UNIT * 40
    assert said(repairer(), text) == text


def test_a_near_loop_that_was_sent_is_not_continued():
    text = "".join(f"Let me check the table for time number {n} now. " for n in range(24))
    stream = repairer()
    stream.feed(chat_stream(text, "length"))
    assert not stream.end(complete=True, may_retry=lambda: True).continues
    assert stream.actions == [("retry", "too_late")]


@pytest.mark.parametrize("seed", range(4))
def test_a_clean_stream_stays_the_same_byte_for_byte(seed):
    random, held = Random(seed), 0
    for _ in range(40):
        text = ""
        for _ in range(random.randint(1, 5)):
            unit = " ".join(random.choices(WORDS, k=random.randint(3, 30))) + " "
            text += unit * random.randint(1, 1 + 450 // len(unit))
        given, stream = chat_stream(text, size=random.randint(1, 9)), repairer()
        sent, was_held = b"", False
        for piece in pieces(given, [random.choice([1, 7, 40]) * random.randint(50, 400)]):
            sent += stream.feed(piece)
            was_held |= any(each.suspect_period for each in stream._first.choices.values())
        ending = stream.end(complete=True, may_retry=lambda: True)
        if not stream.judgement.bad:
            assert (sent + ending.data, ending.retry_body) == (given, None)
            held += was_held
    assert held


@pytest.mark.parametrize(
    ("text", "period", "kept"),
    [
        ("So: abcabcabca", 3, "So: a"),
        ("So: abcabcabc", 3, "So: abc"),
        ("abcabc", 3, "abc"),
        ("So: abc", 3, "So: abc"),
        ("So: abcabc", 0, "So: abcabc"),
        ("No!!!!!!", 1, "No!"),
    ],
)
def test_whole_units_are_taken_out_of_a_repeat(text, period, kept):
    assert without_repeats(text, period) == kept


async def test_the_first_ending_stands_if_the_engine_begins_a_new_turn():
    text = f"{START}\n{block(dsml('read', path='a'))[:60]}"
    anew = ROLE + event({"reasoning_content": "Hm."}) + event(finish="stop") + DONE
    model, streams = Model(Reply(START)), [chat_stream(text, "length"), anew]

    def answer(seen):
        if not json.loads(seen.body).get("stream"):
            return model.answer(seen)
        return [STREAM_HEAD, chunk(streams.pop(0)), LAST_CHUNK]

    async with relay_before(model, repair=True) as relay:
        relay.engine.answer = answer
        turn, _ = assembled("chat", await stream_of(relay, "chat", request_for("chat", tools=True)))
        assert (turn.content, turn.finish, streams) == (text, "length", [])
        assert relay.metric("repairs_total", action="continue", outcome="failed") == 1


@pytest.mark.parametrize("width", [4, 12, 32, 100])
@pytest.mark.parametrize("lead", range(0, 256, 37))
def test_a_loop_is_held_as_early_if_events_carry_many_tokens(width, lead):
    sound = START + "".join(f" {n}" for n in range(100, 200))[:lead]
    stream = repairer()
    frames = (event({"content": piece}) for piece in pieces(sound + UNIT * 400, [width]))
    assert len(content_of(stream.feed(ROLE + b"".join(frames)))) < len(sound) + 700
    assert stream.runaway


CALL = "\n\n" + block(dsml("read", path="a"))
LOOP = START + " the ledger" * 209


@pytest.mark.parametrize(
    ("fields", "is_call"),
    [
        ({"content": LOOP + "." + CALL}, False),
        ({"reasoning_content": LOOP + ".", "content": START + CALL}, False),
        ({"content": START + CALL + LOOP[len(START) :] * 2}, True),
    ],
    ids=["after the loop", "after a loop in thought", "before the loop"],
)
def test_markup_at_which_a_runaway_was_cut_has_not_been_seen_to_end_the_turn(fields, is_call):
    stream = repairer()
    sent = stream.feed(ROLE + event(fields))
    assert stream.runaway
    stream.allow_continuation(lambda _: False)
    sent += stream.end(complete=False, may_retry=lambda: False).data
    assert (b'"name":"read"' in sent) is is_call
