"""The tester and the verdict together, on an engine with a clock of its own."""

from collections import Counter

import pytest

from sglang_watchdog.checks.cache.reads import Fault, Source, tally
from sglang_watchdog.checks.cache.scores import NOT_A_NUMBER
from sglang_watchdog.checks.cache.target import CacheLayout
from support.scoring_engine import Rig, ScoringEngine

HOUR = 3600


def sometimes(engine, share, where=lambda source, rank: source is not Source.UNCACHED):
    engine.stale = lambda source, rank: where(source, rank) and engine.random.random() < share


@pytest.mark.parametrize("seed", range(5))
def test_a_stale_cache_is_found_within_ten_minutes_and_resolves_when_it_is_gone(seed):
    rig = Rig(engine := ScoringEngine(seed))
    sometimes(engine, 0.15)
    found = rig.until_paged(600)
    assert (found.fault, found.tiers, found.tally.uncached_wrong) == (Fault.CACHE, ("device",), 0)
    assert rig.run(HOUR) and rig.pages == 1
    sometimes(engine, 0)
    assert rig.run(60) and not rig.run(HOUR / 2)


def test_a_fault_of_one_tier_on_one_rank_is_placed_there():
    rig = Rig(engine := ScoringEngine(), ranks=range(4))
    engine.host_after, engine.evicted_after = 200, 1000
    sometimes(engine, 0.15, lambda source, rank: (source, rank) == (Source.HOST, 2))
    assert "uncached, all from the host tier, on DP rank 2." in rig.until_paged(HOUR).summary
    engine.host_after = 1e9
    assert rig.run(HOUR / 2), "correct reads from the device say nothing of the host"


def test_most_reads_of_ageing_probes_reach_the_host_whatever_its_age():
    for age in 40, 900:
        rig = Rig(engine := ScoringEngine())
        engine.host_after, engine.evicted_after = age, 6 * age
        rig.run(3 * HOUR)
        sources = Counter(read.source for read in rig.reads)
        assert sources[Source.HOST] > max(20, sources[Source.MISSED])


def test_a_transfer_that_is_always_torn_is_found_although_no_decode_was_ever_right():
    rig = Rig(engine := ScoringEngine(), paired=True)
    engine.torn = lambda: True
    assert rig.until_paged(HOUR).fault is Fault.TRANSFER


def test_a_fault_that_also_hits_uncached_reads_is_not_blamed_on_the_cache():
    rig = Rig(engine := ScoringEngine())
    sometimes(engine, 0.2, lambda *_: True)
    assert rig.run(HOUR).fault is Fault.COMPUTATION


@pytest.mark.parametrize("announced", [True, False])
def test_new_weights_are_no_fault(announced):
    rig = Rig(engine := ScoringEngine())
    for version in range(20):
        engine.weights, engine.weight_version = version, str(version) if announced else None
        rig.run(200)
    assert rig.wrong == 0 and rig.total > 200


def test_reads_that_miss_the_cache_or_cannot_bypass_it_prove_nothing():
    rig = Rig(engine := ScoringEngine())
    engine.evicted_after = 0
    rig.run(HOUR)
    assert tally(rig.reads).cached == 0 and tally(rig.reads).inconclusive > 200
    rig = Rig(engine := ScoringEngine())
    engine.keeps_salt = False
    sometimes(engine, 0.15)
    assert not rig.run(HOUR) and tally(rig.reads).uncached == 0
    assert any(read.source is Source.UNBYPASSED for read in rig.reads)


def test_an_engine_without_a_cache_gets_only_uncached_reads():
    rig = Rig(ScoringEngine(), layout=CacheLayout((), ageing_probes=0))
    rig.run(600)
    assert {read.source for read in rig.reads} == {Source.UNCACHED}


@pytest.mark.parametrize("divergence", [0.02, 0.1])
def test_noise_is_learned_and_hides_no_fault(divergence):
    rig = Rig(engine := ScoringEngine(1, divergence))
    rig.run(4 * HOUR)
    assert rig.pages == 0 and divergence / 4 < rig.tester.noise.level < divergence
    sometimes(engine, 0.15)
    assert rig.until_paged(HOUR / 2)


@pytest.mark.parametrize(("logprob", "fault"), [(NOT_A_NUMBER, "computation"), (-11.0, "cache")])
def test_an_engine_that_breaks_altogether_does_not_pass_for_correct(logprob, fault):
    rig = Rig(engine := ScoringEngine())
    sometimes(engine, 0.5)
    assert rig.until_paged(600)
    engine.every_logprob = logprob
    assert rig.run(HOUR).fault == fault and rig.pages == 1
