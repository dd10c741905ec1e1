"""The one place where the parts are wired together."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import structlog
from fastapi import FastAPI
from prometheus_client import CollectorRegistry, disable_created_metrics

from ..checks.cache.crash_file import CrashFile
from ..checks.cache.metrics import IntegrityMetrics
from ..checks.health.metrics import HealthMetrics
from ..common.errors import UserError
from ..engine.node import Node
from ..forensics.doctor.flag_checks import Findings
from ..incidents.service import IncidentOptions, IncidentService
from ..recovery.child.process import Child
from ..recovery.interfaces import EngineHandles, RecoveryEvent
from ..recovery.metrics import RecoveryMetrics
from ..recovery.service import Recovery
from ..relay.metrics import RelayMetrics
from ..relay.settings import Mode
from .admin import audits, controls, doctor, history, prompts, status_page, upgrade
from .admin.app import build_app
from .admin.auth import Guard
from .admin.compare_subprocess import Comparer
from .admin.metrics import ProcessMetrics
from .config.model import Config, EngineConfig
from .config.proofs import users_key
from .degradation_watch import DegradationMetrics
from .doctor import RunningFacts, examine_setup
from .engine_info import EngineInfo
from .engine_runtime import EngineRuntime, Services
from .placements import presumed_topology
from .worker.routes import head_app

log = structlog.get_logger()

RELEASE = version("sglang-watchdog")
"""Read now, because installing another version changes the answer while this one runs."""
_RELOADABLE = {"api_key", "restart"}
_SYNC_INTERVAL = 0.5


def _fixed(config: Config) -> dict[str, object]:
    """The settings that a reload cannot change."""
    fixed: dict[str, object] = {"admin": config.admin, "state_dir": config.state_dir}
    fixed["tls"] = config.tls
    fixed["engines"] = [engine.name for engine in config.engines]
    for engine in config.engines:
        fixed |= {
            f"{engine.name}'s {key}": value for key, value in engine if key not in _RELOADABLE
        }
    return fixed


class App:
    """Every part of a running watchdog. It must be constructed on the event loop."""

    purpose = "watching"
    """The log says this of each engine at the start."""

    def __init__(
        self, config: Config, state_dir: Path, command: tuple[str, ...], node: Node | None = None
    ) -> None:
        """`node` is given if the engine's port is taken."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.config, self._takes_port = config, node is not None
        self.handing_over = False
        """True once an upgrade has stopped this process's probes, recovery and paging."""
        self.reloaded = False
        self.changed = asyncio.Event()
        """Set when something that the next process must know may have changed."""
        self.older_pids: Callable[[], tuple[int, ...]] = tuple
        self.registry = registry = CollectorRegistry()
        self.process_metrics = ProcessMetrics(registry)
        self.engines: dict[str, EngineRuntime] = {}
        first = config.engines[0]
        self._token = first.worker_token.get_secret_value() if first.worker_token else ""
        watched = self._watched(config)
        upstreams = {engine.name: engine.upstream or "" for engine in watched}
        comparer = Comparer(state_dir)
        self.topology = presumed_topology(config, state_dir)
        self.incidents = IncidentService(
            state_dir,
            upstreams,
            self._options(config),
            registry,
            self.topology,
            lambda engine, since: comparer.ask(engine, "all", since),
        )
        self.incidents.ledger.admin = config.admin_url.removeprefix("http://")
        services = Services(
            RelayMetrics(registry),
            HealthMetrics(registry),
            IntegrityMetrics(registry),
            DegradationMetrics(registry),
            self.incidents,
            self.topology,
            self.engines,
            lambda: self.recovery,
            users_key(),
        )
        for own in watched:
            self.engines[own.name] = engine = EngineRuntime(own, config, command, services)
            engine.director.answers_probes = node is not None
            engine.monitor.workers.tls = config.tls
            engine.monitor.workers.joining = node.nodes - 1 if node else 0
            engine.prober.sender.crash_file = CrashFile(state_dir, own.name)
            self.incidents.watch_probes(own.name, engine.prober)
            self.incidents.watch_pace(own.name, engine.degradation.detector)
        self.children: dict[str, Child] = {n: e.child for n, e in self.engines.items() if e.child}
        for child in self.children.values():
            child.on_change = self.changed.set
        registry.register(EngineInfo(self.engines))
        self.recovery: Recovery = Recovery(
            self._handles(),
            config.recovery,
            state_dir,
            RecoveryMetrics(registry),
            self._on_recovery,
        )
        key, count_refusal = self.incidents.held_requests.key, self.process_metrics.refusals.inc
        self._guard = Guard(config.admin.host, config.admin_token, key, count_refusal)
        self._state_dir = state_dir

    def admin(self, start_upgrade: upgrade.Upgrade) -> FastAPI:
        engines = self.engines.items()
        app = build_app(self.registry, self._readiness, self.status)
        app.add_middleware(self._guard.around)
        settled = upgrade.unless_handing_over(lambda: self.handing_over)
        app.include_router(controls.router(self.recovery, self._guard), dependencies=[settled])
        app.include_router(upgrade.router(start_upgrade, self._guard))
        app.include_router(history.router(self.incidents.ledger, self._state_dir, self._guard))
        app.include_router(prompts.router(self.incidents.held_requests, self._guard))
        probers = {name: engine.prober for name, engine in engines}
        app.include_router(
            audits.router(probers, self.incidents, self._guard), dependencies=[settled]
        )
        app.include_router(doctor.router(self._examine, self._guard))
        app.include_router(status_page.router())
        return app

    def for_other_hosts(self) -> FastAPI:
        (engine,) = self.engines.values()
        return head_app(engine.monitor.workers, self._token)

    def note_caller(self, mismatch: str) -> None:
        """Of the last caller on the port for other hosts."""
        for engine in self.engines.values():
            engine.monitor.workers.last_caller = mismatch

    def announce(self) -> None:
        """Tell this host's commands where to ask, and warn of who cannot. This call blocks."""
        config, held = self.config, self.incidents.held_requests
        try:
            held.serve_at(config.admin_url, config.tls, takes_port=self._takes_port)
        except OSError as error:
            log.warning("commands need --admin: holder.json cannot be written", why=error.strerror)
        for warning in config.access_warnings():
            log.warning(warning)

    async def launch(self) -> None:
        await self.recovery.launch()

    async def finish_requests(self, hurry: asyncio.Event) -> None:
        await asyncio.gather(*(each.listener.shut_down(hurry) for each in self.engines.values()))

    async def stop_engines(self, signal_number: int) -> None:
        await self.recovery.stop(signal_number)

    def _readiness(self) -> dict[str, bool]:
        return {name: engine.ready for name, engine in self.engines.items()}

    def relaying(self) -> list[Coroutine[None, None, None]]:
        """What runs for as long as the process does."""
        return [*(e.listener.run() for e in self.engines.values()), self.process_metrics.run()]

    def watching(self) -> list[Coroutine[None, None, None]]:
        """What watches the engines and acts on them. It ends when an upgrade hands over."""
        work = [self._sync_relays()]
        for engine in self.engines.values():
            work += engine.work()
        return [*work, self.recovery.run()]

    def status(self) -> dict[str, Any]:
        return {
            "engines": [engine.status() for engine in self.engines.values()],
            "worker": None,
            "version": RELEASE,
            "pid": os.getpid(),
            "old_pids": self.older_pids(),
            "mode": self.config.mode,
            **self.incidents.status(),
        }

    def reconfigure(self, config: Config) -> None:
        before, after = _fixed(self.config), _fixed(config)
        if changed := [name for name in before if before[name] != after.get(name)]:
            raise UserError(f"{changed[0]} can change only with a new start")
        for own in self._watched(config):
            self.engines[own.name].reconfigure(own, config)
        self.incidents.reconfigure(self._options(config))
        self.recovery.reconfigure(config.recovery, self._handles())
        self._guard.token = config.admin_token
        self.config, self.reloaded = config, True
        self.changed.set()

    def _watched(self, config: Config) -> Sequence[EngineConfig]:
        return config.engines

    def _options(self, config: Config) -> IncidentOptions:
        secrets, repairs = tuple(config.secrets), config.mode is Mode.REPAIR
        return IncidentOptions(config.spikes, config.all_paging, config.captures, secrets, repairs)

    async def _examine(self, timeout: float) -> Findings:
        restarters = {name: engine.restarter for name, engine in self.recovery.engines.items()}
        running = RunningFacts(
            self._state_dir,
            self.topology,
            restarters,
            {name: engine.why_not_probed for name, engine in self.engines.items()},
            {name: engine.prober.not_audited for name, engine in self.engines.items()},
            self.incidents.ledger.unresolved(),
            {name: engine.monitor.workers for name, engine in self.engines.items()},
            {name: engine.fleet for name, engine in self.engines.items()},
        )
        return await examine_setup(self.config, timeout, running)

    def _handles(self) -> list[EngineHandles]:
        return [engine.for_recovery() for engine in self.engines.values()]

    def _on_recovery(self, event: RecoveryEvent) -> None:
        log.info(event.kind.replace("_", " "), engine=event.engine, summary=event.summary)
        self.incidents.on_recovery(event)
        self.engines[event.engine].director.give_orders()
        self.changed.set()

    async def _sync_relays(self) -> None:
        """Whether a restart is coming can change with no event, as when a pause runs out."""
        while True:
            await asyncio.sleep(_SYNC_INTERVAL)
            for engine in self.engines.values():
                engine.learn_identity()
                engine.director.give_orders()
