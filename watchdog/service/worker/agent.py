"""Keeps this host's ranks in step with the launch that the head names."""

import asyncio
import math
import socket
import uuid
from collections.abc import Callable
from time import monotonic

import msgspec
import structlog

from ...checks.health.probes.worker_messages import (
    MAX_PROCESSES,
    OUTLIVED_AFTER,
    NodeOrder,
    NodeProcess,
    NodeReport,
)
from ...common.aio import sleep_or_wake
from ...engine.deaths import Deaths
from ...engine.followers import find_follower
from ...engine.processes import SERVER, EngineProcess, ProcessTree, process_tree
from ...recovery.child.process import Child, describe_exit
from ...recovery.errors import RestartError
from ...recovery.release import kill, wait_until_released
from ...recovery.service import EngineExited
from ...recovery.settings import RestartSettings

log = structlog.get_logger()

_RETRY = 5.0
_FORGOTTEN_AFTER = 4.0
_ORDER_LAG = 1.5
"""What an order says of the head's requests may be this old."""


class WorkerState(msgspec.Struct, frozen=True):
    """What the worker's next process goes on from."""

    launch: str | None = None
    """That of its ranks. None until it has heard from the head."""
    has_served: bool = False
    instance: str = ""


class Worker:
    """With a `child`, it starts the engine's command too. Otherwise a supervisor must do that."""

    def __init__(self, settings: RestartSettings, child: Child | None, url: str | None) -> None:
        self.child, self.state = child, WorkerState(instance=uuid.uuid4().hex)
        self.ordered_at: float | None = None
        self.on_change: Callable[[], object] = tuple
        self._settings, self._url = settings, url
        self._order = NodeOrder()
        self._tree, self._deaths = ProcessTree(), Deaths(monotonic)
        self._wake, self._searching = asyncio.Event(), asyncio.Lock()
        self._replacing, self._problem = False, ""
        self._stopping_since, self._leaving = math.inf, False

    @property
    def is_joined(self) -> bool:
        return self.ordered_at is not None and monotonic() - self.ordered_at < _FORGOTTEN_AFTER

    @property
    def ranks(self) -> list[EngineProcess]:
        """The launcher is left out. It only waits, and its death ends the rest."""
        return [each for each in self._tree.processes if each.name != SERVER][:MAX_PROCESSES]

    async def obey(self, order: NodeOrder) -> NodeReport:
        self._order, self.ordered_at = order, monotonic()
        is_other = _is_another_launch(self.state.launch, order)
        if is_other and order.has_served and not self.child:
            # Something else has replaced the ranks. A child's are of their old launch for good.
            self._tree, is_other = ProcessTree(), False
        if not (self._replacing or is_other):
            served, self._problem = order.has_served or self.state.has_served, ""
            self._go_on(order.launch or self.state.launch or "", has_served=served)
            await self._keep_track(order)
        self._leaving |= monotonic() > self._stopping_since + _ORDER_LAG and not order.has_requests
        self._wake.set()
        return self.report()

    def report(self) -> NodeReport:
        processes = list(map(self._describe, self.ranks))
        code = self.child.status if self.child and not self._replacing else None
        ended = "" if code is None else describe_exit(code)
        host, launch = socket.gethostname(), self.state.launch
        return NodeReport(host, launch, processes, ended, self._problem, self._leaving)

    async def run(self) -> None:
        while True:
            await sleep_or_wake(self._wake, 1.0)
            if self.child and self.child.pid is None and self.state.launch is None:
                raise EngineExited(self.child.status or 0)
            if must_replace(self.state.launch, self._order):
                await self._replace()

    async def stop(self, signal_number: int) -> None:
        if self.child:
            await self.child.stop(signal_number, self._settings.stop_timeout)

    def close(self) -> None:
        self._deaths.watch(())

    async def wait_for_requests(self, limit: float, hurry: asyncio.Event) -> None:
        """At a shutdown, keep the ranks for as long as the head says that requests need them."""
        self._stopping_since = began = monotonic()
        while not hurry.is_set() and self.is_joined and monotonic() - began < limit:
            if self._leaving:
                return
            await asyncio.sleep(0.05)

    def _describe(self, process: EngineProcess) -> NodeProcess:
        ended_at = self._deaths.time_of(process, status := process.status())
        dead_for = None if ended_at is None else monotonic() - ended_at
        return NodeProcess(process.name, process.pid, status, dead_for)

    def _go_on(self, launch: str, *, has_served: bool) -> None:
        if (state := WorkerState(launch, has_served, self.state.instance)) != self.state:
            self.state = state
            self.on_change()

    async def _replace(self) -> None:
        log.info("ending this host's ranks, since the head has begun a new launch")
        self._replacing = True
        try:
            async with self._searching:
                await self._end_ranks()
                self._tree = ProcessTree()
            if self.child:
                log.info("started the engine again", pid=await self.child.start())
        except RestartError as error:
            self._problem = str(error)[:200].encode("ascii", "replace").decode()
            log.error("this host's ranks were not replaced", problem=self._problem)
            await asyncio.sleep(_RETRY)
        else:
            self._problem = ""
            self._go_on(self._order.launch, has_served=False)
        finally:
            self._replacing = False

    async def _end_ranks(self) -> None:
        old, limit = self._tree.confirmed_processes, self._settings.timeout
        deadline = monotonic() + limit
        if self.child:
            await self.child.end_launch(limit, had_served=self.state.has_served)
            await wait_until_released(old, self._url, deadline)
        else:
            for process in old:
                await kill(process, deadline)

    async def _keep_track(self, order: NodeOrder) -> None:
        """Once the engine has served, its processes are kept, as evidence of what has died."""
        deaths = [p.dead_for for p in map(self._describe, self.ranks) if p.dead_for is not None]
        if self._searching.locked() or not (
            order.starting or not self.ranks or (order.serving and deaths)
        ):
            return
        async with self._searching:
            if self.child is None:
                found = await asyncio.to_thread(find_follower, order.rendezvous)
            elif self.child.pid:
                found = await asyncio.to_thread(process_tree, self.child.pid, is_child=True)
            else:
                return
            outlived = order.serving and min(deaths, default=0.0) > OUTLIVED_AFTER
            if found.processes or order.starting:
                self._tree = found if outlived else found.keeping_vanished(self._tree)
            self._deaths.watch(self._tree.processes)


def must_replace(own_launch: str | None, order: NodeOrder) -> bool:
    """Ranks are kept at the first contact, and whenever the head's engine has served."""
    return _is_another_launch(own_launch, order) and not order.has_served


def _is_another_launch(own_launch: str | None, order: NodeOrder) -> bool:
    return own_launch is not None and order.launch not in ("", own_launch)
