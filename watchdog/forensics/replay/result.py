"""What a replay has counted."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from ...wire.cache_salt import Bypass
from ..rates import Rate
from ..trials.conditions import Condition, Factor
from ..trials.sender import Sent
from .bypass import CacheCounts, doubts, overall
from .conclusion import Conclusion, conclude
from .evidence import Round
from .plan import ReplayPlan


@dataclass(slots=True)
class Tally:
    rate: Rate = field(default_factory=Rate)
    causes: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)
    cache: CacheCounts = field(default_factory=CacheCounts)

    def add(self, sent: Sent) -> None:
        if sent.judgement is None:
            self.problems[sent.problem] += 1
        else:
            self.rate += Rate(sent.judgement.bad, 1)
            self.cache.add(sent.judgement.usage)
            self.causes.update(finding.cause.value for finding in sent.judgement.findings[:1])


@dataclass(slots=True)
class SweepResult:
    plan: ReplayPlan
    tallies: dict[Condition, Tally]
    after_mass_cancel: dict[str, str] = field(default_factory=dict)
    """For each upstream, how it failed after the mass cancel. Empty if it still answers."""
    not_cancelled: dict[str, str] = field(default_factory=dict)
    """Why the mass cancel did not take place, for each upstream at which it did not."""
    rounds: list[Round] = field(default_factory=list)
    counting: set[str] = field(default_factory=set)
    """The upstreams that were seen to give a count of cached tokens."""

    def bypass(self, condition: Condition) -> Bypass | None:
        """Whether the condition bypassed the cache. None if it was not meant to."""
        return None if condition.cache else overall(self._bypasses(condition))

    def _bypasses(self, condition: Condition) -> Counter[Bypass]:
        counts = condition.upstream in self.counting
        return self.tallies[condition].cache.judge(engine_counts=counts)

    @property
    def warnings(self) -> list[str]:
        by_upstream: dict[str, Counter[Bypass]] = {}
        for condition in self.tallies:
            if not condition.cache:
                found = by_upstream.setdefault(condition.upstream, Counter())
                found.update(self._bypasses(condition))
        return [doubt for url, found in by_upstream.items() for doubt in doubts(url, found)]

    @property
    def conclusion(self) -> Conclusion:
        hit = {c.upstream for c, tally in self.tallies.items() if c.cache and tally.cache.hit}
        unproven = {
            condition
            for condition, tally in self.tallies.items()
            if tally.rate.total
            and (
                condition.upstream in self.counting - hit
                if condition.cache
                else self.bypass(condition) is not Bypass.CONFIRMED
            )
        }
        return conclude(self.rounds, unproven, self.plan.left_out)

    @property
    def problems(self) -> Counter[str]:
        return sum((tally.problems for tally in self.tallies.values()), Counter())

    @property
    def requests(self) -> int:
        return sum(tally.rate.total for tally in self.tallies.values()) + self.problems.total()

    def passed(self, max_bad: float) -> bool:
        """Factors that the user did not name are pooled, as they split the counts too finely."""
        named = [factor for factor in Factor if factor not in self.plan.added]
        rates: defaultdict[object, Rate] = defaultdict(Rate)
        for condition, tally in self.tallies.items():
            rates[tuple(getattr(condition, factor) for factor in named)] += tally.rate
        failed = self.problems or any(rate.share > max_bad for rate in rates.values())
        return not (failed or self.not_cancelled or any(self.after_mass_cancel.values()))

    def to_json(self, max_bad: float) -> dict[str, Any]:
        conclusion = self.conclusion
        return {
            "conditions": [
                {factor.value: getattr(condition, factor) for factor in Factor}
                | tally.rate.to_json()
                | {"causes": dict(tally.causes), "errors": dict(tally.problems)}
                | {"bypass": self.bypass(condition)}
                for condition, tally in self.tallies.items()
            ],
            "result": conclusion.outcome,
            "sentence": conclusion.sentence,
            "warnings": self.warnings,
            "factors": [effect.factor for effect in conclusion.effects],
            "worse": {effect.factor: effect.worse for effect in conclusion.effects},
            "cleared": conclusion.cleared,
            "undecided": conclusion.undecided,
            "not_tested": conclusion.untested,
            "requests": self.requests,
            "max_requests": self.plan.bound,
            "mass_cancel": {url: why or "answers" for url, why in self.after_mass_cancel.items()}
            | {url: f"not tested: {why}" for url, why in self.not_cancelled.items()},
            "passed": self.passed(max_bad),
        }
