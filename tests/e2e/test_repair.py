"""Repair mode through real sockets, with the SDKs' own stream accumulators as clients."""

import contextlib

import pytest

from sglang_watchdog.inspection.degeneration.repetition import BOUND
from support.cases import (
    PARSER,
    assert_repaired_as_labelled,
    each_repair,
    parser_of,
    simulated_request,
)
from support.clients import CHAT, FORMATS, WITH_TOOLS, block, dsml, http
from support.dialect_samples import WRITERS
from support.product import Product
from support.simulator import Simulator, parser_flags
from support.waiting import wait_for

LEAK = block(dsml("read", path="a"))
CALL = {"name": "read", "arguments": {"path": "a"}}
GOOD = {
    "tool_calls": [{"name": "read", "arguments": '{"path": "a"}'}],
    "finish_reason": "tool_calls",
}
LOOP = {
    "content": "A sound start. ",
    "loop": "Let me check. ",
    "loops": 1_000_000,
    "finish_reason": "stop",
}

streamed_and_whole = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
each_format = pytest.mark.parametrize("ask", FORMATS.values(), ids=FORMATS)


@pytest.fixture(scope="module")
def product(shared_engine):
    config = {"repair": {"retry_floor": 100_000, "keep_alive": "50ms"}}
    with Product(shared_engine.url, "--mode", "repair", config=config) as running:
        running.wait_state("healthy")
        yield running
        assert running.metric("inspection_errors_total") == 0


@pytest.fixture(scope="module")
def served_with(shared_engine, product):
    """Gives an engine with this parser and the watchdog before it. One more runs at a time."""
    running, config = {}, {"repair": {"retry_floor": 100_000}}
    with contextlib.ExitStack() as stack:

        def start(parser):
            if parser != PARSER and parser not in running:
                running.clear()
                stack.close()
                engine = stack.enter_context(Simulator(*parser_flags(parser)))
                relay = stack.enter_context(Product(engine.url, "--mode", "repair", config=config))
                relay.wait_state("healthy")
                running[parser] = engine, relay
            return running.get(parser, (shared_engine, product))

        yield start


@pytest.mark.slow
@each_repair(FORMATS)
def test_the_client_ends_with_the_cases_calls_and_text(served_with, case, api, stream):
    """tests/relay/repair/test_cases.py runs the same cases quickly, without the relay."""
    (engine, product), request = served_with(parser_of(case)), simulated_request(case)
    engine.reset()
    engine.script(request["simulate"], repeat=True)  # A translated continuation lacks that field.
    assert_repaired_as_labelled(case, FORMATS[api](product.url, request, stream))


@each_format
@streamed_and_whole
def test_a_leaked_call_reaches_the_client_as_a_call(product, ask, stream):
    turn = ask(product.url, WITH_TOOLS | {"simulate": {"content": f"Reading.\n{LEAK}"}}, stream)
    assert (turn.content.strip(), turn.calls, turn.finish) == ("Reading.", [CALL], "tool_calls")


@each_format
@streamed_and_whole
@pytest.mark.parametrize(
    "first",
    [
        {"content": LEAK[:60], "finish_reason": "length"},
        {"reasoning_content": "Hm.", "completion_tokens": 90},
        "broken_call",
        {"reasoning_content": "Wait, no. " * 400, "finish_reason": "length"},
    ],
    ids=["cut off", "swallowed", "broken call", "loop in reasoning"],
)
def test_a_lost_turn_is_retried_with_a_fresh_salt(product, engine, ask, stream, first):
    engine.script(first, GOOD | {"content": "Reading."})
    turn = ask(product.url, WITH_TOOLS, stream)
    assert (turn.content, turn.calls, turn.finish) == ("Reading.", [CALL], "tool_calls")
    before, fresh = (request["body"].get("cache_salt") for request in engine.requests())
    assert fresh not in (None, before)
    ask(product.url, WITH_TOOLS, stream)
    assert engine.requests()[-1]["body"]["cache_salt"] == fresh, "the conversation keeps it"


@each_format
@streamed_and_whole
def test_leaked_thinking_moves_to_its_field(product, ask, stream):
    turn = ask(
        product.url,
        WITH_TOOLS | {"simulate": {"content": "<think>Two and two.</think>Four."}},
        stream,
    )
    assert (turn.reasoning, turn.content, turn.finish) == ("Two and two.", "Four.", "stop")


@each_format
@streamed_and_whole
def test_an_answer_that_looks_odd_twice_reaches_the_client_whole(product, engine, ask, stream):
    odd = {"content": "It becomes: " + "Größe, Übung, schön. ".encode().decode("cp1252") * 300}
    engine.script(odd, repeat=True)
    turn = ask(product.url, WITH_TOOLS, stream)
    assert (turn.content, turn.finish) == (odd["content"], "stop")
    assert len(engine.requests()) == (1 if stream else 2)


@each_format
@streamed_and_whole
def test_another_familys_call_is_asked_for_again(product, engine, ask, stream):
    engine.script({"content": WRITERS["hermes"]("read", {"path": "theirs"})}, GOOD)
    assert ask(product.url, WITH_TOOLS, stream).calls == [CALL]


@streamed_and_whole
def test_another_familys_markup_stays_beside_the_engines_own_call(product, engine, stream):
    shown = WRITERS["hermes"]("read", {"path": "theirs"})
    engine.script(GOOD | {"content": shown})
    turn = FORMATS["chat"](product.url, WITH_TOOLS, stream)
    assert (turn.content, turn.calls, len(engine.requests())) == (shown, [CALL], 1)


@pytest.mark.slow
@each_format
def test_a_runaway_is_ended_at_the_engine(product, engine, ask):
    engine.script(LOOP, repeat=True)
    turn = ask(product.url, WITH_TOOLS, True)
    assert turn.finish == "length" and turn.content.startswith("A sound start.")
    assert BOUND < len(turn.content) < BOUND + 4000
    wait_for(engine.cancellations, what="the engine to see the hang-up")


@pytest.mark.parametrize(
    ("path", "prompt", "end"),
    [
        ("/v1/completions", "prompt", '"finish_reason":"length"'),
        ("/generate", "text", '"type":"length"'),
    ],
)
def test_a_runaway_is_ended_on_the_raw_routes(product, engine, path, prompt, end):
    # Each event of /generate repeats all the text so far, so large pieces save much time.
    loop = LOOP | {"loop": LOOP["loop"] * 20, "loops": 50_000, "piece": 300}
    limits = {"max_tokens": 100_000, "sampling_params": {"max_new_tokens": 100_000}}
    text = http.post(
        product.url + path, json={prompt: "Go", "stream": True, "simulate": loop, **limits}
    ).text
    *_, last, done, _ = text.split("\n\n")
    assert end in last and done == "data: [DONE]"
    wait_for(engine.cancellations, what="the engine to see the hang-up")


def test_comments_keep_a_stream_alive_while_a_call_is_held(product):
    request = WITH_TOOLS | {"stream": True, "simulate": {"content": LEAK, "delay": 0.02}}
    assert ": keep-alive\n\n" in http.post(product.url + CHAT, json=request).text


def test_a_changed_body_says_so_and_a_request_can_opt_out(product):
    request, before = (
        WITH_TOOLS | {"simulate": {"content": LEAK}},
        product.metric("responses_total", verdict="leak"),
    )
    assert http.post(product.url + CHAT, json=request).headers["X-Watchdog-Repaired"] == "salvage"
    untouched = http.post(product.url + CHAT, json=request, headers={"X-Watchdog-Repair": "off"})
    assert untouched.json()["choices"][0]["message"]["content"] == LEAK
    assert "X-Watchdog-Repaired" not in untouched.headers
    assert product.wait_metric("responses_total", before + 2, verdict="leak") == before + 2


@pytest.mark.slow
def test_a_turn_that_the_engine_stores_is_only_observed():
    tools = [{"type": "function", **WITH_TOOLS["tools"][0]["function"]}]
    request = {"input": "Hello", "tools": tools, "simulate": {"content": LEAK}}
    with (
        Simulator("--enable-response-store") as engine,
        Product(engine.url, "--mode", "repair") as product,
    ):

        def is_repaired(**fields):
            answer = http.post(f"{product.url}/v1/responses", json=request | fields)
            return "X-Watchdog-Repaired" in answer.raise_for_status().headers

        wait_for(lambda: not is_repaired(), what="the watchdog to learn the engine's flags")
        assert not is_repaired(store=True) and is_repaired(store=False)


@pytest.mark.slow
def test_retries_stay_within_their_budget(engine):
    with Product(engine.url, "--mode", "repair", config={"repair": {"retry_floor": 2}}) as product:
        for _ in range(30):
            http.post(
                product.url + CHAT, json=WITH_TOOLS | {"simulate": "swallowed"}
            ).raise_for_status()
        assert len(engine.requests()) == 30 + 6
        assert product.metric("repairs_total", outcome="no_budget") == 24
