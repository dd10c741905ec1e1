"""Probes against SGLang's own radix cache and top-k, as DeepSeek V4 sets them up."""

import json
import os
import subprocess
from pathlib import Path
from random import Random

import pytest

from sglang_watchdog.checks.cache.reads import Source
from sglang_watchdog.checks.cache.scores import Scores
from sglang_watchdog.checks.cache.target import cache_layout
from sglang_watchdog.checks.cache.tester import CacheTester
from sglang_watchdog.simulator.reply import token_id
from sglang_watchdog.simulator.scoring import words_of
from support.real_engine import HOME, SCRIPTS

pytestmark = pytest.mark.tools
V4 = {"architectures": ["DeepseekV4ForCausalLM"], "page_size": 256}


@pytest.fixture(scope="module")
def sglang():
    if not (HOME / "installed").exists():
        pytest.skip("needs the CPU build of SGLang")
    command = [HOME / "venv/bin/python", Path(__file__).with_name("sglang_parts.py")]
    own = {"PYTHONPATH": str(SCRIPTS / "shim"), "PYTHONPYCACHEPREFIX": str(HOME / "pycache")}
    own |= {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | own, **pipes) as process:

        def call(*words):
            print(json.dumps(words), file=process.stdin, flush=True)
            return json.loads(next(line for line in process.stdout if line.startswith("="))[1:])

        yield call


@pytest.mark.parametrize(("eagle", "replayed"), [(False, 0), (True, 0), (False, 128), (True, 128)])
async def test_probes_hit_the_cache_and_some_use_the_indexer_s(sglang, eagle, replayed):
    """EAGLE is how V4 runs MTP. V4.1 never matches the last 128 tokens of a prompt."""
    hits, reads = set(), []

    async def send(request):
        tokens = list(map(token_id, words_of(request.text)))
        limit = min(request.scored_from, len(tokens) - replayed)
        hits.add(cached := sglang("match", tokens, limit, request.salt, eagle))
        return Scores(tuple((t, -0.1) for t in tokens[request.scored_from + 1 :]), (), cached)

    tester = CacheTester(send, cache_layout(V4), [None], lambda: 10.0 * len(reads), Random(0))
    for _ in range(60):
        reads += await tester.run_round(10)
    assert {read.source for read in reads} == {Source.DEVICE, Source.UNCACHED}
    assert hits == {0, 256, 8192}
    assert [sglang("indexer_matters", tokens) for tokens in (2048, 8192)] == [False, True]
