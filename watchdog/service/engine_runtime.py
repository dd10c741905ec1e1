"""Wires one engine's relay to its monitor, and both to recovery and the incidents."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, replace
from time import monotonic, time
from typing import Any

import structlog

from ..checks.cache.metrics import IntegrityMetrics
from ..checks.cache.prober import Prober
from ..checks.cache.reads import Fault
from ..checks.cache.target import Target
from ..checks.fallback import FallbackProber
from ..checks.health.assessment import FAILED_STATES, Assessment
from ..checks.health.facts import NEVER
from ..checks.health.metrics import HealthMetrics
from ..checks.health.monitor import Hooks, Monitor
from ..checks.health.state_log import StateLog
from ..checks.probe_target import ProbedServer, find_target
from ..common.culprits import Culprit
from ..common.traffic import RequestMeta
from ..engine.client import EngineClient, Identity
from ..engine.logs import LogEvent
from ..engine.roles import Role
from ..engine.topology import Topology
from ..incidents.culprits import stored_culprits
from ..incidents.service import IncidentService
from ..inspection.judge.blame import engine_fault
from ..inspection.judge.judgement import Judgement
from ..inspection.judge.observer import Judge
from ..inspection.served_model import ServedModel
from ..recovery.child.process import Child
from ..recovery.interfaces import EngineHandles, PartnerState
from ..recovery.remedies.check import JudgedResponse
from ..recovery.service import Recovery
from ..relay.backends.backend import Backend
from ..relay.backends.fallback import Fallback
from ..relay.backends.fallback_watch import FallbackWatch
from ..relay.context import RelayContext
from ..relay.inspection_queue import InspectionQueue
from ..relay.listener import Listener
from ..relay.metrics import EngineMetrics, RelayMetrics
from ..relay.overlap import Overlap
from ..relay.settings import Mode
from ..store.epochs import flags_differ
from ..wire.cache_salt import LOST_IN_ROUTER
from ..wire.cache_use import CacheUse
from ..wire.routes import ApiFormat
from .auditing import Auditing
from .config.model import Config, EngineConfig
from .config.proofs import marking_secrets
from .degradation_watch import DegradationMetrics, DegradationWatch
from .fleet.link import FleetLink
from .fleet.messages import Description
from .health_file import HealthFile
from .relay_director import RelayDirector

_FORMAT_UNKNOWN = (
    "The model's format is not known, so repair makes no calls from leaked markup: "
    "set repair.parser."
)
_PROBED_AT_ROUTER = "The watchdog before its router probes the pair."

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Services:
    """The parts that all engines share. Recovery is made after them, so it is looked up."""

    relay_metrics: RelayMetrics
    health_metrics: HealthMetrics
    integrity_metrics: IntegrityMetrics
    degradation_metrics: DegradationMetrics
    incidents: IncidentService
    topology: Topology
    engines: Mapping[str, "EngineRuntime"]
    recovery: Callable[[], Recovery]
    users_keys: list[bytes]


class EngineRuntime:
    def __init__(
        self, own: EngineConfig, config: Config, command: tuple[str, ...], services: Services
    ) -> None:
        assert own.upstream is not None
        self.name, self.upstream = own.name, own.upstream
        self.own, self._config = own, config
        self._services, self._topology = services, services.topology
        self.arguments: dict[str, Any] | None = None
        self.version: str | None = None
        """These two are of the engine which last served."""
        self._served_at = 0.0
        self.identity: Identity | None = None
        """That of the engine which last answered. It outlasts a restart."""
        self._judge = Judge(config.inspection, lambda _: self.served_model())
        self._state_log = StateLog()
        self.open_port: Callable[[], None] = lambda: None
        """A taken port must be open before anybody hears that the engine serves."""
        self._saving: asyncio.Task[None] | None = None

        metrics = EngineMetrics(services.relay_metrics, own.name)
        backend = Backend(own.name, own.upstream, config.relay, metrics)
        backend.finish_probes = self._finish_probes
        inspection = InspectionQueue(own.name, self._judge, config.relay, metrics, self.on_response)
        self.uninspected: int | None = None
        """Once an upgrade has taken the store away, responses are only counted here."""
        self.relay = RelayContext(config.relay, metrics, inspection, backend)
        self.relay.inspects = services.topology.reads_responses(own.name)
        self.relay.suspects.on_culprit = self._on_culprit
        self.listener = Listener(self.relay)
        self.overlap = Overlap(self.relay)
        self.director = RelayDirector(self, services.topology, services.recovery)

        hooks = Hooks(
            backend.traffic,
            self._peers,
            self._on_change,
            self._on_start,
            self._routers,
            lambda: bool(self.fleet.behind.unwatched),
        )
        client = EngineClient(own.upstream, None)
        self.fleet: FleetLink = FleetLink(self, client, services.topology, services.incidents)
        self.monitor = Monitor(own.name, client, config.health, own, services.health_metrics, hooks)
        state_dir = services.incidents.ledger.state_dir
        self._health_file = HealthFile(state_dir, self.monitor, backend.admin_calls)
        self.prober = Prober(
            own.name, client, config.integrity, self._probe_target, services.integrity_metrics
        )
        self.auditing = Auditing(self, services.engines, services.incidents)
        self.degradation = DegradationWatch(
            self.monitor,
            backend,
            metrics.gaps,
            config.degraded,
            services.degradation_metrics,
            lambda: any(not peer.ready for peer in self._peers().values()),
        )
        self._fallback_watch: FallbackWatch | None = None
        if own.fallback:
            second = Backend(own.name, own.fallback, config.relay, metrics)
            self.relay.fallback = fallback = Fallback(second, backend)
            probes = FallbackProber(own.fallback, client, lambda: self.identity)
            usable = services.relay_metrics.fallback_usable.labels(own.name)
            self._fallback_watch = FallbackWatch(own.name, fallback, probes, usable)
        self.child = Child(command, self.monitor.log.feed) if command else None
        self.reconfigure(own, config)

    def reconfigure(self, own: EngineConfig, config: Config) -> None:
        self.own, self._config = own, config
        self._judge.settings = config.inspection
        self.relay.reconfigure(config.relay, config.repair if config.mode is Mode.REPAIR else None)
        self.monitor.settings = config.health
        self.prober.reconfigure(config.integrity)
        self.auditing.enabled = config.audits_enabled
        self.degradation.detector.settings = config.degraded
        self.monitor.client.api_key = own.api_key.get_secret_value() if own.api_key else None
        self._use_secrets()

    def _use_secrets(self) -> None:
        keys = self._services.incidents.stored_key, *self._services.users_keys
        self.relay.proofs.use(marking_secrets(self._config, *keys))
        self.monitor.client.proof = self.relay.proofs.value.decode()

    def work(self) -> list[Coroutine[None, None, None]]:
        self._health_file.load()
        self._use_secrets()  # Again, since the stored key was not yet read at construction.
        for culprit in stored_culprits(self._services.incidents.ledger, self.name):
            self.relay.suspects.refuse(culprit)
        parts = self.monitor, self._health_file, self.prober, self.degradation, self._fallback_watch
        return [part.run() for part in (*parts, self.fleet) if part]

    def take_over(self, *, ready: bool, has_served: bool) -> None:
        """Go on from another watchdog's last assessment, so that the gate stays as it was."""
        has_ever_served = self._services.recovery().engines[self.name].has_served
        self.director.failed_before = has_ever_served and not ready
        pid = self.child.pid if self.child else None
        self.monitor.take_over(pid, ready=ready, has_served=has_served)

    def trust_fallback(self) -> None:
        """Use it until its first check, since the watchdog before this one found it usable."""
        if self.relay.fallback:
            self.relay.fallback.problem = None

    @property
    def ready(self) -> bool:
        """Whether it has served and is in service. `/health` on the relay uses `in_service` too."""
        found = self.monitor.assessment
        return found.ready and not found.keeps_clients_waiting and self.relay.in_service

    @property
    def role(self) -> Role:
        return self.monitor.assessment.role

    def learn_identity(self) -> None:
        if identity := self.monitor.identity:
            self.identity = identity
            self._topology.learn_role(self.name, identity.role)

    def named(self, names: Iterable[str]) -> list["EngineRuntime"]:
        return [self._services.engines[name] for name in names]

    @property
    def behind(self) -> list["EngineRuntime"]:
        return self.named(self._topology.behind(self.name))

    @property
    def routers(self) -> list["EngineRuntime"]:
        return self.named(self._topology.routers_of(self.name))

    @property
    def entering(self) -> list["EngineRuntime"]:
        return self.named(self._topology.entering_at(self.name))

    @property
    def description(self) -> Description:
        identity = self.monitor.identity or self.identity
        return Description(self._served_at, identity, self.version, self.arguments)

    def servers(self) -> list[Description]:
        """The engines that compute its answers. A router has those behind it."""
        return self._descriptions_behind() or [self.description]

    def _descriptions_behind(self) -> list[Description]:
        remote = filter(None, (each.description for each in self.fleet.behind.typical))
        return [*(each.description for each in self.behind), *remote]

    def served_model(self) -> ServedModel:
        """A router serves the model of the engines behind it, and a fallback must have the same."""
        described = [
            {**(each.arguments or {}), **each.identity.model_facts}
            for each in (*self._descriptions_behind(), self.description)
            if each.identity
        ]
        return ServedModel.of(described, self._config.repair.parser)

    def status(self) -> dict[str, Any]:
        described = self.monitor.described().as_json()
        del described["evidence"]["log"]  # The log may hold text, and this route needs no token.
        repairs = self.relay.repair and self.relay.inspects and self.monitor.identity
        if repairs and not self.served_model().is_known:
            described["notes"] = [*described["notes"], _FORMAT_UNKNOWN]
        paused = self._services.recovery().is_paused(self.name)
        described["notes"] = [*described["notes"], *self.fleet.notes(paused=paused)]
        members = self.fleet.discovery.status()
        return {
            "name": self.name,
            **described,
            "ready": self.ready,
            "covered": self._is_covered(),
            "engines_behind": [*self._topology.behind(self.name), *(e["name"] for e in members)],
            "members": members,
            "routers": [each.name for each in self.fleet.reporting.routers],
            "upstream": self.upstream,
            "relay": self.listener.status(),
            "quality": self._services.incidents.quality(self.name),
            "integrity": self.prober.status(),
            "degradation": self.degradation.status(),
            "recovery": self._services.recovery().status(self.name),
        }

    def _is_covered(self) -> bool:
        """Whether it is not ready, but a ready router has a ready engine to use in its place."""
        return not self.ready and any(
            router.ready and sibling.ready and sibling.role is self.role
            for router in self.routers
            for sibling in router.behind
        )

    # For recovery.

    def for_recovery(self) -> EngineHandles:
        return EngineHandles(
            self.name,
            self.upstream,
            self.own.restart,
            self.monitor,
            self.director,
            self._save_evidence,
            lambda: self._services.incidents.spiking(self.name),
            lambda: self._config.spikes.threshold,
            self.prober,
            self._fault_behind,
            self.child,
            self._culprits_found,
            lambda: self.fleet.reporting.partner,
        )

    async def _save_evidence(self) -> None:
        await self._services.incidents.save_evidence(self.name, self.monitor.collect_evidence)

    def _fault_behind(self) -> Fault | None:
        faults = [e.fault for e in self.behind] + [e.fault for e in self.fleet.behind.engines]
        return next(filter(None, faults), None)

    @property
    def fault(self) -> Fault | None:
        return self.prober.corruption.fault if self.prober.corruption else None

    def _culprits_found(self) -> int:
        here = sum(len(engine.relay.suspects.culprits()) for engine in (self, *self.routers))
        return here + sum(len(each.culprits) for each in self.fleet.reporting.routers)

    def as_partner(self) -> PartnerState:
        return self._services.recovery().as_partner(self.name)

    # For the cache's probes.

    def as_probed(self) -> ProbedServer:
        # The canary's stamps do not move to the host with a prefix, so it reports sound ones too.
        tiered = (self.arguments or {}).get("enable_hierarchical_cache")
        return ProbedServer(
            self.role,
            self.monitor.probe_window(),
            self.monitor.identity,
            self.arguments,
            held=not self.relay.in_service,
            violation_at=NEVER
            if tiered
            else self.monitor.log.log_events.get(LogEvent.KV_CANARY, NEVER),
            client=self.monitor.client,
        )

    @property
    def why_not_probed(self) -> str | None:
        own = self.prober.unavailable or self.prober.warning
        return None if self.fleet.is_probed_elsewhere else own

    def _probe_target(self) -> Target:
        engines = self._services.engines
        target = find_target(
            self.name,
            self._topology,
            lambda name: engines[name].as_probed(),
            lambda name: not engines[name].prober.unavailable,
            enabled=self._config.probes_enabled,
            members=[each.as_probed() for each in self.fleet.behind.engines],
        )
        if self.role is not Role.ROUTER and self.fleet.is_probed_elsewhere:
            target = replace(target, ruled_out=_PROBED_AT_ROUTER)
        audits = self._config.audits_enabled
        return replace(target, enabled=target.enabled or audits, audits=audits)

    async def _finish_probes(self) -> None:
        """Wait for the probes of its router and of that router's engines too, which they share."""
        routers = self, *self.routers
        related = {*routers, *(e for router in routers for e in router.behind)}
        seen_after = self.monitor.settings.suspect_time
        await asyncio.gather(*(engine.prober.finish(seen_after) for engine in related))
        await self.monitor.finish_canaries()

    # For the monitor.

    def _peers(self) -> dict[str, Assessment]:
        peers = self.named(self._topology.peers(self.name))
        remote = (*self.fleet.behind.engines, *self.fleet.reporting.peers)
        here = {peer.name: peer.monitor.assessment for peer in peers}
        return {peer.name: peer.assessment for peer in remote} | here

    def _routers(self) -> list[Assessment]:
        remote = [router.assessment for router in self.fleet.reporting.routers]
        return [router.monitor.assessment for router in self.routers] + remote

    def _on_change(self, assessment: Assessment) -> None:
        if assessment.ready:
            self.open_port()
        if (skipped := self._state_log.admit(assessment, monotonic())) is not None:
            level = log.error if assessment.state in FAILED_STATES else log.info
            level(
                f"engine {assessment.state}",
                engine=self.name,
                reason=assessment.summary,
                reason_code=assessment.reason.value,
                **({"times_not_logged": skipped} if skipped else {}),
            )
        self.learn_identity()
        self._services.incidents.on_assessment(self.name, assessment)
        self._services.recovery().on_assessment(self.name, assessment)
        self.director.sync()
        if assessment.state in FAILED_STATES and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save_evidence())

    def _on_start(self, identity: Identity, version: str | None, arguments: dict[str, Any]) -> None:
        self.learn_identity()
        if self.arguments is not None and flags_differ(self.arguments, arguments):
            for engine in (self, *self.routers):
                engine.degradation.detector.forget_record()
        self.arguments, self.version, self._served_at = arguments, version, time()
        self.degradation.lost.note_arguments(arguments)
        self.relay.inspects = self._topology.reads_responses(self.name)
        self._services.incidents.on_engine_start(self.name, version, arguments)

    # For the relay.

    def _on_culprit(self, culprit: Culprit) -> None:
        self._services.incidents.on_culprit(self.name, culprit)
        # This may allow a restart that the budget forbade, for which requests should wait.
        asyncio.get_running_loop().call_soon(self.director.sync)

    def _for_remedies(
        self, judgement: Judgement, meta: RequestMeta, use: CacheUse
    ) -> JudgedResponse:
        cached = None if use is CacheUse.UNKNOWN else use is CacheUse.HIT
        bare = any(not e.own.listen and e.role is not Role.DECODE for e in self.behind)
        bare |= bool(self.fleet.behind.unwatched)
        # Before SGLang 1.0, the Messages route ignores a salt.
        versions = (each.version or "" for each in self.servers())
        ignored = meta.api == ApiFormat.MESSAGES and not all(v[:1] > "0" for v in versions)
        has_tools = judgement.request.tools > 0
        dropped = ignored or (bare and meta.api in LOST_IN_ROUTER)
        bad = judgement.bad and engine_fault(judgement) is not None
        return JudgedResponse(meta.sent_at, bad, has_tools, cached, dropped)

    def on_response(self, judgement: Judgement, request: bytes, meta: RequestMeta) -> None:
        if self.uninspected is not None:
            self.uninspected += 1
            return
        incidents = self._services.incidents
        response = None
        if stored := incidents.on_response(self.name, judgement, request, meta, self.monitor.load):
            response = self._for_remedies(judgement, meta, stored[1])
            self.auditing.offer(stored[0], judgement, request, meta)
        for engine in self.entering:
            if response:
                self._services.recovery().remedies[engine.name].on_response(response)
            engine.prober.budget.note_client_tokens(
                0 if meta.replayed else judgement.usage.computed
            )
