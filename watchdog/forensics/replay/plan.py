"""Decides how many requests each condition gets in the next round, and when to stop."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...common.errors import UserError
from ..trials.conditions import Condition, Factor
from .conclusion import Conclusion, ReplayOutcome, by_level, totals
from .evidence import Round

MAX_REQUESTS = 2000
_MIN_BATCH = 50
_BATCH_PER_WORKER = 3
"""With this many requests for each worker, most of them start at full load."""
_CLEAN_FOR_LEVEL = 100
"""This many clean responses at a level show that its bad rate is below 4%."""
_CLEAN_FOR_CONDITION = 30
"""A bad rate of 15% in a single condition shows in this many, 99 times in 100."""


@dataclass(frozen=True, slots=True)
class ReplayPlan:
    conditions: Sequence[Condition]
    times: int | None = None
    """If set, there is one round, with this many requests for each condition."""
    max_requests: int = MAX_REQUESTS
    added: frozenset[Factor] = frozenset()
    """The factors that are varied although the user gave no levels for them."""
    left_out: Mapping[Factor, str] = field(default_factory=dict)
    """Why a factor is not varied, or not over all its levels."""

    def __post_init__(self) -> None:
        if not self.times and not _fit(full_round(self.conditions), self.max_requests):
            raise UserError(
                f"--max-requests {self.max_requests} is too few for {len(self.conditions)} "
                f"conditions and a concurrency of {self.peak}; raise it, or lower --concurrency"
            )

    @property
    def peak(self) -> int:
        return max(condition.concurrency for condition in self.conditions)

    @property
    def bound(self) -> int:
        return sum(_fixed(self).values()) if self.times else self.max_requests


def next_round(
    plan: ReplayPlan, rounds: Sequence[Round], so_far: Conclusion
) -> dict[Condition, int]:
    """The requests to send next. There are none once nothing is in doubt, or at the bound."""
    if plan.times:
        return {} if rounds else _fixed(plan)
    wanted = _in_doubt(plan, rounds, so_far) if rounds else plan.conditions
    # A request that failed is not in a round's rates, so earlier rounds count as they were planned.
    room = plan.max_requests
    for earlier in rounds:
        room -= sum(_fit(full_round(list(earlier)), room).values())
    return _fit(full_round(wanted), room)


def _fixed(plan: ReplayPlan) -> dict[Condition, int]:
    """Fewer requests than the concurrency could never reach it."""
    return {c: max(plan.times or 0, c.concurrency) for c in plan.conditions}


def _in_doubt(plan: ReplayPlan, rounds: Sequence[Round], so_far: Conclusion) -> list[Condition]:
    silent = {level for each in rounds for level, rate in by_level(each).items() if not rate.total}
    wanted = [c for c in plan.conditions if silent.isdisjoint(c.levels)]
    if so_far.outcome is ReplayOutcome.NOT_REPRODUCED:
        rates = totals(rounds)
        thin = {key for key, rate in by_level(rates).items() if rate.total < _CLEAN_FOR_LEVEL}
        batches = {
            c.batch
            for c in wanted
            if not thin.isdisjoint(c.levels)
            or (c.concurrency == plan.peak and rates[c].total < _CLEAN_FOR_CONDITION)
        }
        return [condition for condition in wanted if condition.batch in batches]
    # Only bad responses tell levels apart, so go where they are.
    for effect in so_far.effects:
        if effect.factor not in so_far.undecided:
            wanted = [c for c in wanted if getattr(c, effect.factor) in effect.worse]
    if Factor.CONCURRENCY in so_far.cleared:
        quickest = max((condition.concurrency for condition in wanted), default=0)
        wanted = [condition for condition in wanted if condition.concurrency == quickest]
    can_tell = any(len({getattr(c, factor) for c in wanted}) > 1 for factor in so_far.undecided)
    return wanted if can_tell else []


def full_round(conditions: Sequence[Condition]) -> dict[Condition, int]:
    """The counts of a round that has room. The conditions of a batch share it equally."""
    members = Counter(condition.batch for condition in conditions)
    return {
        c: -(-max(_MIN_BATCH, _BATCH_PER_WORKER * c.concurrency) // members[c.batch])
        for c in conditions
    }


def _fit(counts: dict[Condition, int], room: int) -> dict[Condition, int]:
    """Scale the counts down to the room. None are left if a batch could not reach its load."""
    if (total := sum(counts.values())) <= room:
        return counts
    members = Counter(condition.batch for condition in counts)
    least = {c: -(-c.concurrency // members[c.batch]) for c in counts}
    if (spare := room - sum(least.values())) < 0:
        return {}
    surplus = total - sum(least.values())
    return {c: least[c] + (count - least[c]) * spare // surplus for c, count in counts.items()}
