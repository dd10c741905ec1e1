"""Where `replay` spends its requests, and how often its whole logic is wrong."""

from random import Random

import pytest
from bench.replay import CAUSES, DEFAULT_PLAN, measure, simulate

from sglang_watchdog.common.errors import UserError
from sglang_watchdog.common.rate import Rate
from sglang_watchdog.forensics.replay.conclusion import conclude, totals
from sglang_watchdog.forensics.replay.plan import ReplayPlan, next_round


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.15, 1.0])
@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_named_and_no_other(cause, share):
    grades, _ = measure(CAUSES[cause], share, 50)
    assert grades["wrong"] <= 1 and grades["right"] >= 47


def test_once_a_rank_is_found_the_requests_go_to_it():
    found, rounds = simulate(CAUSES["one rank"], 0.15, Random(1))
    assert {condition.rank for condition in rounds[-1]} == {2}
    assert len(found.cleared) == 3


@pytest.mark.parametrize("share", [0, 1])
def test_a_plain_case_stops_early(share):
    assert max(measure({}, share, 1)[1]) <= 608


@pytest.mark.parametrize("bound", [96, 200, 305, 700, 2000])
def test_the_bound_holds_and_every_batch_reaches_its_load(bound):
    plan = ReplayPlan(DEFAULT_PLAN.conditions, max_requests=bound)
    _, rounds = simulate({}, 0.01, Random(1), plan)
    assert bound - 96 < sum(rate.total for rate in totals(rounds).values()) <= bound
    for counted in rounds:
        loaded = [rate.total for c, rate in counted.items() if c.concurrency == 80]
        assert sum(loaded) >= 80 or not loaded


def test_a_bound_that_cannot_reach_the_load_is_refused():
    with pytest.raises(UserError, match="too few for 32 conditions and a concurrency of 80"):
        ReplayPlan(DEFAULT_PLAN.conditions, max_requests=95)


def test_a_rank_that_does_not_answer_gets_no_second_round():
    rounds = [{c: Rate() if c.rank == 1 else Rate(0, 5) for c in DEFAULT_PLAN.conditions}]
    assert {c.rank for c in next_round(DEFAULT_PLAN, rounds, conclude(rounds))} == {0, 2, 3}
