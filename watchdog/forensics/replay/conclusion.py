"""Turns the bad rates of a replay into what they show, and what they leave open."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from ...common.rate import Rate, percent
from ..phrases import capitalized, listed
from ..rates import pooled, pooled_by
from ..trials.conditions import Condition, Factor, levels_of, varied_in
from .evidence import Effect, Round, weigh

_CACHE_UNTESTED = "The KV cache is not ruled out, since its bypass was not confirmed."
_ONE_LEVEL = "it had only one setting"


class ReplayOutcome(StrEnum):
    NO_ANSWERS = "no_answers"
    NOT_REPRODUCED = "not_reproduced"
    REPRODUCED = "reproduced"
    CAUSE_FOUND = "cause_found"


@dataclass(frozen=True, slots=True)
class Conclusion:
    outcome: ReplayOutcome
    sentence: str
    effects: tuple[Effect, ...] = ()
    """Those of the factors that the bad rate was shown to depend on."""
    cleared: tuple[Factor, ...] = ()
    """Their levels were shown to be alike."""
    undecided: tuple[Factor, ...] = ()
    """They were varied, but there were too few bad responses to say all that matters."""
    untested: dict[Factor, str] = field(default_factory=dict)
    """Why a factor, or some of its levels, could not be compared."""

    def points_to(self, condition: Condition, but_for: Factor | None = None) -> bool:
        """Whether the condition is on the worse side of every effect."""
        effects = (effect for effect in self.effects if effect.factor is not but_for)
        return all(getattr(condition, effect.factor) in effect.worse for effect in effects)


def conclude(
    rounds: Sequence[Round],
    unproven: Collection[Condition] = (),
    left_out: Mapping[Factor, str] = {},
) -> Conclusion:
    """`unproven` are the conditions that may not have used or bypassed the cache as meant.

    They say nothing about the cache. `left_out` says why the plan does not cover a factor.
    """
    rates = totals(rounds)
    overall = pooled(rates.values())
    if not overall.total:
        sentence = "No request was answered, so nothing was learned."
        return Conclusion(ReplayOutcome.NO_ANSWERS, sentence)
    varied = varied_in(rates)
    proven = [{c: rate for c, rate in each.items() if c not in unproven} for each in rounds]
    weighed = {f: weigh(proven if f is Factor.CACHE else rounds, f, len(varied)) for f in varied}
    untested = _untested(rates, weighed, unproven) | dict(left_out)
    if not overall.bad:
        sentence = _not_reproduced(rates, overall)
        return Conclusion(ReplayOutcome.NOT_REPRODUCED, sentence, untested=untested)

    compared = {factor: found for factor, found in weighed.items() if len(found.rates) > 1}
    effects = tuple(found for found in compared.values() if found.worse)
    cleared = tuple(f for f, found in compared.items() if found.settled and not found.worse)
    undecided = tuple(factor for factor, found in compared.items() if not found.settled)
    if effects:
        where = " and ".join(map(_where, effects))
        sentence = f"{capitalized(where)}: suspect {_suspect(effects)}."
    elif undecided:
        sentence = f"Bad in {overall}, too few to tell whether {nouns(undecided, 'or')} matters."
    elif untested:
        sentence = f"Bad in {overall}. The cause may lie in what was not tested."
    else:
        sentence = (
            f"Bad under every condition, {overall} in all: suspect what they share, which is "
            "the parser, the chat template, the model, the engine's build and the prompt."
        )
    if any(not condition.cache for condition in unproven) and Factor.CACHE not in compared:
        sentence += f" {_CACHE_UNTESTED}"
    outcome = ReplayOutcome.CAUSE_FOUND if effects else ReplayOutcome.REPRODUCED
    return Conclusion(outcome, sentence, effects, cleared, undecided, untested)


def totals(rounds: Iterable[Round]) -> dict[Condition, Rate]:
    return pooled_by(pair for counted in rounds for pair in counted.items())


def by_level(rates: Round) -> dict[tuple[Factor, Any], Rate]:
    return pooled_by((level, rate) for c, rate in rates.items() for level in c.levels)


def nouns(factors: Iterable[Factor], joint: str) -> str:
    return listed((factor.noun for factor in factors), joint)


def _untested(
    rates: Round, weighed: Mapping[Factor, Effect], unproven: Collection[Condition]
) -> dict[Factor, str]:
    """Why factors could not be compared. One rank or one engine may be all that there is."""
    always = (Factor.CONCURRENCY, Factor.CACHE, Factor.TEMPERATURE)
    found = {factor: _ONE_LEVEL for factor in always if factor not in weighed}
    if Factor.CACHE in weighed and len(weighed[Factor.CACHE].rates) < 2:
        if any(not condition.cache for condition in unproven):
            found[Factor.CACHE] = "its bypass was not confirmed"
        else:
            found[Factor.CACHE] = "no response had cached tokens"
    for factor in weighed:
        answered = levels_of((c for c, rate in rates.items() if rate.total), factor)
        if silent := [level for level in levels_of(rates, factor) if level not in answered]:
            labels = ", ".join(map(factor.label, silent))
            found[factor] = f"no request was answered with {factor} {labels}"
    return found


def _not_reproduced(rates: Round, overall: Rate) -> str:
    ceiling = max(rate.interval[1] for rate in by_level(rates).values() if rate.total)
    sentence = f"No bad response in {overall.total:,}: the rate is below "
    sentence += percent(overall.interval[1])
    if ceiling > overall.interval[1]:
        sentence += f" in all, and below {percent(ceiling)} at each setting"
    return f"{sentence}."


def _where(effect: Effect) -> str:
    degree = "more often" if any(effect.rates[level].bad for level in effect.better) else "only"
    labels = ", ".join(map(effect.factor.label, effect.worse))
    match effect.factor:
        case Factor.CONCURRENCY if _heavier(effect):
            return f"{degree} under load"
        case Factor.CONCURRENCY:
            return f"{degree} at the lower concurrency of {labels}"
        case Factor.CACHE:
            return f"{degree} {'with' if True in effect.worse else 'without'} the cache"
        case Factor.TEMPERATURE if effect.worse == (None,):
            return f"{degree} at the default temperature"
        case Factor.TEMPERATURE:
            return f"{degree} at temperature {labels}"
        case Factor.UPSTREAM:
            return f"{degree} on {labels}"
    return f"{degree} on {'ranks' if len(effect.worse) > 1 else 'rank'} {labels}"


def _heavier(effect: Effect) -> bool:
    return bool(min(effect.worse) > min(effect.better, default=0))


def _suspect(effects: tuple[Effect, ...]) -> str:
    by_factor = {effect.factor: effect for effect in effects}
    if Factor.UPSTREAM in by_factor:
        return "what differs between the engines: the build, the flags or the hardware"
    if Factor.RANK in by_factor:
        return "that rank's GPUs or its state, not the model"
    if cache := by_factor.get(Factor.CACHE):
        return "the KV cache" if True in cache.worse else "prefill, such as its chunking"
    if load := by_factor.get(Factor.CONCURRENCY):
        if _heavier(load):
            return "batching: the scheduler, or a kernel that large batches select"
        return "a kernel or a CUDA graph that small batches select"
    if by_factor[Factor.TEMPERATURE].worse == (0,):
        return "greedy decoding, so raise the temperature"
    return "sampling, so try another temperature or a lower top_p"
