"""The token bucket behind the pacing of cancellations, moves and cache probes."""

from sglang_watchdog.common.token_bucket import TokenBucket


def test_it_saves_up_no_more_than_its_capacity():
    bucket = TokenBucket(0, now=0)
    bucket.refill(1, rate=2, capacity=5)
    assert bucket.tokens == 2
    bucket.refill(100, rate=2, capacity=5)
    assert bucket.tokens == 5


def test_a_debt_is_paid_first_at_the_rate_of_the_refill():
    bucket = TokenBucket(1, now=0)
    bucket.take(11)
    bucket.refill(4, rate=2, capacity=5)
    assert bucket.tokens == -2
    bucket.refill(5, rate=3, capacity=5)
    assert bucket.tokens == 1
