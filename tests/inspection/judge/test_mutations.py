"""A real engine's replies, each with one value replaced by another kind of value."""

import contextlib
import copy
import json
import random

import pytest

from sglang_watchdog.api import inspect_response
from sglang_watchdog.relay.repair.selection import make_repairer
from sglang_watchdog.wire.routes import ApiFormat
from support.cases import judge_for
from support.clients import WITH_TOOLS, block, dsml
from support.fuzzing import places
from support.judging import DONE
from support.shared import shared

LEAK = block(dsml("read", path="a"))
JUNK = [None, -1, 1.5, True, "", "x", LEAK, "\ud800", [], [None], [{}], {}, {"a": 1}, 10**30]


def mutated(document, rng):
    document = copy.deepcopy(document)
    found = list(places(document))
    if texts := [(at, key) for at, key in found if key in ("content", "text", "delta")]:
        at, key = rng.choice(texts)
        at[key] = LEAK if isinstance(at[key], str) else at[key]
    at, key = rng.choice(found)
    if rng.random() < 0.2:
        del at[key]
    else:
        at[key] = copy.deepcopy(rng.choice(JUNK))
    return document


@pytest.mark.slow
@pytest.mark.parametrize("api", ApiFormat)
@pytest.mark.parametrize("suffix", ["json", "sse"])
def test_a_reply_of_the_wrong_shape_gets_a_verdict_or_a_reason_and_never_raises(api, suffix):
    text, rng = shared(f"captures/healthy/{api}.{suffix}").read_text(), random.Random(0)
    events = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]
    kind = "text/event-stream" if events else "application/json"
    judge = judge_for()
    for trial in range(400):
        request = json.dumps(WITH_TOOLS if trial % 4 else mutated(WITH_TOOLS, rng)).encode()
        reply = mutated(events or json.loads(text), rng)
        frames = [json.dumps(each).encode() for each in (reply if events else [reply])]
        frames = [b"data: %b\n\n" % frame for frame in frames] + [DONE] if events else frames
        observer, repairer = (
            judge.observer(api, request, kind),
            make_repairer(judge, api, request, kind),
        )
        for frame in frames:
            observer.feed(frame)
            repairer.feed(frame)
        repairer.end(complete=True)
        repairer.ending()
        for judgement in (observer.finish(complete=True), repairer.judgement):
            assert (judgement.verdict is None) != (judgement.skipped is None)
        with contextlib.suppress(ValueError):
            inspect_response(b"".join(frames), request)
