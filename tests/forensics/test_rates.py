from math import comb

import pytest

from sglang_watchdog.common.rate import Rate, percent
from sglang_watchdog.forensics.rates import p_value


@pytest.mark.parametrize(
    ("first", "second"),
    [((9, 60), (0, 60)), ((3, 4), (1, 4)), ((40, 300), (5, 90)), ((5, 5), (0, 1))],
)
def test_p_value_is_twice_the_hypergeometric_tail(first, second):
    marked, everyone = first[0] + second[0], first[1] + second[1]
    ways = sum(
        comb(marked, hits) * comb(everyone - marked, first[1] - hits)
        for hits in range(first[0], first[1] + 1)
    )
    expected = 2 * ways / comb(everyone, first[1])
    assert p_value(Rate(*first), Rate(*second)) == pytest.approx(expected)
    assert p_value(Rate(*second), Rate(*first)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "sides",
    [((0, 0), (0, 0)), ((0, 9), (0, 0)), ((9, 9), (0, 0)), ((5, 5), (7, 7)), ((1, 2), (2, 4))],
)
def test_empty_or_equal_sides_prove_nothing(sides):
    assert p_value(Rate(*sides[0]), Rate(*sides[1])) == 1


def test_a_huge_difference_does_not_overflow():
    assert p_value(Rate(150_000, 1_000_000), Rate(0, 1_000_000)) == 0


def test_responses_that_fail_together_count_as_one():
    together = Rate.of_clusters([(10, 10)] * 3 + [(0, 10)] * 17)
    assert (together.bad, together.total) == (30, 200)
    assert together.clustering == pytest.approx(10, rel=0.1)
    assert together.interval[1] > Rate(30, 200).interval[1] + 0.1
    assert p_value(together, Rate(0, 200)) > 0.05 > p_value(Rate(30, 200), Rate(0, 200))


def test_a_pool_keeps_the_larger_clustering():
    assert Rate(1, 10, clustering=3) + Rate(2, 20) == Rate(3, 30, clustering=3)


def test_one_request_sent_many_times_is_not_discounted():
    assert Rate.of_clusters([(30, 30), (0, 170)]).clustering == 1


@pytest.mark.parametrize(
    ("share", "text"),
    [
        (0, "0%"),
        (0.000001, "<0.001%"),
        (0.00012, "0.012%"),
        (0.034, "3.4%"),
        (0.0996, "10%"),
        (0.999, ">99%"),
        (1, "100%"),
    ],
)
def test_percent_never_rounds_to_none_or_all(share, text):
    assert percent(share) == text
