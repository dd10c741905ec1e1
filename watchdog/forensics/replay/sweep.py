"""Sends a workload under a plan's conditions, round by round, and counts the bad responses."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from random import Random
from typing import Any

from ..rates import Rate
from ..trials.conditions import Condition, Factor, levels_of
from ..trials.mass_cancel import cancel_streams
from ..trials.sender import Sender
from ..trials.workload import CHAT_PATH, Request, Workload, chat_request
from .plan import ReplayPlan, next_round
from .result import SweepResult, Tally

Advance = Callable[[], None]
_GIVE_UP_AFTER = 10
"""A batch skips a level, such as one rank, after this many failures without an answer."""
_PINGS = 8
"""So many that each DP rank is likely to get one."""
_CONTROL_REQUESTS = 9
"""The most that are sent to learn whether an engine counts cached tokens."""


async def run_sweep(
    make_sender: Callable[[], Sender],
    workload: Workload,
    plan: ReplayPlan,
    advance: Advance,
    mass_cancel_model: str | None,
) -> SweepResult:
    """Send rounds until the plan wants no more, and end with a mass cancel if given a model."""
    result = SweepResult(plan, {condition: Tally() for condition in plan.conditions})
    async with make_sender() as sender:
        batches = _Batches(sender, workload, advance, result.tallies)
        while counts := next_round(plan, result.rounds, result.conclusion):
            result.rounds.append(await batches.send_round(counts))
            result.counting |= {c.upstream for c, t in result.tallies.items() if t.cache.counted}
        # If only salted requests were sent, the lack of a count may mean that nothing was cached.
        salted = {c.upstream for c, t in result.tallies.items() if not c.cache and t.rate.total}
        for url in salted - result.counting - {c.upstream for c in plan.conditions if c.cache}:
            if await _counts_cached_tokens(sender, workload, url):
                result.counting.add(url)
        if mass_cancel_model is not None:
            for url in levels_of(plan.conditions, Factor.UPSTREAM):
                if why_not := await cancel_streams(sender, url, mass_cancel_model, plan.peak):
                    result.not_cancelled[url] = why_not
                else:
                    result.after_mass_cancel[url] = await _ping(sender, url, mass_cancel_model)
    return result


def apply_condition(condition: Condition, request: Request, path: str) -> Request:
    """The request for this condition, but for its salt, which the sender adds."""
    request = dict(request)
    if request.get("stream") and path.endswith("/completions"):
        # Such a stream has a count of cached tokens only if it asks for its usage.
        request["stream_options"] = (request.get("stream_options") or {}) | {"include_usage": True}
    if condition.rank is not None:
        request["routed_dp_rank"] = condition.rank
    if condition.temperature is not None and path == "/generate":
        sampling = request.get("sampling_params") or {}
        request["sampling_params"] = sampling | {"temperature": condition.temperature}
    elif condition.temperature is not None:
        request["temperature"] = condition.temperature
    return request


async def _counts_cached_tokens(sender: Sender, workload: Workload, upstream: str) -> bool:
    """Repeat one request without a salt, until its response has a count."""
    request = apply_condition(Condition(upstream), next(workload.requests(0, 1)), workload.path)
    for _ in range(_CONTROL_REQUESTS):
        judgement = (await sender.send(upstream, workload.path, request)).judgement
        if judgement is None or judgement.usage.cached_tokens is not None:
            return judgement is not None
    return False


class _Batches:
    """Sends the conditions of one upstream and concurrency together, in a shuffled order.

    So they meet the same load, the same prompts and the same moment of a fault that comes and goes.
    """

    def __init__(
        self, sender: Sender, workload: Workload, advance: Advance, tallies: dict[Condition, Tally]
    ) -> None:
        self._sender, self._workload = sender, workload
        self._advance, self._tallies = advance, tallies
        self._random = Random()
        # A worker's conversation goes on in the next round.
        self._requests = cache(lambda batch, worker: workload.requests(worker, batch[1]))

    async def send_round(self, counts: Mapping[Condition, int]) -> dict[Condition, Rate]:
        rates = dict.fromkeys(counts, Rate())
        for batch in dict.fromkeys(condition.batch for condition in counts):
            order = [c for c, count in counts.items() if c.batch == batch for _ in range(count)]
            self._random.shuffle(order)
            await self._send_batch(batch, iter(order), rates)
        return rates

    async def _send_batch(
        self, batch: tuple[str, int], order: Iterator[Condition], rates: dict[Condition, Rate]
    ) -> None:
        path = self._workload.path
        failures: Counter[tuple[Factor, Any]] = Counter()
        answered: set[tuple[Factor, Any]] = set()

        async def work(worker: int) -> None:
            for condition in order:
                if any(
                    failures[level] >= _GIVE_UP_AFTER for level in {*condition.levels} - answered
                ):
                    continue
                request = apply_condition(condition, next(self._requests(batch, worker)), path)
                sent = await self._sender.send(batch[0], path, request, salted=not condition.cache)
                self._advance()
                self._tallies[condition].add(sent)
                if sent.judgement is None:
                    failures.update(condition.levels)
                else:
                    answered.update(condition.levels)
                    rates[condition] += Rate(sent.judgement.bad, 1)

        await asyncio.gather(*map(work, range(batch[1])))


async def _ping(sender: Sender, upstream: str, model: str) -> str:
    """Returns how the smallest requests fail, or "" if none does."""
    ping = chat_request(model, "ping", max_tokens=1)
    answers = await asyncio.gather(*(sender.send(upstream, CHAT_PATH, ping) for _ in range(_PINGS)))
    return next((answer.problem for answer in answers if answer.problem), "")
