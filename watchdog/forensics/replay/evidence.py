"""Weighs whether the bad rate differs between the levels of one factor.

Responses are compared only within a stratum: those of one round whose conditions agree in every
other factor. If the factor does not matter, each bad response of a stratum falls on a level in
proportion to that level's responses. The evidence is a likelihood ratio against that (an e-value).
The chance that it ever reaches 1 / risk is at most the risk, so it may be read after every round,
and the next round may depend on it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.rate import Rate
from ..rates import pooled
from ..trials.conditions import Condition, Factor

Round = Mapping[Condition, Rate]
_Stratum = dict[Any, Rate]

RISK = 0.01
"""The chance of blaming any factor that does not matter, and of clearing one that does."""
CLEARED_RATIO = 4
"""A factor is cleared once no level can be this many times as bad as the rest, or as good."""
_RATIOS = (2.5, 8.0, 1000.0)
"""A mild, a strong and a total effect. The evidence for the three is averaged."""


@dataclass(frozen=True, slots=True)
class Effect:
    """What the rounds show of one factor."""

    factor: Factor
    rates: dict[Any, Rate]
    """For each level that had an answer."""
    worse: tuple[Any, ...]
    """The levels that were shown to be worse than others."""
    settled: bool
    """More requests are not expected to change `worse`."""

    @property
    def better(self) -> list[Any]:
        return [level for level in self.rates if level not in self.worse]


def weigh(rounds: Sequence[Round], factor: Factor, factors: int) -> Effect:
    """`factors` is how many factors are weighed in all, since they share the risk."""
    strata: dict[object, _Stratum] = {}
    rates: dict[Any, Rate] = {}
    others = [other for other in Factor if other is not factor]
    for number, counted in enumerate(rounds):
        for condition, rate in counted.items():
            if rate.total:
                key = (number, *(getattr(condition, other) for other in others))
                level = getattr(condition, factor)
                strata.setdefault(key, {})[level] = rate
                rates[level] = rates.get(level, Rate()) + rate
    if len(rates) < 2:
        return Effect(factor, rates, (), settled=False)
    telling = [s for s in strata.values() if any(rate.bad for rate in s.values())]
    worse = tuple(level for level in rates if _is_worse(telling, level, rates, RISK / factors))
    rest = [level for level in rates if level not in worse]
    if worse and (len(rest) < 2 or not any(rates[level].bad for level in rest)):
        return Effect(factor, rates, worse, settled=True)
    return Effect(factor, rates, worse, all(_is_like(telling, level, rest) for level in rest))


def _is_worse(
    strata: Sequence[_Stratum], level: Any, rates: Mapping[Any, Rate], risk: float
) -> bool:
    """Compare with all other levels, which finds one bad rank soonest, and with the best one."""
    others = [other for other in rates if other != level]
    risk /= len(rates)
    if len(others) == 1:
        return _evidence(_shares(strata, level, others)) * risk >= 1
    best = min(others, key=lambda other: rates[other].share)
    against_all = _evidence(_shares(strata, level, others))
    against_best = _evidence(_shares(strata, level, [best])) / len(others)
    return (against_all + against_best) / 2 * risk >= 1


def _is_like(strata: Sequence[_Stratum], level: Any, levels: Collection[Any]) -> bool:
    shares = _shares(strata, level, [other for other in levels if other != level])
    ratios = (CLEARED_RATIO, 1 / CLEARED_RATIO)
    return all(_log_likelihood_ratio(shares, ratio) <= math.log(RISK) for ratio in ratios)


def _shares(
    strata: Sequence[_Stratum], level: Any, others: Collection[Any]
) -> list[tuple[int, int, float]]:
    """For each stratum: the level's bad responses, both sides', and its share of the responses."""
    found = []
    for stratum in strata:
        if own := stratum.get(level):
            both = own + pooled(stratum[other] for other in others if other in stratum)
            found.append((own.bad, both.bad, own.total / both.total))
    return found


def _evidence(shares: Sequence[tuple[int, int, float]]) -> float:
    logs = (_log_likelihood_ratio(shares, ratio) for ratio in _RATIOS)
    return sum(math.exp(min(log, 100)) for log in logs) / len(_RATIOS)


def _log_likelihood_ratio(shares: Sequence[tuple[int, int, float]], ratio: float) -> float:
    """How much better the counts fit a level that is `ratio` times as bad than an equal one."""
    return sum(
        own * math.log(ratio) - both * math.log(1 - share + share * ratio)
        for own, both, share in shares
    )
