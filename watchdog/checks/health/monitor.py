"""Runs the probes of one engine, and keeps its assessment up to date."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

import structlog

from ...common.aio import sleep_or_wake
from ...common.logs import describe_fault
from ...common.traffic import RankCount, Traffic
from ...engine.client import EngineClient, Identity
from ...engine.layout import Layout
from ...engine.processes import EngineProcess, ProcessStatus, ProcessTree, may_be_starting
from .assessment import Assessment, State
from .evidence import evidence_of, notes_on
from .facts import DecodeSteps
from .memory import Memory
from .metrics import HealthMetrics
from .probe_window import ProbeWindow, probe_window
from .probes import gpus, http, processes, versions
from .probes.context import ProbeContext
from .probes.gpu_watch import GpuWatch
from .probes.launch import EngineReplaced, Launch
from .probes.log_follower import LogFollower
from .probes.workers import Workers
from .settings import EngineHealthSettings, HealthSettings

log = structlog.get_logger()

Probe = Callable[[Launch], Awaitable[float]]
"""Makes one round of checks, and returns the seconds to wait before the next."""
_PROBES: tuple[Probe, ...] = (
    http.poll,
    http.ask_own_check,
    processes.poll,
    processes.ask_workers,
    gpus.poll,
    versions.poll,
)
_CANARY_WAIT = 10.0
_FAULTS_FRESH = 20.0
_OWN_STALL = 1.0
"""A tick that is later than this shows that the watchdog itself did not run."""


@dataclass(frozen=True, slots=True)
class Hooks:
    traffic: Callable[[], Traffic]
    peers: Callable[[], Mapping[str, Assessment]]
    on_change: Callable[[Assessment], None]
    on_start: Callable[[Identity, str | None, dict[str, Any]], None]
    """Called once a new engine has served, with its identity, version and arguments."""
    routers: Callable[[], Sequence[Assessment]] = tuple
    """The routers that send their requests to this engine."""
    has_unwatched_peers: Callable[[], bool] = bool


class Monitor:
    def __init__(
        self,
        name: str,
        client: EngineClient,
        settings: HealthSettings,
        own: EngineHealthSettings,
        metrics: HealthMetrics,
        hooks: Hooks,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.name, self.client, self.settings = name, client, settings
        self._metrics, self._hooks, self._now = metrics, hooks, clock
        self.workers = Workers(own, lambda: self.settings.suspect_time, clock)
        self.log, watch = LogFollower(clock), GpuWatch(self.workers, clock)
        self._context = ProbeContext(
            name,
            client,
            lambda: self.settings,
            own,
            metrics,
            self._on_start,
            clock,
            watch,
            self.log,
            self.workers,
        )
        self._logged_notes: set[str] = set()
        self._finishing_canaries: asyncio.Task[None] | None = None
        self._launch = Launch(self._context, found_running=True)
        self._flushed_at = -math.inf
        metrics.add_engine(name)
        metrics.show(name, self.assessment, self._launch.facts, self._now())

    @property
    def assessment(self) -> Assessment:
        return self._launch.assessment

    @property
    def identity(self) -> Identity | None:
        """Known before a new engine's first canary, and so before any request is released to it."""
        return self._launch.identity

    @property
    def served(self) -> bool:
        """Whether the engine has answered since `launched` or `reprobe`."""
        return self._launch.served

    @property
    def has_served(self) -> bool:
        """Whether this launch is past its start, whatever has become of it since."""
        return self._launch.facts.has_served

    @property
    def processes(self) -> tuple[EngineProcess, ...]:
        """The last known processes that are confirmed to be the engine's, the server first."""
        return self._launch.tree.confirmed_processes

    @property
    def is_gone(self) -> bool:
        """Whether the processes that last served are known to have ended."""
        found = self.assessment
        is_new = found.state is State.STARTING and not self._launch.found_running
        return is_new or (found.state is State.DOWN and found.proven)

    @property
    def blocked_at(self) -> float:
        """When another host last kept this launch from starting."""
        return self._launch.facts.blocked_at

    @property
    def canary_passed_at(self) -> float:
        """When the last canary that passed was sent, on the rank where that is longest ago."""
        return min(rank.answered_at for rank in self._launch.facts.ranks.values())

    @property
    def takes_canaries(self) -> bool:
        """False if none is sent, or if they are refused for their key, their form or their rate."""
        facts = self._launch.facts
        refused = any(0 < (rank.canary_status or 0) < 500 for rank in facts.ranks.values())
        return facts.canary_usable and not refused

    def probe_window(self) -> ProbeWindow:
        return probe_window(self._launch.views(), self.assessment, self._flushed_at)

    def decode_steps(self) -> dict[int, DecodeSteps]:
        ranks = self._launch.facts.ranks.items()
        return {number: rank.decode_steps for number, rank in ranks if rank.decode_steps}

    def request_counts(self) -> list[RankCount | None]:
        return [rank.count for rank in self._launch.facts.ranks.values()]

    def want_canary(self, after: float | None) -> None:
        """Probe closely, because requests wait for a canary sent after this time. None ends it."""
        facts = self._launch.facts
        if after != facts.canary_wanted_after:
            facts.canary_wanted_after = after
            self._context.wake.set()

    def launched(self, pid: int | None) -> None:
        """The old engine is gone, and a new one is starting."""
        self._switch_to(Launch(self._context, pid))

    @property
    def last_tree(self) -> ProcessTree:
        return self._context.last_tree

    def recall_processes(self, tree: ProcessTree) -> None:
        """Take another watchdog's `last_tree`, by which a successor is known while it loads.

        An engine that still lives is found afresh.
        """
        if tree.confirmed and tree.processes[0].status() is ProcessStatus.DEAD:
            self._context.last_tree, self._context.layout = tree, Layout.from_command(tree.launcher)

    def take_over(self, pid: int | None, *, ready: bool, has_served: bool) -> None:
        """Watch an engine that another watchdog has watched until now, and found `ready` or not."""
        launch = Launch(self._context, pid, found_running=True)
        launch.facts.has_served = has_served
        if ready:
            for rank in launch.facts.ranks.values():
                rank.canary_ok_at = launch.facts.launched_at
        self._switch_to(launch)

    def launch_failed(self) -> None:
        """The engine that was starting has ended."""
        self._launch.facts.launch_failed = True
        self._reassess(self.assessment)

    def reprobe(self) -> None:
        """Probe the engine afresh, since it may have recovered or been replaced unnoticed."""
        self._launch.reprobe()

    async def may_be_starting(self) -> bool:
        """False only if an engine's processes can be seen here, and there is no new one."""
        context, launch = self._context, self._launch
        if launch.tree.confirmed or launch.identity or not context.last_tree.confirmed:
            return True
        return await asyncio.to_thread(
            may_be_starting, context.last_tree, self.client.url, self.name
        )

    async def finish_canaries(self) -> None:
        """Call this before a request that needs the engine to be idle is relayed."""
        if self._finishing_canaries is None or self._finishing_canaries.done():
            self._finishing_canaries = asyncio.create_task(self._finish_canaries(self._launch))
        await asyncio.shield(self._finishing_canaries)

    async def _finish_canaries(self, launch: Launch) -> None:
        """Send a canary and wait for it, so that the call cannot hide a stall that began before."""
        launch.facts.call_waits_since = began = self._now()
        interval = self.settings.poll_interval
        while (waited := self._now() - began) < _CANARY_WAIT and self._launch is launch:
            if launch.holds_up_calls() and waited < interval:
                self._context.wake.set()
            elif not launch.canaries.are_open:
                break
            await asyncio.sleep(interval / 20)
        launch.facts.call_waits_since = None
        launch.canaries.hush(interval / 4)  # By then the calls show in the traffic.

    def memory(self) -> Memory:
        return self._launch.memory(self._hooks.traffic(), self._now())

    def recall(self, memory: Memory, now: float) -> bool:
        """Go on from what the last watchdog process knew. False if that was of another engine."""
        return self._launch.recall(memory, now)

    async def flush_cache(self) -> None:
        answer = await self.client.call("/flush_cache?timeout=10", method="POST", timeout=20)
        if not answer.ok:
            raise OSError(f"/flush_cache gave {answer.status or 'no answer'}")
        self._flushed_at = self._now()

    def described(self) -> Assessment:
        """The assessment with its notes and evidence, which cost too much for every tick."""
        evidence = evidence_of(self._launch, self._now())
        return replace(self.assessment, notes=notes_on(self._launch), evidence=evidence)

    def load(self) -> dict[str, Any]:
        ranks = self._launch.facts.ranks.values()
        load: dict[str, Any] = {"state": self.assessment.state.value}
        if any(rank.running is not None for rank in ranks):
            load["running"] = sum(rank.running or 0 for rank in ranks)
            load["waiting"] = sum(rank.waiting or 0 for rank in ranks)
        return load

    async def collect_evidence(self) -> Assessment:
        """Like `described`, but first read the stacks and GPUs of an engine that has stalled."""
        before, launch = self.described(), self._launch
        if before.state in (State.SUSPECT, State.WEDGED) and not launch.sampler.stacks:
            await launch.sampler.take(launch.tree)
        faults_are_old = self._now() - launch.faults_read_at > _FAULTS_FRESH
        if faults_are_old and before.state is not State.HEALTHY:
            launch.faults_read_at = self._now()
            await self._context.gpus.read(faults=True)
            launch.facts.gpu_faults = self._context.gpus.faults(launch.rank_pids())
        return self.described() if self.assessment.state is before.state else before

    async def run(self) -> None:
        own = self._context.own
        self.client.reopen()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._repeat(self._tick))
                if own.log_file:
                    group.create_task(self.log.follow_file(own.log_file))
                if own.log_unit:
                    group.create_task(self.log.follow_unit(own.log_unit))
                while True:
                    steps = [partial(self._run_probe, probe, self._launch) for probe in _PROBES]
                    await self._launch.run(map(self._repeat, steps))
        finally:
            self._launch.end()
            self._context.gpus.kernel_log.close()
            await self.client.close()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except Exception as error:
                log.error("a probe failed", engine=self.name, fault=describe_fault(error))
                self._launch.facts.exclude_interval(self._now(), self._now() + 1)
                await asyncio.sleep(1)

    async def _run_probe(self, probe: Probe, launch: Launch) -> None:
        try:
            await asyncio.sleep(await probe(launch))
        except EngineReplaced as replaced:
            self._switch_to(replaced.successor)
            await asyncio.sleep(0)  # This task was cancelled with its launch, and ends here.

    def _switch_to(self, launch: Launch) -> None:
        old, self._launch = self._launch, launch
        old.end()
        self._reassess(old.assessment)

    async def _tick(self) -> None:
        calm = self.assessment.state is State.HEALTHY and not self.assessment.stalled_for
        interval = self.settings.poll_interval
        pause = interval if calm and not self._launch.facts.connection_failure else interval / 4
        began = self._now()
        await sleep_or_wake(self._context.wake, pause)
        if self._now() - began > pause + _OWN_STALL:
            # One more interval is left out, to read what arrived during the stall.
            self._launch.facts.exclude_interval(began, self._now() + interval)
        self._reassess(self.assessment)
        self._launch.send_canaries()

    def _reassess(self, before: Assessment) -> None:
        now = self._now()
        hooks = self._hooks
        self._launch.facts.has_unwatched_peers = hooks.has_unwatched_peers()
        self._launch.reassess(hooks.traffic(), hooks.peers(), hooks.routers(), now)
        self._metrics.show(self.name, self.assessment, self._launch.facts, now)
        if _change_key(before) != _change_key(self.assessment):
            self._hooks.on_change(self.described())

    def _on_start(self, identity: Identity, version: str | None, arguments: dict[str, Any]) -> None:
        self._hooks.on_start(identity, version, arguments)
        for note in set(notes_on(self._launch)) - self._logged_notes:
            self._logged_notes.add(note)
            log.warning(note, engine=self.name)


def _change_key(assessment: Assessment) -> tuple[object, ...]:
    kind = assessment.state, assessment.reason, assessment.proven, assessment.follows_peer
    return *kind, assessment.wedged_ranks, assessment.works, assessment.keeps_clients_waiting
