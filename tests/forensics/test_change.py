from random import Random

import pytest

from sglang_watchdog.common.rate import Rate
from sglang_watchdog.forensics.compare.change import ChangeOutcome, decide, judge_change
from support.traffic_rows import traffic

CLAIMS = (ChangeOutcome.BETTER, ChangeOutcome.WORSE)


def draw(random, share, total):
    return Rate(sum(random.random() < share for _ in range(total)), total)


@pytest.mark.parametrize("share", [0.01, 0.15, 0.5])
@pytest.mark.parametrize("sizes", [(20, 20), (300, 300), (1000, 40)])
def test_equal_rates_are_called_different_in_at_most_one_trial_in_twenty(share, sizes):
    random = Random(1)
    outcomes = [decide(*(draw(random, share, size) for size in sizes)) for _ in range(400)]
    assert sum(outcome in CLAIMS for outcome in outcomes) <= 20


def test_false_claims_stay_rare_when_an_operator_asks_ten_times_as_the_data_grows():
    random, fooled = Random(2), 0
    for _ in range(400):
        before, after, outcomes = draw(random, 0.15, 1000), Rate(), []
        for _ in range(10):
            after += draw(random, 0.15, 100)
            outcomes.append(decide(before, after))
        fooled += any(outcome in CLAIMS for outcome in outcomes)
    assert fooled <= 20


def test_false_claims_stay_rare_when_whole_conversations_go_bad_together():
    random = Random(3)
    (row,) = traffic(random, 1, 0)

    def side():
        verdicts = ["leak" if random.random() < 0.15 else "clean" for _ in range(40)]
        turns = [row._replace(conversation=n, verdict=v) for n, v in enumerate(verdicts)]
        return turns * 10

    assert sum(judge_change(side(), side()).outcome in CLAIMS for _ in range(200)) <= 10


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ((45, 300), (0, 60), ChangeOutcome.BETTER),
        ((3, 300), (30, 200), ChangeOutcome.WORSE),
        ((60, 400), (57, 400), ChangeOutcome.NO_BETTER),
        ((0, 200), (0, 200), ChangeOutcome.NO_BETTER),
        ((45, 300), (0, 10), ChangeOutcome.NOT_ENOUGH_DATA),
        ((45, 300), (2, 15), ChangeOutcome.NOT_ENOUGH_DATA),
        ((0, 3), (0, 2), ChangeOutcome.NOT_ENOUGH_DATA),
        ((0, 8), (5, 8), ChangeOutcome.NOT_ENOUGH_DATA),
        ((10, 100), (22, 100), ChangeOutcome.NOT_ENOUGH_DATA),
        ((45, 300), (0, 0), ChangeOutcome.NOT_ENOUGH_DATA),
    ],
)
def test_outcomes(before, after, outcome):
    assert decide(Rate(*before), Rate(*after)) is outcome


def test_the_responses_that_it_asks_for_do_settle_it():
    random = Random(4)
    before = traffic(random, 300, 0.15, concurrency=70)
    early = judge_change(before, traffic(random, 10, 0, concurrency=70))
    assert early.outcome is ChangeOutcome.NOT_ENOUGH_DATA
    assert f"about {early.more_needed} more" in early.sentence
    assert 10 <= early.more_needed <= 50
    later = traffic(random, 10 + early.more_needed, 0, concurrency=70)
    assert judge_change(before, later).outcome is ChangeOutcome.BETTER


def test_it_says_when_more_data_cannot_help():
    before = traffic(Random(5), 8, 0, concurrency=1)
    before[0] = before[0]._replace(verdict="leak")
    change = judge_change(before, traffic(Random(6), 400, 0.1, concurrency=1))
    assert (change.outcome, change.more_needed) == (ChangeOutcome.NOT_ENOUGH_DATA, None)
    assert "the 8 responses from before the change are too few" in change.sentence


def under_load(row):
    return 0.15 if row.concurrency > 60 else 0


def test_a_quiet_night_is_not_taken_for_a_fix():
    random = Random(7)
    change = judge_change(
        traffic(random, 500, under_load, concurrency=75),
        traffic(random, 500, under_load, concurrency=5),
    )
    assert change.outcome is ChangeOutcome.NOT_ENOUGH_DATA
    assert change.warnings[0].startswith("The load differs: concurrency was 75 before, 5 after.")
    assert "at a concurrency of 75" in change.sentence


def test_when_the_load_differs_only_responses_at_matching_load_decide():
    random = Random(8)
    before = traffic(random, 1000, under_load, concurrency=75)
    useless = judge_change(before, traffic(random, 3000, under_load))
    fixed = judge_change(before, traffic(random, 3000, 0))
    assert useless.load_differs and fixed.load_differs
    assert (useless.outcome, fixed.outcome) == (ChangeOutcome.NO_BETTER, ChangeOutcome.BETTER)


def test_the_load_differs_when_only_its_peaks_do():
    random = Random(10)
    steady = traffic(random, 100, 0, concurrency=20)
    bursty = traffic(random, 80, 0, concurrency=5) + traffic(random, 20, 0, concurrency=80)
    assert judge_change(steady, bursty).load_differs
    assert not judge_change(steady, steady).load_differs


def test_it_warns_when_the_requests_changed():
    random = Random(9)
    before = traffic(random, 200, 0.2, concurrency=1, tools=10, rounds=15)
    after = traffic(random, 200, 0, concurrency=1, tools=0, rounds=None)
    assert judge_change(before, after).warnings == (
        "The traffic differs: 100% of requests had tools before, 0% after.",
        "The traffic differs: requests had 15 rounds on average before, 0 after.",
    )
