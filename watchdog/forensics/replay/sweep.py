"""Sends a workload under a plan's conditions, round by round, and counts the bad responses."""

from collections import Counter
from collections.abc import Callable, Mapping
from random import shuffle
from typing import Any

from ...common.rate import Rate
from ..trials.cache import warm
from ..trials.conditions import Condition, Factor, levels_of
from ..trials.load import WorkerPool
from ..trials.mass_cancel import cancel_streams, ping
from ..trials.sender import Sender, Sent
from ..trials.workload import Workload
from .plan import ReplayPlan, next_round
from .result import SweepResult

_GIVE_UP_AFTER = 10
"""A batch skips a level, such as one rank, after this many failures without an answer."""


async def run_sweep(
    sender: Sender,
    workload: Workload,
    plan: ReplayPlan,
    advance: Callable[[], None],
    mass_cancel_model: str | None,
) -> SweepResult:
    """Send rounds until the plan wants no more, and end with a mass cancel if given a model."""
    result, pool = SweepResult(plan, workload.api), WorkerPool(sender, workload)

    def count(condition: Condition, sent: Sent) -> None:
        result.add(condition, sent)
        advance()

    while counts := next_round(plan, result.rounds, result.conclusion):
        result.rounds.append(dict.fromkeys(counts, Rate()))
        for batch in dict.fromkeys(condition.batch for condition in counts):
            await _send_batch(pool, {c: n for c, n in counts.items() if c.batch == batch}, count)
    # If only salted requests were sent, the lack of a count may mean that nothing was cached.
    answered = {condition.upstream for condition, rate in result.rates.items() if rate.total}
    for url in answered - {condition.upstream for condition in plan.conditions if condition.cache}:
        if not result.reporting[url].reports(workload.api):
            for sent in await warm(sender, url, workload.path, workload.first_request):
                if sent.judgement:
                    result.reporting[url].read(workload.api, sent.judgement.usage)
    if mass_cancel_model is not None:
        ranks = len(levels_of(plan.conditions, Factor.RANK))
        for url in levels_of(plan.conditions, Factor.UPSTREAM):
            if why_not := await cancel_streams(sender, url, mass_cancel_model, plan.peak):
                result.not_cancelled[url] = why_not
            else:
                sent = await ping(sender, url, mass_cancel_model, ranks)
                result.after_mass_cancel[url] = sent.problem
    return result


async def _send_batch(
    pool: WorkerPool, counts: Mapping[Condition, int], count: Callable[[Condition, Sent], None]
) -> None:
    """Send the conditions of one upstream and concurrency together, in a shuffled order.

    So they meet the same load, the same prompts and the same moment of a fault that comes and goes.
    """
    order = list(Counter(counts).elements())
    shuffle(order)
    failures: Counter[tuple[Factor, Any]] = Counter()
    answered: set[tuple[Factor, Any]] = set()

    def is_worth_sending(condition: Condition) -> bool:
        return all(failures[level] < _GIVE_UP_AFTER for level in {*condition.levels} - answered)

    def note(condition: Condition, sent: Sent) -> None:
        (answered if sent.judgement else failures).update(condition.levels)
        count(condition, sent)

    await pool.run(order[0].concurrency, filter(is_worth_sending, order), note)
