"""Pools bad rates, and tests whether two of them differ."""

import math
from collections.abc import Iterable
from typing import TypeVar

from ..common import statistics
from ..common.rate import Rate

Z95 = 1.959964
_Key = TypeVar("_Key")


def pooled(rates: Iterable[Rate]) -> Rate:
    return sum(rates, Rate())


def pooled_by(rates: Iterable[tuple[_Key, Rate]]) -> dict[_Key, Rate]:
    """Pool the rates that have the same key."""
    found: dict[_Key, Rate] = {}
    for key, rate in rates:
        found[key] = found.get(key, Rate()) + rate
    return found


def p_value(first: Rate, second: Rate) -> float:
    """Fisher's exact test, two-sided, after dividing the counts by the design effect.

    If the true rates are equal, the result is at most x with a probability of at most x.
    """
    # A side without a bad response cannot show its clustering, so both take the larger one.
    clustering = max(first.clustering, second.clustering)
    high, low = sorted((first, second), key=lambda rate: rate.share, reverse=True)
    counts = (high.bad, high.total, low.bad, low.total)
    return statistics.fisher_p_value(*(round(count / clustering) for count in counts))


def contrast(first: Rate, second: Rate) -> float:
    """The log-likelihood gained by giving each side its own rate. For ranking, not for testing."""
    return _log_likelihood(first) + _log_likelihood(second) - _log_likelihood(first + second)


def _log_likelihood(rate: Rate) -> float:
    return sum(n * math.log(n / rate.total) for n in (rate.bad, rate.total - rate.bad) if n)


def ratio_floor(before: Rate, after: Rate) -> float:
    """The lower end of the 95% interval of after / before (Katz's method, adding 0.5 to counts)."""
    clustering = max(before.clustering, after.clustering)
    variance = sum(1 / (side.bad + 0.5) - 1 / (side.total + 0.5) for side in (before, after))
    ratio = (after.bad / after.total) / ((before.bad + 0.5) / (before.total + 0.5))
    return ratio * math.exp(-Z95 * math.sqrt(variance * clustering))
