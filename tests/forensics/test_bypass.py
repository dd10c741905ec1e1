"""`replay` and `doctor` believe in a cache bypass only if the counts of cached tokens show it."""

from itertools import count

import pytest

from sglang_watchdog.common.rate import Rate
from sglang_watchdog.forensics.doctor.salt_check import check_salt
from sglang_watchdog.forensics.replay.conclusion import conclude
from sglang_watchdog.forensics.replay.plan import ReplayPlan
from sglang_watchdog.forensics.replay.sweep import run_sweep
from sglang_watchdog.forensics.trials.conditions import Condition
from sglang_watchdog.forensics.trials.load import apply_condition
from sglang_watchdog.forensics.trials.sender import Sent
from sglang_watchdog.forensics.trials.workload import CHAT_PATH, agent_workload
from sglang_watchdog.inspection.judge.judgement import Judgement
from sglang_watchdog.inspection.verdicts import Verdict
from sglang_watchdog.wire.deltas import Usage

URL = "http://engine"
CACHED, SALTED = Condition(URL), Condition(URL, cache=False)


class Replicas:
    """Stands in for a `Sender`. Replicas take turns, and every answer from a cache is bad."""

    def __init__(self, replicas=1, *, keeps_salt=True, hit=40, miss=None):
        self.replicas, self.keeps_salt, self.hit, self.miss = replicas, keeps_salt, hit, miss
        self.turns, self.warm = count(), set()

    async def send(self, upstream, path, request, *, salted=False, audited=False):
        replica, cached = next(self.turns) % self.replicas, False
        if not (salted and self.keeps_salt):
            cached = replica in self.warm
            self.warm.add(replica)
        usage = Usage(50, self.hit if cached else self.miss)
        return Sent(Judgement(Verdict.LEAK if cached else Verdict.CLEAN, usage=usage))


async def replay(sender, *conditions):
    plan, workload = ReplayPlan(conditions, 20), agent_workload("m", 8)
    result = await run_sweep(sender, workload, plan, lambda: None, None)
    return result.to_json(0.01)


@pytest.mark.parametrize("miss", [0, None])
async def test_a_confirmed_bypass_can_blame_the_cache(miss):
    found = await replay(Replicas(miss=miss), CACHED, SALTED)
    assert [each["bypass"] for each in found["conditions"]] == [None, "confirmed"]
    assert (found["factors"], found["warnings"]) == (["cache"], [])


@pytest.mark.parametrize(
    ("engine", "bypass", "warning"),
    [
        (
            {"keeps_salt": False},
            "contradicted",
            "of 20 salted requests to http://engine had ca",
        ),
        ({"hit": None}, "unknown", "--enable-cache-report"),
    ],
)
async def test_any_other_bypass_neither_blames_the_cache_nor_clears_it(engine, bypass, warning):
    found = await replay(Replicas(**engine), CACHED, SALTED)
    assert (found["conditions"][1]["bypass"], found["factors"]) == (bypass, [])
    assert warning in found["warnings"][0]
    assert "not ruled out" in found["sentence"] and "suspect" not in found["sentence"]


@pytest.mark.parametrize(("hit", "bypass"), [(40, "confirmed"), (None, "unknown")])
async def test_a_replay_of_only_salted_requests_finds_out_whether_the_engine_counts(hit, bypass):
    assert (await replay(Replicas(hit=hit), SALTED))["conditions"][0]["bypass"] == bypass


async def test_a_cache_that_was_never_hit_is_not_tested():
    found = await replay(Replicas(hit=0, miss=0), CACHED, SALTED)
    assert found["not_tested"]["cache"] == "no response had cached tokens"
    assert not found["factors"] and not found["cleared"]


def test_another_factor_is_still_found_but_does_not_clear_the_cache():
    rates = {
        Condition(URL, load, cache): Rate(30 if load > 1 else 0, 100)
        for load in (1, 80)
        for cache in (True, False)
    }
    found = conclude([rates], [condition for condition in rates if not condition.cache])
    assert found.sentence.startswith("Only under load") and "not ruled out" in found.sentence


def test_a_replayed_stream_asks_for_its_usage():
    request = {"stream": True, "stream_options": {"other": 1}}
    sent = apply_condition(CACHED, request, CHAT_PATH)
    assert sent["stream_options"] == {"other": 1, "include_usage": True}
    assert apply_condition(CACHED, request, "/generate") == request


@pytest.mark.parametrize(
    ("engine", "level", "fix"),
    [
        ({}, "ok", ""),
        ({"replicas": 8}, "ok", ""),
        ({"keeps_salt": False}, "warning", "relay"),
        ({"keeps_salt": False, "replicas": 8}, "warning", "relay"),
        ({"hit": None}, "warning", "--enable-cache-report"),
        ({"hit": 0, "miss": 0}, "skipped", ""),
    ],
)
async def test_doctor_finds_out_whether_a_salt_arrives(engine, level, fix):
    check = await check_salt(Replicas(**engine), URL, "m")
    assert check.level == level and fix in check.fix
