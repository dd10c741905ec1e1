"""What a replay has counted."""

from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from ...common.rate import Rate
from ...wire.cache_use import CacheReporting, CacheUse
from ...wire.deltas import Usage
from ...wire.routes import ApiFormat
from ..rates import pooled, pooled_by
from ..trials.cache import COUNT_FIX, SALT_FIX
from ..trials.conditions import Condition, Factor, levels_of
from ..trials.sender import Sent
from .conclusion import Conclusion, conclude, totals
from .plan import ReplayPlan

_WRONG = "computed_wrongly"


class SweepResult:
    def __init__(self, plan: ReplayPlan, api: ApiFormat) -> None:
        self.plan, self._api = plan, api
        self.rounds: list[dict[Condition, Rate]] = []
        self.causes: defaultdict[Condition, Counter[str]] = defaultdict(Counter)
        self.errors: defaultdict[Condition, Counter[str]] = defaultdict(Counter)
        self.reporting: defaultdict[str, CacheReporting] = defaultdict(CacheReporting)
        self.after_mass_cancel: dict[str, str] = {}
        """For each upstream, how it failed after the mass cancel. Empty if it still answers."""
        self.not_cancelled: dict[str, str] = {}
        """Why the mass cancel did not take place, for each upstream at which it did not."""
        self.audited = Rate()
        """Of the responses that look clean."""
        self.not_audited: Counter[str] = Counter()
        self._usages: defaultdict[Condition, Counter[Usage]] = defaultdict(Counter)

    def add(self, condition: Condition, sent: Sent) -> None:
        """Count a result in the last round."""
        if (judgement := sent.judgement) is None:
            self.errors[condition][sent.problem] += 1
            return
        self.rounds[-1][condition] += Rate(sent.bad, 1)
        self.causes[condition].update(finding.cause.value for finding in judgement.findings[:1])
        self.causes[condition].update([_WRONG] * sent.wrong)
        if sent.audit and sent.audit.reads:
            self.audited += Rate(sent.wrong, 1)
        elif sent.audit:
            self.not_audited[sent.audit.evidence] += 1
        # A later response may show how to read a missing count. So each usage is kept, with its
        # counts reduced to absent, 0 or 1.
        prompt, cached = judgement.usage.prompt_tokens, judgement.usage.cached_tokens
        self._usages[condition][Usage(prompt and 1, cached and 1)] += 1
        self.reporting[condition.upstream].read(self._api, judgement.usage)

    @property
    def rates(self) -> dict[Condition, Rate]:
        return dict.fromkeys(self.plan.conditions, Rate()) | totals(self.rounds)

    def bypass(self, condition: Condition) -> str | None:
        """A bypass is confirmed only if every response confirms it. None if none was meant."""
        if condition.cache:
            return None
        if CacheUse.HIT in (uses := self._cache_uses([condition])):
            return "contradicted"
        return "confirmed" if uses.keys() == {CacheUse.MISS} else "unknown"

    def _cache_uses(self, conditions: list[Condition]) -> Counter[CacheUse]:
        uses: Counter[CacheUse] = Counter()
        for condition in conditions:
            for usage, number in self._usages[condition].items():
                uses[self.reporting[condition.upstream].read(self._api, usage)] += number
        return uses

    def _cache_uses_at(self, upstream: str, *, cache: bool) -> Counter[CacheUse]:
        conditions = self.plan.conditions
        return self._cache_uses(
            [c for c in conditions if (c.upstream, c.cache) == (upstream, cache)]
        )

    @property
    def warnings(self) -> list[str]:
        """Why a bypass cannot be trusted, and what to do about it."""
        found = []
        for url in levels_of(self.plan.conditions, Factor.UPSTREAM):
            uses = self._cache_uses_at(url, cache=False)
            among = f"of {uses.total():,} salted requests to {url}"
            if hits := uses[CacheUse.HIT]:
                found.append(
                    f"The cache was not bypassed: {hits:,} {among} had cached tokens. {SALT_FIX}"
                )
            if unknown := uses[CacheUse.UNKNOWN]:
                found.append(
                    f"The bypass is not confirmed: {unknown:,} {among} had no count of cached "
                    f"tokens. {COUNT_FIX}"
                )
        return found

    @property
    def conclusion(self) -> Conclusion:
        never_cached = {
            url
            for url, reporting in self.reporting.items()
            if reporting.reports(self._api)
            and not self._cache_uses_at(url, cache=True)[CacheUse.HIT]
        }
        unproven = {
            c
            for c, rate in self.rates.items()
            if rate.total
            and (c.upstream in never_cached if c.cache else self.bypass(c) != "confirmed")
        }
        return conclude(self.rounds, unproven, self.plan.left_out)

    @property
    def audits(self) -> str:
        """What is known of the responses that look clean. Empty if there are none."""
        audited, sentences = self.audited, []
        if audited.total:
            sentences.append(
                f"Audits found a fault in {audited.bad:,} of {audited.total:,} that look clean."
            )
        for why, _ in self.not_audited.most_common(1):
            count = self.not_audited.total()
            sentences.append(f"{count:,} that look clean were not audited, and may be wrong. {why}")
        return " ".join(sentences)

    @property
    def problems(self) -> Counter[str]:
        return sum(self.errors.values(), Counter())

    @property
    def requests(self) -> int:
        return pooled(self.rates.values()).total + self.problems.total()

    def passed(self, max_bad: float) -> bool:
        """Factors that the user did not name are pooled, as they split the counts too finely."""
        named = [factor for factor in Factor if factor not in self.plan.added]
        rates = pooled_by((tuple(getattr(c, f) for f in named), r) for c, r in self.rates.items())
        failed = self.problems or any(rate.share > max_bad for rate in rates.values())
        return not (failed or self.not_cancelled or any(self.after_mass_cancel.values()))

    def to_json(self, max_bad: float) -> dict[str, Any]:
        conclusion = self.conclusion
        return {
            "conditions": [
                asdict(condition)
                | rate.to_json()
                | {"causes": dict(self.causes[condition]), "errors": dict(self.errors[condition])}
                | {"bypass": self.bypass(condition)}
                for condition, rate in self.rates.items()
            ],
            "result": conclusion.outcome,
            "sentence": conclusion.sentence,
            "warnings": self.warnings,
            "audits": self.audits,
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
