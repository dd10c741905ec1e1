"""Wires one engine's known-answer probes to its monitor, and to those of its router or engines."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..checks.cache.metrics import IntegrityMetrics
from ..checks.cache.prober import Prober
from ..checks.cache.reads import Fault
from ..checks.cache.target import Target
from ..checks.health.facts import NEVER
from ..checks.health.monitor import Monitor
from ..engine.logs import LogEvent
from ..engine.roles import Role
from .config.model import Config
from .probe_target import ProbedServer, target_of, through_router


class Surroundings(NamedTuple):
    arguments: Callable[[], dict[str, Any] | None]
    held: Callable[[], bool]
    """Whether an operator or recovery has paused or drained the engine, or holds its requests."""
    behind: Callable[[], Sequence["CacheWatch"]]
    routers: Callable[[], Sequence["CacheWatch"]]


class CacheWatch:
    def __init__(
        self, monitor: Monitor, config: Config, metrics: IntegrityMetrics, around: Surroundings
    ) -> None:
        self._monitor, self._around, self._enabled = monitor, around, config.probes_enabled
        self.prober = Prober(monitor.name, monitor.client, config.integrity, self._target, metrics)

    def reconfigure(self, config: Config) -> None:
        self._enabled = config.probes_enabled
        self.prober.reconfigure(config.integrity)

    def fault_behind(self) -> Fault | None:
        found = (each.prober.corruption for each in self._around.behind())
        return next((corruption.fault for corruption in found if corruption), None)

    async def finish_probes(self) -> None:
        """A router's probes run on its engines, and a call to a router reaches them."""
        routers = (self, *self._around.routers())
        related = {*routers, *(each for router in routers for each in router._around.behind())}
        seen_after = self._monitor.settings.suspect_time
        await asyncio.gather(*(each.prober.finish(seen_after) for each in related))
        await self._monitor.finish_canaries()

    def _as_server(self, *, probed: bool = False) -> ProbedServer:
        monitor = self._monitor
        return ProbedServer(
            monitor.assessment.role,
            monitor.probe_window(),
            monitor.identity,
            self._around.arguments(),
            held=self._around.held(),
            probed=probed,
            violation_at=monitor.log.log_events.get(LogEvent.KV_CANARY, NEVER),
        )

    def _target(self) -> Target:
        behind = [e._as_server(probed=not e.prober.unavailable) for e in self._around.behind()]
        own = target_of(self._as_server(), behind, enabled=self._enabled)
        for router in self._around.routers():
            members = router._around.behind()
            if [e for e in members if e._monitor.assessment.role is Role.PREFILL] == [self]:
                servers = [each._as_server() for each in members]
                routed = target_of(router._as_server(), servers, enabled=self._enabled)
                return through_router(own, routed, router._monitor.client)
        return own
