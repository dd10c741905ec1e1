"""Wires one engine to other watchdogs: as a router to its engines', or else to its routers'."""

import asyncio
import math
import socket
from dataclasses import replace
from time import monotonic
from typing import Protocol

from ...checks.cache.prober import Prober
from ...checks.cache.reads import Fault
from ...checks.health.monitor import Monitor
from ...checks.health.routed_service import RoutedEngine
from ...common.culprits import RequestLabel
from ...engine.client import EngineClient
from ...engine.roles import Role
from ...engine.topology import Topology
from ...incidents.culprits import name_culprit
from ...incidents.joining import Elsewhere
from ...incidents.service import IncidentService
from ...recovery.interfaces import PartnerState
from ...relay.context import RelayContext
from ...relay.turn.generation import Generation
from ...store.epochs import flags_differ
from ...store.records import IncidentKind
from ..config.model import EngineConfig
from ..degradation_watch import DegradationWatch
from .discovery import Discovery
from .messages import READY_ROUTE, REPORT_ROUTE, Description, EngineReport, in_brief
from .reporting import Reporting
from .roster import Behind

_DEFAULT_NAME = EngineConfig.model_fields["name"].default
_MAX_CULPRITS = 8
_TICK = 2.0


class _Director(Protocol):
    def as_member(self) -> RoutedEngine: ...
    def give_orders(self) -> None: ...


class LinkedEngine(Protocol):
    name: str
    own: EngineConfig
    relay: RelayContext
    monitor: Monitor
    prober: Prober
    degradation: DegradationWatch

    def as_partner(self) -> PartnerState: ...
    @property
    def director(self) -> _Director: ...
    @property
    def ready(self) -> bool: ...
    @property
    def fault(self) -> Fault | None: ...
    @property
    def description(self) -> Description: ...


class FleetLink:
    def __init__(
        self,
        engine: LinkedEngine,
        client: EngineClient,
        topology: Topology,
        incidents: IncidentService,
    ) -> None:
        self._engine, self._topology, self._incidents = engine, topology, incidents
        # Engines that were given no name are told apart by their hosts, which are their pods.
        self._name = socket.gethostname() if engine.name == _DEFAULT_NAME else engine.name
        self.discovery = Discovery(
            client,
            engine.relay.proofs,
            self._report,
            self._on_members,
            lambda: engine.monitor.canary_passed_at,
        )
        self.reporting = Reporting(engine.relay.proofs, self._report)
        self._recorded: dict[Role, Description] = {}
        self._culprits: set[RequestLabel] = set()
        engine.relay.own_routes = {
            REPORT_ROUTE: self._answer,
            READY_ROUTE: lambda _: (200 if engine.ready else 503, b""),
        }

    @property
    def discovers(self) -> bool:
        return self._topology.discovers(self._engine.name)

    @property
    def behind(self) -> Behind:
        return self.discovery.behind

    @property
    def is_probed_elsewhere(self) -> bool:
        """Whether its router's watchdog probes it, or each of its engines' own watchdogs."""
        if engines := self.behind.engines:
            return not self.behind.unwatched and all(each.probed for each in engines)
        is_half = self._engine.monitor.assessment.role.is_disaggregated
        return is_half and any(each.probed for each in self.reporting.routers)

    async def run(self) -> None:
        if self.discovers:
            await self.discovery.run()
        while True:
            await asyncio.sleep(_TICK)  # A router's word also runs out.
            self._follow_routers()

    def _answer(self, question: bytes) -> tuple[int, bytes]:
        answer = self.reporting.answer(question)
        self._follow_routers()
        return answer

    def _report(self) -> EngineReport:
        engine = self._engine
        incidents = self._incidents.ledger.unresolved(engine.name)
        culprits = engine.relay.suspects.culprits()[-_MAX_CULPRITS:]
        return EngineReport(
            name=self._name,
            assessment=in_brief(engine.monitor.assessment),
            routed=engine.director.as_member(),
            description=None if self.discovers else engine.description,
            has_relay=bool(engine.own.listen),
            inspects=engine.relay.inspects,
            in_service=engine.relay.in_service,
            drained=engine.relay.backend.orders.draining,
            open_since=self._open_since(),
            probed=not engine.prober.unavailable,
            window=engine.monitor.probe_window(),
            fault=engine.fault,
            outage_is_paged=any(each.kind.is_outage for each in incidents),
            open_incidents=frozenset((each.kind, each.reason_code) for each in incidents),
            partner=replace(engine.as_partner(), name=self._name),
            culprits=tuple(self._incidents.masked(each.request) for each in culprits),
        )

    def _open_since(self) -> float:
        backends = self._engine.relay.backends
        if any(each.gate.held or each.inherited or each.in_trouble for each in backends):
            return -math.inf
        active = (each for backend in backends for each in backend.gate.active)
        arrivals = (each.arrived_at for each in active if isinstance(each, Generation))
        return min(arrivals, default=monotonic())

    def notes(self, *, paused: bool) -> list[str]:
        notes = self.discovery.notes()
        for each in self.behind.engines:
            if each.role.is_disaggregated and (each.routed.cap or each.routed.bypass):
                remedy = "a bypass of the cache" if each.routed.bypass else "a cap"
                notes.append(f"{each.name} has ordered {remedy}, which applies to all requests.")
        if paused and self.behind.engines:
            notes.append("This pause does not stop its engines' restarts. Pause those there.")
        return notes

    def _on_members(self) -> None:
        name, engines, now = self._engine.name, self.behind.engines, monotonic()
        self._engine.director.give_orders()
        if self.behind.lost_before is not None:
            self._engine.degradation.lost.give_up_before(self.behind.lost_before, now)
        limit = self._engine.monitor.settings.wedged_after
        gone = [each for each in self.behind.gone if each.failing_for(now) >= limit]
        shared = {
            IncidentKind.LEAK_SPIKE: any(each.inspects for each in engines),
            IncidentKind.DEGRADED: any(each.in_service for each in engines),
        }
        self._incidents.joining.elsewhere[name] = Elsewhere(
            frozenset(filter(shared.get, shared)),
            frozenset(found for each in engines for found in each.open_incidents),
            self.behind.sole_prefill,
            tuple(sorted((each.failing_since or now, each.name) for each in gone)),
        )
        for each in self.behind.typical:
            if each.description:
                self._record(each.role, each.description)

    def _record(self, role: Role, found: Description) -> None:
        """The engine that started last stands for its role."""
        before, engine = self._recorded.get(role, Description()), self._engine
        if found.arguments is None or found.served_at <= before.served_at:
            return
        self._recorded[role] = found
        if before.arguments is not None and flags_differ(before.arguments, found.arguments):
            engine.degradation.detector.forget_record()
        self._incidents.on_member_start(engine.name, role, found.version, found.arguments)

    def _follow_routers(self) -> None:
        name, routers, ledger = self._engine.name, self.reporting.routers, self._incidents.ledger
        is_routed = any(each.has_relay for each in routers)
        if is_routed != self._topology.engines[name].routed_elsewhere:
            self._topology.learn_routing(name, elsewhere=is_routed)
            self._engine.relay.inspects = self._topology.reads_responses(name)
        culprits = {request: each.name for each in routers for request in each.culprits}
        if ledger.open_incident(name, IncidentKind.WEDGE, IncidentKind.DOWN):
            for request in culprits.keys() - self._culprits:
                name_culprit(ledger, [name], culprits[request], request)
        self._culprits = set(culprits)
