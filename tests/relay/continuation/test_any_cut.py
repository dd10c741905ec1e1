"""A stream that is cut at any byte reaches the client whole, unless there is a reason why not."""

import re
from collections import Counter
from random import Random

import pytest

from sglang_watchdog.simulator.reply import ScriptedCall, ScriptedReply
from support.clients import block, dsml
from support.continuing import (
    PATHS,
    PROMPT,
    RAW,
    Model,
    assembled,
    events_of,
    outcomes,
    relay_before,
    request_for,
    stream_of,
)
from support.shared import shared

THOUGHT = 'They want 東京\'s "log".\nIs a<b? Yes 🙂. '
ANSWER = 'Voilà: 東京 🙂 said "a\\b" < c.\r\n\n  Then  it `ends`. '
CALLS = [
    ScriptedCall("read", '{"path": "東京.txt"}'),
    ScriptedCall("read", '{"path": "b", "lines": 2}'),
]
LEAK = "I will look.\n\n" + block(dsml("read", path="東京.txt"))
STORY = "The ferry left at noon, and by three the harbour had gone quiet again. Nobody saw why."

CASES = {
    "answer": (ScriptedReply(ANSWER, piece=5), {}, {}),
    "thought": (ScriptedReply(ANSWER, THOUGHT, piece=7), {}, {}),
    "inline": (ScriptedReply(ANSWER, THOUGHT, piece=7), {"template": "inline"}, {}),
    "opener": (ScriptedReply(ANSWER, THOUGHT, piece=7), {"template": "opener"}, {}),
    "crlf": (ScriptedReply(ANSWER, THOUGHT, piece=9), {"line_end": b"\r\n"}, {}),
    "calls": (
        ScriptedReply("I will look.", THOUGHT, CALLS, "tool_calls", piece=9),
        {},
        {"tools": True},
    ),
    "only_calls": (ScriptedReply("", None, CALLS, "tool_calls", piece=9), {}, {"tools": True}),
    "leak": (ScriptedReply(LEAK, THOUGHT, piece=11), {}, {"tools": True}),
    "limit": (ScriptedReply(ANSWER, THOUGHT, piece=6), {}, {"max_tokens": 45}),
    "limit_in_thought": (ScriptedReply(ANSWER, THOUGHT, piece=6), {}, {"max_tokens": 20}),
    "incremental": (ScriptedReply(ANSWER, piece=5), {"incremental": True}, {}),
    "ids": (
        ScriptedReply(ANSWER, piece=5),
        {},
        {"text": None, "input_ids": list(map(ord, PROMPT))},
    ),
    "fast_path": (ScriptedReply(STORY, STORY[:40], piece=4), {"pause": 0.001}, {}),
}
RAW_CASES = ("answer", "crlf", "limit", "fast_path")
ONLY_GENERATE = ("incremental", "ids")
MATRIX = [
    pytest.param(api, name, repair, id=f"{api}-{name}-{'repair' if repair else 'observe'}")
    for api in PATHS
    for name in CASES
    for repair in (False, True)
    if (api == "generate" if name in ONLY_GENERATE else api not in RAW or name in RAW_CASES)
]
_FINISH = re.compile(
    rb'"finish_reason":["{]|"message_delta"|"response\.(completed|incomplete)"|\[DONE\]'
)
_CALL = re.compile(rb'"tool_calls":\[|"tool_use"|"function_call"')


def model_for(api, name):
    turn, options, fields = CASES[name]
    if api in RAW:
        turn = ScriptedReply(turn.content, piece=turn.piece)
    return Model(turn, **options), request_for(api, **fields)


def obstacles_in(lost, repair):
    """The reasons that could stop a stream of which the engine had sent this much."""
    found = set()
    for sent in lost:
        lines = sent[: max(sent.rfind(b"\n"), sent.rfind(b"\r")) + 1]
        if _FINISH.search(lines):
            found.add("finished")
        if _CALL.search(lines) and not repair:
            found.add("call_delivered")
    return found


async def check_cuts(api, name, repair, all_cuts):
    model, request = model_for(api, name)
    async with relay_before(model, repair) as relay:
        uncut = await stream_of(relay, api, request)
        expected = assembled(api, uncut, model.incremental)
        assert expected and not outcomes(relay)
        for cuts in all_cuts(len(uncut)):
            model.cuts, model.lost, before = list(cuts), [], Counter(outcomes(relay))
            stream = await stream_of(relay, api, request)
            got, counted = assembled(api, stream, model.incremental), outcomes(relay)
            counted = Counter(counted) - before
            context = [sent[-300:] for sent in model.lost], stream[-900:], counted
            if got is None:
                allowed = obstacles_in(model.lost, repair)
                if name == "leak" and not repair and b"DSML" in stream:
                    allowed.add("bad_text")
                assert counted.total() == 1 and set(counted) <= allowed, context
            else:
                # Repair can complete a turn whose usage was all that the cut took.
                lost_usage = repair and obstacles_in(model.lost, repair)
                assert got[0] == expected[0] and (lost_usage or got == expected), context
                assert set(counted) <= {"continued"}, context
        assert not relay.metric("inspection_errors_total")


def at_share(share):
    return lambda stream: int(share * len(stream))


def random_cuts(seed, count):
    random = Random(seed)
    shares = [[random.random() for _ in range(1 + index % 2)] for index in range(count)]
    return lambda _: [map(at_share, each) for each in shares]


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("repair", [False, True], ids=["observe", "repair"])
async def test_a_few_cuts(api, repair):
    for name in ("answer", "limit") if api in RAW else ("calls", "leak", "limit"):
        await check_cuts(api, name, repair, random_cuts(f"{api}{name}{repair}", 2))


@pytest.mark.slow
@pytest.mark.parametrize(("api", "name", "repair"), MATRIX)
async def test_many_cuts(api, name, repair):
    count = 6 if name == "fast_path" else 10
    await check_cuts(api, name, repair, random_cuts(f"many{api}{name}{repair}", count))


@pytest.mark.slow
@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("repair", [False, True], ids=["observe", "repair"])
async def test_cuts_at_the_line_ends_of_the_first_and_last_events(api, repair):
    def at_line_end(index):
        return lambda stream: [end.end() for end in re.finditer(rb"[\r\n]", stream)][index]

    await check_cuts(api, "crlf", repair, lambda _: [[at_line_end(i)] for i in range(-18, 18)])


@pytest.mark.slow
@pytest.mark.parametrize("api", PATHS)
async def test_the_paced_stream_takes_the_fast_path(api):
    model, request = model_for(api, "fast_path")
    model.pause, model.cuts = 0.01, [at_share(0.6)]
    async with relay_before(model) as relay:
        fast_events = relay.count_fast_events()
        turn, _ = assembled(api, await stream_of(relay, api, request))
    assert fast_events() and turn.content == STORY


@pytest.mark.slow
@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("repair", [False, True], ids=["observe", "repair"])
async def test_a_stream_that_real_sglang_began_is_continued(api, repair):
    captured = shared(f"captures/healthy/{api}.sse").read_bytes()
    expected, _ = assembled(api, captured)
    model = Model(ScriptedReply(expected.content, finish_reason="length", piece=2))
    own_stream = model._stream
    model._stream = lambda *arguments: captured if model.cuts else own_stream(*arguments)
    async with relay_before(model, repair) as relay:
        for size in range(0, len(captured), 131):
            model.cuts, model.lost = [lambda _, size=size: size], []
            stream = await stream_of(relay, api)
            if api == "generate" and "error" not in (last := events_of(stream)[-1]):
                assert last["text"] == expected.content  # The two count tokens differently.
            elif got := assembled(api, stream):
                assert got[0] == expected, size
            else:
                assert obstacles_in(model.lost, repair), size
