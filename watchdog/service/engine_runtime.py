"""Wires one engine's relay to its monitor, and both to recovery and the incidents."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import structlog

from ..checks.cache.metrics import IntegrityMetrics
from ..checks.health.assessment import FAILED_STATES, Assessment, HealthReason, State
from ..checks.health.metrics import HealthMetrics
from ..checks.health.monitor import Hooks, Monitor
from ..checks.health.state_log import StateLog
from ..common.culprits import Culprit
from ..common.traffic import OpenRequest, RequestMeta, Traffic
from ..engine.client import EngineClient, Identity
from ..engine.roles import Role
from ..incidents.culprits import stored_culprits
from ..incidents.service import IncidentService
from ..inspection.judge.blame import engine_fault
from ..inspection.judge.judgement import Judgement
from ..inspection.judge.observer import Judge
from ..inspection.served_model import ServedModel
from ..recovery.child.process import Child
from ..recovery.interfaces import EngineHandles
from ..recovery.remedies.check import JudgedResponse
from ..recovery.service import Recovery
from ..relay.backends.backend import Backend
from ..relay.backends.fallback import Fallback
from ..relay.backends.orders import RelayOrders
from ..relay.context import RelayContext
from ..relay.inspection_queue import InspectionQueue
from ..relay.listener import Listener
from ..relay.metrics import EngineMetrics, RelayMetrics
from ..relay.overlap import Overlap
from ..relay.settings import Mode
from ..store.epochs import flags_differ
from ..wire.cache_salt import LOST_IN_ROUTER
from .cache_watch import CacheWatch, Surroundings
from .cached_tokens import CachedTokens
from .config.model import Config, EngineConfig
from .config.proofs import marking_secrets
from .config.routers import behind_router
from .degradation_watch import DegradationMetrics, DegradationWatch
from .fallback_watch import FallbackWatch
from .health_file import HealthFile
from .recovery_relay import RecoveryRelay
from .routed_service import Member, Router, Service, judge_service, take_stale, worth_waiting_for
from .stalls import stall_of

_FORMAT_UNKNOWN = (
    "The model's format is not known, so repair makes no calls from leaked markup: "
    "set repair.parser."
)

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Services:
    """The parts that all engines share. Recovery is made after them, so it is looked up."""

    relay_metrics: RelayMetrics
    health_metrics: HealthMetrics
    integrity_metrics: IntegrityMetrics
    degradation_metrics: DegradationMetrics
    incidents: IncidentService
    engines: Mapping[str, "EngineRuntime"]
    recovery: Callable[[], Recovery]
    users_keys: list[bytes]


class EngineRuntime:
    def __init__(
        self, own: EngineConfig, config: Config, command: tuple[str, ...], services: Services
    ) -> None:
        assert own.upstream is not None
        self.name, self.upstream = own.name, own.upstream
        self._own = own
        self._services = services
        self._judge = Judge(config.inspection, lambda _: self.served_model())
        self._state_log = StateLog()
        self._saving: asyncio.Task[None] | None = None
        metrics = EngineMetrics(services.relay_metrics, own.name)
        self._backend = Backend(own.name, own.upstream, config.relay, metrics)
        self._recovery_relay = RecoveryRelay(self._sync_all, self._traffic, self._entrances)
        self._cached_tokens = CachedTokens()
        self._service = Service()
        """For a router, the state of the engines behind it as a whole."""
        inspection = InspectionQueue(own.name, self._judge, config.relay, metrics, self.on_response)
        self.conclude = inspection.conclude
        self.forward: Callable[[Judgement, bytes, RequestMeta], None] | None = None
        """Takes the verdicts in place of this process's store, from an upgrade on."""
        self._failed_before = False
        """The watchdog before this one found it failed, and it has not served since."""
        self._relay = RelayContext(config.relay, metrics, inspection, self._backend)
        self._relay.inspects = own.role is not Role.PREFILL
        self._relay.suspects.on_culprit = self._on_culprit
        self._identity: Identity | None = None
        """That of the engine which last answered."""
        self._arguments: dict[str, Any] | None = None
        """Those of the engine which last served."""
        self._fallback_watch: FallbackWatch | None = None
        if own.fallback:
            backend = Backend(own.name, own.fallback, config.relay, metrics)
            self._relay.fallback = fallback = Fallback(backend, self._backend)
            usable = services.relay_metrics.fallback_usable.labels(own.name)
            self._fallback_watch = FallbackWatch(own.name, fallback, lambda: self._identity, usable)
        self.listener = Listener(self._relay)
        self.overlap = Overlap(self._relay)
        hooks = Hooks(
            self._backend.traffic, self._peers, self._on_change, self._on_start, self._routers
        )
        client = EngineClient(own.upstream, None)
        self.monitor = Monitor(own.name, client, config.health, own, services.health_metrics, hooks)
        self._health_file = HealthFile(
            services.incidents.ledger.state_dir, self.monitor, self._backend.admin_calls
        )
        around = Surroundings(
            lambda: self._arguments,
            self._is_held,
            lambda: [engine._cache_watch for engine in self.engines_behind()],
            lambda: [router._cache_watch for router in self.routers_before()],
        )
        self._cache_watch: CacheWatch = CacheWatch(
            self.monitor, config, services.integrity_metrics, around
        )
        self.prober = self._cache_watch.prober
        self._backend.finish_probes = self._cache_watch.finish_probes
        self.degradation = DegradationWatch(
            self.monitor,
            self._backend,
            metrics.gaps,
            config.degraded,
            services.degradation_metrics,
            lambda: any(not peer.ready for peer in self._peers().values()),
        )
        self.child = Child(command, self.monitor.log.feed) if command else None
        self.reconfigure(own, config)

    def reconfigure(self, own: EngineConfig, config: Config) -> None:
        self._own = own
        self._judge.settings, self._parser = config.inspection, config.repair.parser
        self._relay.reconfigure(config.relay, config.repair if config.mode is Mode.REPAIR else None)
        self.monitor.settings = config.health
        self._spike_threshold = config.spikes.threshold
        self._cache_watch.reconfigure(config)
        self.degradation.detector.settings = config.degraded
        self.monitor.client.api_key = own.api_key.get_secret_value() if own.api_key else None
        if self._fallback_watch:
            self._fallback_watch.client.api_key = self.monitor.client.api_key
        self._config = config
        self._use_secrets()

    def _use_secrets(self) -> None:
        proofs = self._relay.proofs
        keys = self._services.incidents.stored_key, *self._services.users_keys
        proofs.use(marking_secrets(self._config, *keys))
        self.monitor.client.proof = proofs.value.decode()
        if self._fallback_watch:
            self._fallback_watch.client.proof = proofs.value.decode()

    def work(self) -> list[Coroutine[None, None, None]]:
        self._health_file.load()
        self._use_secrets()  # The stored key has been read by now, and so have the incidents.
        for culprit in stored_culprits(self._services.incidents.ledger, self.name):
            self._relay.suspects.refuse(culprit)
        work = [
            self.monitor.run(),
            self._health_file.run(),
            self.prober.run(),
            self.degradation.run(),
        ]
        return [*work, self._fallback_watch.run()] if self._fallback_watch else work

    def take_over(self, pid: int | None, *, ready: bool, has_served: bool) -> None:
        """Go on from another watchdog's last assessment, so that the gate stays as it was."""
        self._failed_before = not ready and self._services.recovery().engines[self.name].has_served
        self.monitor.take_over(pid, ready=ready, has_served=has_served)

    def trust_fallback(self) -> None:
        """Use it until its first check, since the watchdog before this one found it usable."""
        if self._relay.fallback:
            self._relay.fallback.problem = None

    def for_recovery(self) -> EngineHandles:
        return EngineHandles(
            self.name,
            self.upstream,
            self._own.restart,
            self.monitor,
            self._recovery_relay,
            self._save_evidence,
            lambda: self._services.incidents.spiking(self.name),
            lambda: self._spike_threshold,
            self.prober,
            self._cache_watch.fault_behind,
            self.child,
            self._culprits_found,
        )

    def _on_culprit(self, culprit: Culprit) -> None:
        self._services.incidents.on_culprit(self.name, culprit)
        # This may allow a restart that the budget forbade, for which requests should wait.
        asyncio.get_running_loop().call_soon(self._sync_all)

    def _culprits_found(self) -> int:
        return sum(len(e._relay.suspects.culprits()) for e in (self, *self.routers_before()))

    @property
    def ready(self) -> bool:
        """Whether it has served and is in service. `/health` on the relay uses `in_service` too."""
        found = self.monitor.assessment
        return found.ready and not found.keeps_clients_waiting and self._relay.in_service

    @property
    def identity(self) -> Identity | None:
        return self._identity

    @property
    def role(self) -> Role:
        return self.monitor.assessment.role

    def engines_behind(self) -> list["EngineRuntime"]:
        """The watched engines to which this router sends requests. Any other engine has none."""
        if self.role is not Role.ROUTER:
            return []
        engines = self._services.engines
        roles = {name: each.role for name, each in engines.items()}
        return [engines[name] for name in behind_router(self._own.peers, roles)]

    def served_model(self) -> ServedModel:
        """A router serves the model of the engines behind it, and a fallback must have the same."""
        described = [
            {**(engine._arguments or {}), **identity.model_facts}
            for engine in (*self.engines_behind(), self)
            if (identity := engine.monitor.identity or engine._identity)
        ]
        return ServedModel.of(described, self._parser)

    def routers_before(self) -> list["EngineRuntime"]:
        return [each for each in self._services.engines.values() if self in each.engines_behind()]

    @property
    def covered(self) -> bool:
        """Whether it is not ready, but a ready router has a ready engine to use in its place."""
        return not self.ready and any(
            router.ready and sibling.ready and sibling.role is self.role
            for router in self.routers_before()
            for sibling in router.engines_behind()
        )

    def status(self) -> dict[str, Any]:
        described = self.monitor.described().as_json()
        del described["evidence"]["log"]  # The log may hold text, and this route needs no token.
        repairs = self._relay.repair and self._relay.inspects and self.monitor.identity
        if repairs and not self.served_model().is_known:
            described["notes"] = [*described["notes"], _FORMAT_UNKNOWN]
        return {
            "name": self.name,
            **described,
            "ready": self.ready,
            "covered": self.covered,
            "engines_behind": [engine.name for engine in self.engines_behind()],
            "upstream": self.upstream,
            "relay": self.listener.status(),
            "quality": self._services.incidents.quality(self.name),
            "integrity": self.prober.status(),
            "degradation": self.degradation.status(),
            "recovery": self._services.recovery().status(self.name),
        }

    def sync_relay(self) -> None:
        """Tell the relay whether the engine has failed, and whether to hold requests for it."""
        if self._relay.handed_over:
            return  # The new process gives the orders.
        assessment, service = self.monitor.assessment, self._judge_service()
        failed, coming = self._failed, self._services.recovery().restart_coming(self.name)
        if self.role is Role.ROUTER and assessment.follows_peer:
            failed = False  # What the engines behind it do is known sooner from the service.
        if not failed:
            coming = service.restart_coming or (coming and not service.failed)
        elif service.failed:
            coming = coming and service.restart_coming
        self._abandon_stale()
        self._identity = self.monitor.identity or self._identity
        # A router has the model, the parser and the load time of the engines behind it.
        engines, wanted = self.engines_behind() or [self], self._recovery_relay
        flags = [engine._arguments or {} for engine in engines]
        entering = [e for e in (self, *self.engines_behind()) if self._backend in e._entrances()]
        remedies = [engine._recovery_relay for engine in entering]
        stall = stall_of(assessment, self._backend.settings.move_after)
        orders = RelayOrders(
            failed=failed or service.failed,
            partly=assessment.partial,
            stalled=stall.whole,
            stalled_ranks=stall.ranks,
            others_flow=stall.others_flow,
            canary_passed_at=self.monitor.canary_passed_at,
            restart_coming=coming,
            held=wanted.held or service.held,
            draining=wanted.draining,
            cap=min((each.limit for each in remedies if each.limit is not None), default=None),
            bypass=any(each.bypass for each in remedies),
            abandoned_before=wanted.abandoned_before,
            load_time=max(self._services.recovery().load_time(e.name) or 0.0 for e in engines),
            is_router=self.role is Role.ROUTER,
            half_of_a_pair=self.role.is_disaggregated,
            model=" ".join(sorted({e._identity.model_path for e in engines if e._identity})),
            tool_parser=max(str(each.get("tool_call_parser") or "") for each in flags),
            stores_responses=any(each.get("enable_response_store") for each in flags),
        )
        self._backend.apply(orders)

    def _sync_all(self) -> None:
        for engine in (self, *self.routers_before()):
            engine.sync_relay()

    @property
    def _failed(self) -> bool:
        """Whether it is wedged, down, or starting after it had served."""
        state, recovery = self.monitor.assessment.state, self._services.recovery()
        restarting = state is State.STARTING and recovery.engines[self.name].has_served
        self._failed_before &= state is not State.HEALTHY and not self.monitor.served
        return state in FAILED_STATES or restarting or self._failed_before

    def _as_member(self) -> Member:
        assessment = self.monitor.assessment
        return Member(
            self.role,
            serves=assessment.serves,
            failed=self._failed,
            waits_for_peer=assessment.reason is HealthReason.PEER_STUCK,
            gone=self.monitor.is_gone,
            held=self._recovery_relay.held,
            restart_coming=self._services.recovery().restart_coming(self.name),
        )

    def _as_router(self) -> Router:
        regular = all(engine.role is Role.REGULAR for engine in self.engines_behind())
        assumed = regular and self._own.peers is None
        return Router(self.monitor.canary_passed_at, self.monitor.takes_canaries, assumed)

    def _judge_service(self) -> Service:
        if self.role is Role.ROUTER:
            members = [engine._as_member() for engine in self.engines_behind()]
            self._service = judge_service(self._service, members, self._as_router(), monotonic())
            self.monitor.want_canary(self._service.since if self._service.failed else None)
        return self._service

    def _abandon_stale(self) -> None:
        if self._service.stale_before is not None:
            requests = self._backend.traffic().requests
            self._service, cut = take_stale(self._service, self._as_router(), requests, monotonic())
            if cut is not None:
                self._recovery_relay.abandoned_before = cut

    def _traffic(self) -> Traffic:
        own = self._backend.traffic()
        return replace(own, requests=(*own.requests, *self._routed_requests()))

    def _routed_requests(self) -> list[OpenRequest]:
        """The requests at the routers that are held for this engine, if they can still finish."""
        found: list[OpenRequest] = []
        for router in self.routers_before():
            if router._service.held or router._service.failed:
                ready = [(e.role, e.monitor.assessment.ready) for e in router.engines_behind()]
                requests = router._backend.traffic().requests
                found += worth_waiting_for(self.role, ready, requests, monotonic())
        return found

    def _entrances(self) -> list[Backend]:
        """The relay that reads this engine's responses, since they show whether a remedy works."""
        routers = [router for router in self.routers_before() if router._own.listen]
        engines = routers if routers and not self._counts_tokens else [self]
        return [engine._backend for engine in engines if engine._own.listen]

    def _is_held(self) -> bool:
        paused = self._services.recovery().is_paused(self.name)
        return paused or self._recovery_relay.held or not self._relay.in_service

    @property
    def _counts_tokens(self) -> bool:
        """Whether a relay of its own reads its responses. Otherwise its router's count is used."""
        return bool(self._own.listen) and self._relay.inspects

    async def _save_evidence(self) -> None:
        await self._services.incidents.save_evidence(self.name, self.monitor.collect_evidence)

    def _named_or_all(self) -> list["EngineRuntime"]:
        """The engines that `peers` names, or else all the others."""
        named = self._services.engines if self._own.peers is None else self._own.peers
        return [self._services.engines[name] for name in named if name != self.name]

    def _peers(self) -> dict[str, Assessment]:
        peers = self.engines_behind()
        if self.role.is_disaggregated:
            peers = self._named_or_all()
            if self._own.peers is None:
                peers = [p for p in peers if p.role.is_disaggregated and p.role is not self.role]
        return {peer.name: peer.monitor.assessment for peer in peers}

    def _routers(self) -> list[Assessment]:
        return [router.monitor.assessment for router in self.routers_before()]

    def _on_change(self, assessment: Assessment) -> None:
        if (skipped := self._state_log.admit(assessment, monotonic())) is not None:
            level = log.error if assessment.state in FAILED_STATES else log.info
            level(
                f"engine {assessment.state}",
                engine=self.name,
                reason=assessment.summary,
                reason_code=assessment.reason.value,
                **({"times_not_logged": skipped} if skipped else {}),
            )
        self._services.incidents.on_assessment(self.name, assessment)
        self._services.recovery().on_assessment(self.name, assessment)
        self._sync_all()
        if assessment.state in FAILED_STATES and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save_evidence())

    def _on_start(self, identity: Identity, version: str | None, arguments: dict[str, Any]) -> None:
        if self._arguments is not None and flags_differ(self._arguments, arguments):
            for engine in (self, *self.routers_before()):
                engine.degradation.detector.forget_record()
        self._arguments = arguments
        self._cached_tokens.on_launch()
        self._relay.inspects = identity.role is not Role.PREFILL
        self._services.incidents.on_engine_start(self.name, version, arguments)

    def _for_remedies(self, judgement: Judgement, meta: RequestMeta) -> JudgedResponse | None:
        if meta.replayed or judgement.verdict is None:
            return None
        engines = self.engines_behind() or [self]
        reported = all((each._arguments or {}).get("enable_cache_report") for each in engines)
        cached = self._cached_tokens.were_read(meta.api, judgement.usage, reported=reported)
        bare = any(not e._own.listen and e.role is not Role.DECODE for e in self.engines_behind())
        has_tools, dropped = judgement.request.tools > 0, bare and meta.api in LOST_IN_ROUTER
        bad = judgement.bad and engine_fault(judgement) is not None
        return JudgedResponse(meta.sent_at, bad, has_tools, cached, dropped)

    def on_response(self, judgement: Judgement, request: bytes, meta: RequestMeta) -> None:
        if self.forward:
            self.forward(judgement, request, meta)
            return
        response = self._for_remedies(judgement, meta)
        for engine in (self, *(e for e in self.engines_behind() if not e._counts_tokens)):
            if response:
                self._services.recovery().remedies[engine.name].on_response(response)
            engine.prober.budget.note_client_tokens(
                0 if meta.replayed else judgement.usage.computed
            )
        self._services.incidents.on_response(self.name, judgement, request, meta, self.monitor.load)
