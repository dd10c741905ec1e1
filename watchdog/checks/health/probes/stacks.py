"""Samples every process of the engine, on this host and on the workers, during a stall."""

import asyncio
from collections import defaultdict
from typing import Any

from ....engine import stacks
from ....engine.layout import ranks_among
from ....engine.processes import ProcessTree
from ....engine.sites import site_of
from ....engine.stacks import Stack
from ..facts import NEVER, Facts
from ..rules.activity import Observation, observe
from ..rules.gpu_work import GpuState
from ..samples import Samples, UsageSample
from .context import ProbeContext
from .gpu_watch import LOCAL
from .worker_messages import MAX_PROCESSES, STACKS_ROUTE, HostStacks

_QUICK_READINGS = 40
"""After this many readings in one stall, they are taken a third as often."""
_STARTUP_SLOWER = 5


class StackSampler:
    def __init__(self, context: ProbeContext, facts: Facts) -> None:
        self._context, self._facts = context, facts
        self.since: float | None = None
        """When sampling began, or None while there is no stall."""
        self.hosts: dict[str, list[Stack]] = {}
        """The latest reading of each host."""
        self._readings, self._read_at = 0, NEVER

    @property
    def interval(self) -> float:
        slower = 3 if self._readings > _QUICK_READINGS else 1
        slower = slower if self._facts.has_served else _STARTUP_SLOWER
        return self._context.settings().poll_interval * slower

    @property
    def is_due(self) -> bool:
        return self._context.now() - self._read_at >= self.interval

    @property
    def stacks(self) -> list[Stack]:
        return [stack for found in self.hosts.values() for stack in found]

    def clear(self) -> None:
        self.since, self.hosts, self._readings = None, {}, 0
        self._facts.samples, self._read_at = Samples(), NEVER

    def unseen(self, tree: ProcessTree) -> int:
        """How many ranks are neither on this host nor on a worker that has answered."""
        if self._context.layout.node.nodes == 1:
            return 0
        return max(0, self._context.layout.ranks - len(ranks_among(self.names(tree))))

    def names(self, tree: ProcessTree) -> set[str]:
        """The name of every process of the engine that has been seen."""
        return {
            process.name for process in tree.processes
        } | self._context.workers.processes().keys()

    async def take(self, tree: ProcessTree) -> None:
        began, context, facts = self._context.now(), self._context, self._facts
        self.since = self.since or began
        # While an engine serves, requests and KV cache reach its ranks over the network too.
        options = {"frames": context.settings().stacks, "network": not facts.has_served}
        local, remote = await asyncio.gather(
            asyncio.to_thread(stacks.sample, tree.confirmed_processes, **options),
            self._ask_workers(**options),
        )
        before, self.hosts = self.hosts, {LOCAL: local, **remote}
        read_before, self._read_at = self._read_at, began
        self._readings += 1
        context.stacks_forbidden = any(stack.forbidden for stack in self.stacks)
        if not before:
            return
        seen: dict[str, Observation] = {}
        for host, found in self.hosts.items():
            seen |= self._observe(host, before.get(host, []), found)
        ranks = ranks_among([stack.name for stack in self.stacks])
        read = sum(name in seen and seen[name].site is not None for name in ranks)
        all_answer = len(remote) == len(context.workers)
        complete = read >= max(len(ranks), context.layout.ranks) and all_answer
        complete &= facts.has_served or not context.layout.may_have_more_ranks
        has_all = len(ranks_among(seen)) >= context.layout.ranks and all_answer
        sample = UsageSample(read_before, context.now(), seen, complete, has_all)
        facts.samples = facts.samples.with_sample(sample, 2 * context.settings().suspect_time)

    def _observe(self, host: str, before: list[Stack], now: list[Stack]) -> dict[str, Observation]:
        context, facts = self._context, self._facts
        earlier, ranks = {s.name: s for s in before}, ranks_among([s.name for s in now])
        pids = {stack.name: stack.pid for stack in now if stack.name in ranks}
        gpus = context.gpus.states(host, pids, self.since or NEVER, not facts.has_served)
        if not facts.has_served:
            # No kernel of a warm-up runs for minutes, so a rank that sleeps waits for none.
            asleep = [s.name for s in now if s.usage and s.usage.sleeps is not None]
            gpus |= {n: GpuState.IDLE for n in asleep if gpus.get(n) is GpuState.UNKNOWN}
        if not context.layout.releases_memory:  # Then it is another tenant that has freed memory.
            gpus |= {name: GpuState.IDLE for name in gpus if gpus[name] is GpuState.RELEASED}
        return {
            stack.name: observe(
                earlier[stack.name],
                stack,
                None if context.layout.on_cpu else gpus.get(stack.name),
                is_rank=stack.name in ranks,
                serves_http=stack.name not in ranks and not facts.connection_failure,
            )
            for stack in now
            if stack.name in earlier
        }

    async def _ask_workers(self, *, frames: bool, network: bool) -> dict[str, list[Stack]]:
        workers, route = (
            self._context.workers,
            f"{STACKS_ROUTE}?frames={frames:d}&network={network:d}",
        )
        urls = workers.answering()
        answers = await asyncio.gather(*(workers.ask(url, route, HostStacks) for url in urls))
        pairs = zip(urls, answers, strict=True)
        return {url: answer.stacks[:MAX_PROCESSES] for url, answer in pairs if answer}

    def groups(self) -> list[dict[str, Any]]:
        """The last stacks, with ranks that have the same stack and activity shown once."""
        latest = self._facts.samples.latest
        seen = latest[-1].seen if latest else {}
        alike: dict[tuple[tuple[str, ...], str | None], list[str]] = defaultdict(list)
        for stack in self.stacks:
            if stack.frames:
                activity = seen[stack.name].activity.value if stack.name in seen else None
                alike[stack.frames, activity].append(stack.name)
        ordered = sorted(alike.items(), key=lambda item: not ranks_among(item[1]))
        return [
            {
                "ranks": names,
                "hosts": sorted({self._facts.host_of.get(name, "") for name in names} - {""}),
                "site": site_of(frames).name,
                "activity": activity,
                "frames": [*frames],
            }
            for (frames, activity), names in ordered
        ]
