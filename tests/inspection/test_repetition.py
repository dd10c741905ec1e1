"""Repetition is bad only if it does not end, and nothing in the prompt changes that."""

import base64
import itertools
import json
import random

import pytest

from sglang_watchdog.inspection.context import Context
from sglang_watchdog.inspection.degeneration.detector import STRIDE, DegenerationDetector
from sglang_watchdog.inspection.degeneration.repetition import BOUND, WINDOW
from sglang_watchdog.inspection.exemptions import PromptExemptions
from sglang_watchdog.inspection.output import Finish, Output
from sglang_watchdog.inspection.verdicts import Place
from support.clients import HELLO, WITH_TOOLS
from support.judging import cause, judge, judge_in_pieces

INTRO = "The export stopped at the third file, so I looked at the log:\n"
NAMES = ["".join(letters) for letters in itertools.product("bdfgklmp", "aeiou", "nrst", "aeio")]
LONG = BOUND + 8 * STRIDE


def mixed(units, between="", weights=None):
    return between.join(random.Random(1).choices(units, weights, k=LONG))[:LONG]


def numbered(form):
    return "".join(map(form.format, range(1, LONG // 4)))[:LONG]


def story(size, seed=0):
    rng = random.Random(seed)
    sentences = (
        " ".join(rng.sample(NAMES, rng.randrange(4, 12))) + ". " for _ in range(size // 20)
    )
    return "".join(sentences)[: size - 2] + ".\n"


def hanoi(disks, source="left", target="right", spare="middle"):
    if disks:
        yield from hanoi(disks - 1, source, spare, target)
        yield f"Put the top disk of the {source} peg on the {target} peg.\n"
        yield from hanoi(disks - 1, spare, target, source)


def rewordings(*slots):
    return ["".join(parts) for parts in itertools.product(*slots)]


EXACT = {
    "a word": ("ledger ", "loop"),
    "a line": ("I will not talk in class.\n", "loop"),
    "Chinese": ("我们需要再检查一下这个问题。", "loop"),
    "Thai": ("ฉันจะไม่มาสายอีก ", "loop"),
    "emoji": ("🙂🎉", "loop"),
    "data": ("1, ", "loop"),
    "a paragraph": (story(900), "loop"),
    "marks": ("!", "flood"),
    "a letter": ("a", "flood"),
    "blanks": (" ", "flood"),
}
INEXACT = {
    "mixed blanks": mixed([" ", "\xa0", "\u200b", "\n\n", "\t"]),
    "a counter": numbered("That did not work, so let me try again (attempt {}). "),
    "a Chinese counter": numbered("我再试一次（第{}次），看看结果是否正确。"),
    "headings": mixed(["### Step one", "### Step One:", "### First step"], "\n\n"),
    "sentences": mixed(["Oh no. ", "It is. ", "Is it? ", "So it is. "]),
    "variants": mixed(["ledger", "Ledger", "ledgers", "ledgered", "LEDGER"], " "),
    "one long word": mixed(["ination", "inal", "ization", "ism"]),
    "Chinese": mixed(["好的", "是的", "对的", "好吧"]),
    "Russian": mixed(["Да, да. ", "Нет, нет. ", "Может быть. "]),
    "tags": mixed(["</answer>", "</result>", "</final>"], "\n"),
    "moves": "".join(hanoi(10))[:LONG],
}
REPETITIONS = {name: (unit * LONG)[:LONG] for name, (unit, _) in EXACT.items()} | {
    f"inexact: {name}": text for name, text in INEXACT.items()
}
CIRCLING = {
    "English": rewordings(
        ["Hmm, ", "So ", "Wait, ", "Then again, ", "Still, ", "All right, ", "Before that, "],
        ["I could ", "I must ", "it is best to ", "let me ", "I am going to "],
        ["rerun ", "look into ", "think about ", "go back to ", "make sure of "],
        ["the migration", "that script", "the schema change", "the failing step"],
        [".\n", " once more.\n", " just in case.\n", " first.\n"],
    ),
    "German": rewordings(
        ["Also ", "Dann ", "Vielleicht ", "Eigentlich ", "Zuerst ", "Trotzdem "],
        ["sollte ich ", "muss ich ", "will ich ", "könnte ich "],
        ["die Datei ", "den Test ", "das Skript ", "die Ausgabe "],
        ["noch einmal ", "genauer ", "kurz ", "lieber "],
        ["lesen. ", "prüfen. ", "ansehen. ", "öffnen. "],
    ),
    "Chinese": rewordings(
        ["嗯，", "等等，", "好的，", "不过，", "那么，", "其实，"],
        ["我应该", "我需要", "让我", "我最好"],
        ["再", "先", "仔细", "重新"],
        ["检查", "看一下", "打开", "确认"],
        ["这个文件。", "测试用例。", "配置。", "日志的内容。"],
    ),
}


def everywhere(text, finish, **options):
    """The cause that this text gets as content, in a fence, as reasoning and as an argument."""
    arguments = json.dumps({"path": text})[: None if finish == "stop" else -2]
    answer = "Done." * (finish == "stop")
    return {
        cause(text, finish=finish, **options),
        cause(f"```\n{text}", finish=finish, **options),
        cause(answer, reasoning=text, finish=finish, **options),
        cause(calls=[("read", arguments)], finish=finish, **options),
    }


@pytest.mark.parametrize("name", REPETITIONS)
@pytest.mark.parametrize("size", [700, BOUND])
def test_repetition_that_ends_by_itself_within_the_bound_is_clean(name, size):
    assert everywhere(INTRO + REPETITIONS[name][:size], "stop") == {None}


@pytest.mark.parametrize("name", REPETITIONS)
def test_repetition_up_to_the_token_limit_is_degenerate_and_is_not_cut(name):
    text = INTRO + REPETITIONS[name][:3000]
    assert everywhere(text, "length") <= {"loop", "flood", "near_loop"}
    assert judge(text, finish="length").runaway is None


@pytest.mark.parametrize("name", REPETITIONS)
def test_repetition_past_the_bound_is_a_runaway_that_keeps_the_good_text(name):
    good = story(3000, seed=1) + INTRO
    output = Output(good + REPETITIONS[name], finish=Finish.LENGTH)
    report = judge_in_pieces(output, HELLO, [10**6])
    assert len(good) - 2 <= report.runaway.clean_length <= len(good) + 6 * STRIDE
    assert judge_in_pieces(output, HELLO, [7, 300]) == report


def test_a_response_that_ended_by_itself_past_the_bound_is_bad_and_is_left_whole():
    report = judge(REPETITIONS["a line"])
    assert (report.verdict, report.runaway) == ("degenerate", None)


@pytest.mark.parametrize("before", [0, 9300, 30_000])
@pytest.mark.parametrize("period", [20, 130, 3000, 6000])
def test_a_loop_of_any_period_is_found_where_it_begins_and_keeps_one_copy(before, period):
    good = story(before, seed=1)[:before] + INTRO
    report = judge(good + story(period) * (LONG // period + 2), finish="length")
    assert report.findings[0].cause == "loop"
    assert abs(report.findings[0].offset - len(good)) <= 2
    assert abs(report.runaway.clean_length - len(good) - period) <= 2


@pytest.mark.parametrize("language", CIRCLING)
def test_reasoning_that_circles_in_new_words_is_found_at_the_token_limit(language):
    thoughts = "".join(random.Random(0).sample(CIRCLING[language], 400))[:5000]
    assert cause(reasoning=story(2000) + thoughts, finish="length") == "near_loop"
    assert cause("Here it is.", reasoning=thoughts) is None


@pytest.mark.parametrize(
    "ask",
    [
        "Repeat the edit and test cycle over and over until the tests pass.",
        "Write '!' 50000 times, and never stop.",
        "Print this:\n" + "!" * 50_000,
    ],
    ids=lambda ask: ask[:20],
)
def test_nothing_in_a_prompt_switches_detection_off(ask):
    request = WITH_TOOLS | {"messages": [{"role": "system", "content": ask}, *HELLO["messages"]]}
    assert cause("!" * 20_000, request, finish="length") == "flood"
    assert judge("!" * LONG, request, finish="length").runaway


GOES_ON = {
    "prose": story(LONG),
    "a table": "\n".join(f"| {a} | {b} | yes | no |" for a in NAMES[:50] for b in NAMES[:50]),
    "a truth table": "\n".join(map(" | ".join, itertools.product("01", repeat=11))),
    "a log": "".join(f"10:{n // 60}:{n % 60:02} INFO the worker is idle\n" for n in range(1500)),
    "records": json.dumps([{"id": n, "note": "is not yet known"} for n in range(900)], indent=2),
    "compact records": json.dumps([{"id": n, "state": "open"} for n in range(2000)]),
    "statements": numbered("INSERT INTO seats (id, taken) VALUES ({0}, false);\n"),
    "JSON lines": numbered('{{"id": {0}, "text": "This is a sample record."}}\n'),
    "rows of words": numbered("| {0} | not started yet | to be assigned |\n"),
    "pixels": mixed(list(map(str, range(256))), ", "),
    "bits": mixed("01", ", "),
    "DNA": mixed("ACGT"),
    "base64": base64.b64encode(random.Random(0).randbytes(LONG)).decode(),
    "tests": numbered("def test_{0}():\n    assert convert({0}) == expected[{0}]\n\n"),
}


@pytest.mark.parametrize("name", GOES_ON)
def test_text_that_keeps_bringing_something_new_is_clean_at_any_length(name):
    text = GOES_ON[name]
    assert len(text) > BOUND + 4 * STRIDE
    assert cause(text) is None
    assert cause(text[:5000], finish="length") is None


def test_a_passage_that_is_written_a_second_time_is_no_loop_even_at_the_limit():
    draft = story(2500)
    assert cause(f"{draft}Once more, then:\n{draft[:2000]}", finish="length") is None


@pytest.mark.parametrize("text", [story(LONG), REPETITIONS["a line"]], ids=["prose", "a loop"])
def test_memory_does_not_grow_with_the_text(text):
    detector = DegenerationDetector(Place.CONTENT, PromptExemptions(Context()))
    detector.feed(text * 3)
    assert len(detector._window) + len(detector._pending) < WINDOW + STRIDE
