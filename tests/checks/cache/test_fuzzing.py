"""Seeded damage to the engine's answers to probes, and to the statistics that `degraded` reads."""

import contextlib
import json
import math
from random import Random

from sglang_watchdog.checks.cache.request import CannotProbe, NoAnswer, read_scores
from sglang_watchdog.checks.cache.scores import Noise, compare
from sglang_watchdog.checks.cache.target import cache_layout
from sglang_watchdog.engine.loads import parse_loads
from support.fuzzing import damaged, misshapen

ANSWER = {
    "meta_info": {
        "prompt_tokens": 330,
        "completion_tokens": 2,
        "cached_tokens": 256,
        "cached_tokens_details": {"host": 256, "storage": 0},
        "input_token_logprobs": [[None, 1, None], [-0.1, 2, None], [-3.5, 3, None]],
        "output_token_logprobs": [[-0.1, 4, None], [-0.2, 5, None]],
        "dp_rank": 1,
        "weight_version": "default",
        "finish_reason": {"type": "length"},
    }
}
LOAD = {
    "dp_rank": 0,
    "timestamp": 1.0,
    "num_running_reqs": 2,
    "num_used_tokens": 100,
    "decode_moments": [10, 20, 5000, 0, 0, 20],
}


def test_a_broken_answer_to_a_probe_is_compared_or_refused():
    rng, data = Random(0), json.dumps(ANSWER).encode()
    valid, noise = read_scores(data), Noise()
    for _ in range(1000):
        for body in json.dumps(misshapen(ANSWER, rng)).encode(), damaged(data, rng):
            with contextlib.suppress(CannotProbe, NoAnswer):
                scores = read_scores(body)
                for found in filter(None, (compare(valid, scores), compare(scores, valid))):
                    noise.learn(found.distance)
                    assert math.isfinite(noise.tolerance) and math.isfinite(found.margin)


def test_broken_arguments_give_a_usable_cache_layout():
    rng = Random(0)
    valid = {"page_size": 64, "disable_radix_cache": False, "enable_hierarchical_cache": True}
    assert all(cache_layout(misshapen(valid, rng)).page_size >= 1 for _ in range(200))


def test_broken_statistics_give_only_finite_figures():
    rng = Random(0)
    for _ in range(1000):
        for load in parse_loads(misshapen({"loads": [LOAD]}, rng)).values():
            assert all(map(math.isfinite, (*load.steps, load.used_tokens)))
