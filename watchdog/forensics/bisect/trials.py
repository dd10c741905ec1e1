"""Tries to make a launched engine fail, in each of the ways that `Method` names."""

import asyncio
import sys
from itertools import repeat, takewhile

from ...checks.cache.check import check
from ...checks.cache.reads import ReadCounts
from ...common.errors import UserError
from ...common.rate import Rate
from ...engine.layout import dp_size
from ..trials.conditions import Condition
from ..trials.load import WorkerPool
from ..trials.mass_cancel import cancel_streams, ping
from ..trials.sender import Sent
from ..trials.workload import agent_workload
from .job import Bisection
from .launch import Engine
from .methods import TRAITS, Method
from .standard import TrialOutcome

NEVER = sys.maxsize
_UNJUDGED_ALLOWED = 10
"""Trials end when more requests than this have got no verdict, and they outnumber the rest."""


class Trials:
    """The trials of one method on one launch."""

    def __init__(self, job: Bisection, engine: Engine, method: Method) -> None:
        self._engine, self._method = engine, method
        self._model = engine.identity.model or "default"
        own = job.capture if method is Method.CAPTURE else None
        workload = own or agent_workload(self._model, job.max_tokens)
        self._pool = WorkerPool(engine.sender, workload, audited=TRAITS[method].judges_chat)
        self._tiers = job.tiers
        self._load = Condition(engine.url, job.concurrency)
        self._rate, self._unjudged = Rate(), 0

    def outcome(self, problem: str = "") -> TrialOutcome:
        return TrialOutcome(self._rate.bad, self._rate.total, problem=problem)

    async def run(self, total: int, bad: int) -> TrialOutcome:
        """Go on until there are `total` trials, `bad` of them have failed, or no more can run."""
        cancels = self._method is Method.MASS_CANCEL
        while self._rate.total < total and self._rate.bad < bad:
            left = total - self._rate.total, bad - self._rate.bad
            match self._method:
                case Method.PROBES:
                    problem = await self._probe(*left)
                case Method.LOADED_PROBES:
                    problem = await self._probe_under_load(*left)
                case Method.MASS_CANCEL:
                    problem = await self._mass_cancel()
                case _:
                    problem = await self._send(left[0], bad)
            if (problem or cancels) and await self._has_stopped():
                # The trial that got no answer counts too. A mass cancel is already counted.
                return TrialOutcome(self._rate.bad, self._rate.total + (not cancels), stopped=True)
            if problem and not 0 < self._unjudged <= max(_UNJUDGED_ALLOWED, self._rate.total):
                return self.outcome(problem)
        return self.outcome()

    async def _send(self, requests: int, bad: int) -> str:
        """Returns why a request got no verdict, if one did. None is begun after that."""
        problem = ""

        def count(_: Condition, sent: Sent) -> None:
            nonlocal problem
            if sent.judgement is None:
                problem = f"requests got no verdict: {sent.problem}"
                self._unjudged += 1
            else:
                self._rate += Rate(sent.bad, 1)

        wanted = takewhile(
            lambda _: not problem and self._rate.bad < bad, repeat(self._load, requests)
        )
        await self._pool.run(self._load.concurrency, wanted, count)
        return problem

    async def _probe(self, reads: int, wrong: int) -> str:
        engine, before = self._engine, self._rate

        def note(counts: ReadCounts) -> None:
            self._rate = before + Rate(
                counts.wrong, max(counts.cached + counts.uncached, counts.wrong)
            )

        client = engine.sender.client(engine.url)
        try:
            await check(client, engine.identity, engine.arguments, reads, wrong, note, self._tiers)
        except UserError as error:
            return str(error)
        return "" if self._rate.total > before.total else "no probe was answered"

    async def _probe_under_load(self, reads: int, wrong: int) -> str:
        probing = asyncio.create_task(self._probe(reads, wrong))
        problems: set[str] = set()  # It holds "" once a request is answered.
        wanted = takewhile(lambda _: not probing.done(), repeat(self._load))
        load = self._pool.run(
            self._load.concurrency,
            wanted,
            lambda _, sent: problems.add(sent.problem),
            pause_after_error=1.0,
        )
        problem, _ = await asyncio.gather(probing, load)
        return problem or (
            "" if "" in problems else f"the load got no answer: {', '.join(problems)}"
        )

    async def _mass_cancel(self) -> str:
        sender, load = self._engine.sender, self._load
        why_not = await cancel_streams(sender, load.upstream, self._model, load.concurrency)
        self._rate += Rate(0, int(not why_not))
        return why_not

    async def _has_stopped(self) -> bool:
        """Whether it leaves even the smallest request unanswered. A refusal is an answer."""
        engine, ranks = self._engine, dp_size(self._engine.arguments) or 1
        return (await ping(engine.sender, engine.url, self._model, ranks)).unanswered
