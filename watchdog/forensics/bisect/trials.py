"""Tries to make a launched engine fail, in each of the ways that `Method` names."""

import asyncio
import sys
from collections.abc import Iterator

from ...checks.cache.check import check
from ...checks.cache.reads import ReadCounts
from ...common.errors import UserError
from ..trials.mass_cancel import cancel_streams
from ..trials.sender import Sender
from ..trials.workload import CHAT_PATH, Request, agent_workload, chat_request
from .job import Bisection
from .launch import Engine
from .methods import Method
from .soundness import Count

NEVER = sys.maxsize
_UNJUDGED_ALLOWED = 10
"""Trials end when more requests than this have got no verdict, and they outnumber the rest."""
_PING_TIMEOUT = 60.0
_LEAST_PINGS = 8


class Trials:
    """The trials of one method on one launch. `count` grows while they run."""

    def __init__(self, job: Bisection, engine: Engine, sender: Sender, method: Method) -> None:
        self.count = Count()
        self._job, self._engine, self._sender, self._method = job, engine, sender, method
        self._model = engine.identity.model or "default"
        own = job.capture if method is Method.CAPTURE else None
        workload = own or agent_workload(self._model, job.max_tokens)
        self._path = workload.path
        self._clients = [workload.requests(n, job.concurrency) for n in range(job.concurrency)]
        self._unjudged = 0

    async def run(self, total: int, bad: int) -> Count:
        """Go on until there are `total` trials, `bad` of them have failed, or no more can run."""
        while self.count.total < total and self.count.bad < bad:
            left = total - self.count.total, bad - self.count.bad
            match self._method:
                case Method.PROBES:
                    problem = await self._probe(*left)
                case Method.LOADED_PROBES:
                    problem = await self._probe_under_load(*left)
                case Method.MASS_CANCEL:
                    problem = await self._mass_cancel()
                case _:
                    problem = await self._send(total, bad)
            # Only an engine that leaves the smallest request unanswered has stopped.
            if (problem or self._method is Method.MASS_CANCEL) and not await self._answers():
                self.count += Count(total=int(self._method is not Method.MASS_CANCEL), stopped=True)
                break
            if problem and not self._can_go_on():
                self.count += Count(problem=problem)
                break
        return self.count

    def _can_go_on(self) -> bool:
        return 0 < self._unjudged <= max(_UNJUDGED_ALLOWED, self.count.total)

    async def _send(self, total: int, bad: int) -> str:
        """Returns why a request got no verdict, if one did. None is begun after that."""
        numbers, problem = iter(range(total - self.count.total)), ""

        async def client(requests: Iterator[Request]) -> None:
            nonlocal problem
            while not problem and self.count.bad < bad and next(numbers, None) is not None:
                sent = await self._sender.send(self._engine.client.url, self._path, next(requests))
                if sent.judgement is None:
                    problem = sent.problem
                    self._unjudged += 1
                else:
                    self.count += Count(int(sent.judgement.bad), 1)

        await asyncio.gather(*map(client, self._clients))
        return problem and f"requests got no verdict: {problem}"

    async def _probe(self, reads: int, wrong: int) -> str:
        engine, before = self._engine, self.count

        def note(tally: ReadCounts) -> None:
            self.count = before + Count(tally.wrong, tally.total)

        try:
            await check(engine.client, engine.identity, engine.arguments, reads, wrong, note)
        except UserError as error:
            return str(error)
        return "" if self.count.total > before.total else "no probe was answered"

    async def _probe_under_load(self, reads: int, wrong: int) -> str:
        probing, refusal = asyncio.create_task(self._probe(reads, wrong)), ""
        answered = 0

        async def client(requests: Iterator[Request]) -> None:
            nonlocal answered, refusal
            while not probing.done():
                sent = await self._sender.send(self._engine.client.url, self._path, next(requests))
                if sent.problem:
                    refusal = sent.problem
                    await asyncio.wait([probing], timeout=1.0)
                else:
                    answered += 1

        problem, *_ = await asyncio.gather(probing, *map(client, self._clients))
        return problem or ("" if answered else f"the load got no answer: {refusal}")

    async def _mass_cancel(self) -> str:
        url, count = self._engine.client.url, self._job.concurrency
        why_not = await cancel_streams(self._sender, url, self._model, count)
        self.count += Count(total=int(not why_not))
        return why_not

    async def _answers(self) -> bool:
        """Ask for one token, often enough to reach each DP rank. A refusal is an answer too."""
        client, ranks = self._engine.client, self._engine.arguments.get("dp_size")
        times = max(_LEAST_PINGS, 2 * ranks if isinstance(ranks, int) else 0)
        ping = chat_request(self._model, "ping", max_tokens=1)
        timeout = min(self._job.timeout, _PING_TIMEOUT)
        pings = (client.call(CHAT_PATH, ping, timeout=timeout) for _ in range(times))
        return not any(
            answer.failure or answer.from_proxy for answer in await asyncio.gather(*pings)
        )
