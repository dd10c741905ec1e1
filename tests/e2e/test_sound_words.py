"""A stream that goes bad after sound words goes on from them, through real sockets."""

import pytest

from support.clients import CHAT, FORMATS, WITH_TOOLS, block, dsml, http
from support.product import Product

pytestmark = pytest.mark.slow

WORDS = "I will read the notes first."
LEAK = block(dsml("read", path="a"))
CALL = {"name": "read", "arguments": {"path": "a"}}
OWN_CALL = {"name": "read", "arguments": '{"path": "a"}'}
GOOD = {"content": " Here goes.", "tool_calls": [OWN_CALL], "finish_reason": "tool_calls"}
CUT_OFF = {"content": f"{WORDS}\n\n{LEAK[:60]}", "finish_reason": "length"}
UNIT = " The slow query scans the whole table again."
LOOP = {"content": WORDS, "loop": UNIT, "loops": 2000, "finish_reason": "length"}
BAD_TURNS = {
    "leak": CUT_OFF,
    "broken_call": GOOD | {"content": WORDS, "tool_calls": [OWN_CALL | {"arguments": '{"pa'}]},
    "swallowed": {"content": WORDS, "completion_tokens": 400},
}

each_format = pytest.mark.parametrize("ask", FORMATS.values(), ids=FORMATS)


@pytest.fixture(scope="module")
def product(shared_engine):
    config = {"repair": {"retry_floor": 100_000}}
    with Product(shared_engine.url, "--mode", "repair", config=config) as running:
        running.wait_state("healthy")
        yield running
        assert running.metric("inspection_errors_total") == 0


def rise_of(product, name, **labels):
    """Returns a function that waits for the metric to rise, and says by how much it has."""
    before = product.metric(name, **labels)
    return lambda: product.wait_metric(name, before + 1, **labels) - before


def continued(product, outcome):
    return rise_of(product, "repairs_total", action="continue", outcome=outcome)


@each_format
@pytest.mark.parametrize("verdict", BAD_TURNS)
def test_the_turn_goes_on_under_a_fresh_salt_and_keeps_its_verdict(product, engine, ask, verdict):
    saved = continued(product, "succeeded")
    judged = rise_of(product, "responses_total", verdict=verdict)
    engine.script(BAD_TURNS[verdict], GOOD)
    turn = ask(product.url, WITH_TOOLS, True)
    first, second = (request["body"] for request in engine.requests())
    assert first.get("cache_salt") != second["cache_salt"]
    assert second["cache_salt"].startswith("watchdog-")
    begun = second["messages"][-1]["content"]
    assert second["continue_final_message"] and begun.strip() == WORDS
    assert (turn.content, turn.calls, turn.finish) == (f"{begun} Here goes.", [CALL], "tool_calls")
    assert (saved(), judged()) == (1, 1)


@each_format
@pytest.mark.parametrize("loops", [60, 2000], ids=["to the token limit", "a runaway"])
def test_a_loop_goes_on_from_its_first_copy(product, engine, ask, loops):
    saved = continued(product, "succeeded")
    judged = rise_of(product, "responses_total", verdict="degenerate")
    engine.script(LOOP | {"loops": loops}, GOOD)
    turn = ask(product.url, WITH_TOOLS, True)
    assert (turn.calls, turn.finish, saved(), judged()) == ([CALL], "tool_calls", 1, 1)
    had = turn.content.removesuffix(GOOD["content"])
    begun = engine.requests()[1]["body"]["messages"][-1]["content"]
    assert (WORDS + UNIT * loops).startswith(had)
    assert (WORDS + UNIT).startswith(begun) and (len(had) - len(begun)) % len(UNIT) == 0


@each_format
def test_a_loop_that_comes_again_is_given_once(product, engine, ask):
    counted = continued(product, "bad_again")
    engine.script(LOOP | {"loops": 60}, repeat=True)
    turn = ask(product.url, WITH_TOOLS, True)
    assert (turn.content, turn.finish, counted()) == (WORDS + UNIT * 60, "length", 1)


@each_format
def test_a_call_that_the_first_part_held_is_not_given_twice(product, engine, ask):
    run_on = OWN_CALL | {"arguments": '{"path": "a"'}
    engine.script(GOOD | {"content": WORDS, "tool_calls": [run_on]}, {"content": f"\n{LEAK}"})
    turn = ask(product.url, WITH_TOOLS, True)
    assert (turn.content.strip(), turn.calls, turn.finish) == (WORDS, [CALL], "tool_calls")


@each_format
def test_markup_in_a_quotation_that_the_first_part_opened_is_no_call(product, engine, ask):
    engine.script({"content": "It is written:\n```\n", "completion_tokens": 400}, {"content": LEAK})
    assert ask(product.url, WITH_TOOLS, True).calls == []
    assert len(engine.requests()) == 2


@each_format
@pytest.mark.parametrize(
    ("second", "outcome"),
    [
        ({"content": "No.", "status": 400}, "failed"),
        ({"content": LEAK, "cut_after": 3}, "failed"),
        ({"content": LEAK, "error_after": 3}, "failed"),
        ({"content": LEAK[:40], "finish_reason": "length"}, "bad_again"),
        ({"content": ""}, "bad_again"),
    ],
    ids=["refused", "lost", "aborted", "bad again", "empty"],
)
def test_the_first_ending_stands_if_nothing_better_comes(product, engine, ask, second, outcome):
    counted = continued(product, outcome)
    engine.script(CUT_OFF, second)
    turn = ask(product.url, WITH_TOOLS, True)
    assert (turn.content, turn.calls, turn.finish) == (CUT_OFF["content"], [], "length")
    assert (counted(), len(engine.requests())) == (1, 2)


@each_format
def test_a_second_loop_is_stopped_and_not_continued(product, engine, ask):
    counted = continued(product, "bad_again")
    engine.script(CUT_OFF, LOOP | {"content": "So."})
    turn = ask(product.url, WITH_TOOLS, True)
    assert (turn.calls, turn.finish, counted(), len(engine.requests())) == ([], "length", 1, 2)


def test_a_second_part_that_breaks_off_ends_in_an_error(product, engine):
    engine.script(CUT_OFF, {"content": "One two three four five six.", "cut_after": 4})
    text = http.post(product.url + CHAT, json=WITH_TOOLS | {"stream": True}).text
    assert " two" in text and "engine_unreachable" in text and "DSML" not in text


@pytest.mark.parametrize(
    ("first", "fields"),
    [
        ({"content": WORDS + " Ã©tÃ©" * 30, "finish_reason": "length"}, {}),
        ({"content": WORDS + UNIT * 7, "piece": 2000, "finish_reason": "length"}, {"n": 2}),
        (CUT_OFF, {"tool_choice": "required"}),
    ],
    ids=["gibberish was sent", "several choices", "a grammar"],
)
def test_what_cannot_be_continued_ends_as_it_came(product, engine, first, fields):
    engine.script(first, repeat=True)
    turn = FORMATS["chat"](product.url, WITH_TOOLS | fields, True)
    assert (turn.content, turn.finish, len(engine.requests())) == (first["content"], "length", 1)


def test_it_spends_the_retry_budget(engine):
    config = {"repair": {"retry_floor": 1, "retry_share": 0}}
    with Product(engine.url, "--mode", "repair", config=config) as product:
        refused = continued(product, "no_budget")
        engine.script(CUT_OFF, GOOD, CUT_OFF)
        turns = [FORMATS["chat"](product.url, WITH_TOOLS, True) for _ in range(2)]
        assert [turn.finish for turn in turns] == ["tool_calls", "length"]
        assert (turns[1].content, refused()) == (CUT_OFF["content"], 1)
