"""The pool of workers that sends a workload."""

import asyncio
from collections.abc import Callable, Iterator
from functools import cache

from .conditions import Condition
from .sender import Sender, Sent
from .workload import Request, Workload


class WorkerPool:
    def __init__(self, sender: Sender, workload: Workload, *, audited: bool = True) -> None:
        self._sender, self._path, self._audited = sender, workload.path, audited
        # A worker's conversation goes on in the next run with the same upstream and concurrency.
        self._requests = cache(lambda batch, worker: workload.requests(worker, batch[1]))

    async def run(
        self,
        workers: int,
        conditions: Iterator[Condition],
        count: Callable[[Condition, Sent], None],
        pause_after_error: float = 0.0,
    ) -> None:
        """Send one request for each of the conditions, and pass each result to `count`.

        A condition is drawn only when a worker is free. So the iterator is the stopping rule, and
        may look at what has been counted.
        """

        async def work(worker: int) -> None:
            for condition in conditions:
                request = next(self._requests(condition.batch, worker))
                request = apply_condition(condition, request, self._path)
                sent = await self._sender.send(
                    condition.upstream,
                    self._path,
                    request,
                    salted=not condition.cache,
                    audited=self._audited,
                )
                count(condition, sent)
                if sent.problem and pause_after_error:
                    await asyncio.sleep(pause_after_error)

        await asyncio.gather(*map(work, range(workers)))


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
