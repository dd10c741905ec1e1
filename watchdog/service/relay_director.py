"""Gathers what health and recovery say of an engine into the orders for its relay."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from time import monotonic
from typing import Protocol

from msgspec import structs

from ..checks.health.assessment import (
    FAILED_STATES,
    Assessment,
    HealthReason,
    RankAssessment,
    State,
)
from ..checks.health.monitor import Monitor
from ..checks.health.routed_service import (
    RoutedEngine,
    RouterFacts,
    ServiceState,
    judge_service,
    take_stale,
    worth_waiting_for,
)
from ..common.traffic import Traffic
from ..engine.roles import Role
from ..engine.topology import Topology
from ..recovery.service import Recovery
from ..relay.backends.diversion import StalledPart
from ..relay.backends.orders import RelayOrders
from ..relay.context import RelayContext
from .fleet.link import FleetLink
from .fleet.messages import Description


class DirectedEngine(Protocol):
    name: str
    relay: RelayContext
    monitor: Monitor
    director: "RelayDirector"
    fleet: FleetLink

    def servers(self) -> Sequence[Description]: ...
    @property
    def role(self) -> Role: ...
    @property
    def behind(self) -> Sequence["DirectedEngine"]: ...
    @property
    def routers(self) -> Sequence["DirectedEngine"]: ...
    @property
    def entering(self) -> Sequence["DirectedEngine"]: ...
    def named(self, names: Iterable[str]) -> Sequence["DirectedEngine"]: ...


def stall_of(assessment: Assessment, move_after: float) -> StalledPart:
    def is_stalled(found: Assessment | RankAssessment) -> bool:
        long_enough = found.state is State.SUSPECT and found.stalled_for >= move_after
        return long_enough or found.state is State.WEDGED

    ranks = assessment.ranks
    stalled = frozenset(rank.dp_rank for rank in ranks if is_stalled(rank))
    whole = len(stalled) == len(ranks) and is_stalled(assessment)
    others_flow = all(rank.dp_rank in stalled or rank.state is State.HEALTHY for rank in ranks)
    return StalledPart(whole, stalled, others_flow)


class RelayDirector:
    def __init__(
        self, engine: DirectedEngine, topology: Topology, recovery: Callable[[], Recovery]
    ) -> None:
        self._engine, self._topology, self._recovery = engine, topology, recovery
        self._name, self._backend = engine.name, engine.relay.backend
        self.wanted = RelayOrders()
        """What recovery has asked for. The cap and the bypass apply at the engine's entrances."""
        self.service = ServiceState()
        """For a router, the state of the engines behind it as a whole."""
        self.answers_probes = False
        """The relay has the engine's own port, which a platform probes for liveness."""
        self.failed_before = False
        """The watchdog before this one found the engine failed, and it has not served since."""

    def sync(self) -> None:
        """Bring this relay up to date, and those of the routers before it."""
        for engine in (self._engine, *self._engine.routers):
            engine.director.give_orders()

    def give_orders(self) -> None:
        if self._engine.relay.handed_over:
            return  # The new process gives them.
        members = [each.director.as_member() for each in self._engine.behind]
        members += [each.routed for each in self._engine.fleet.behind.engines]
        if self._engine.role is Role.ROUTER:
            self._judge_service(members)
        self._backend.apply(self._orders(members))

    def as_member(self) -> RoutedEngine:
        monitor = self._engine.monitor
        return RoutedEngine(
            self._engine.role,
            serves=monitor.assessment.serves,
            failed=self._has_failed(),
            waits_for_peer=monitor.assessment.reason is HealthReason.PEER_STUCK,
            gone=monitor.is_gone,
            held=self.wanted.held,
            restart_coming=self._recovery().restart_coming(self._name),
            load_time=self._recovery().load_time(self._name) or 0.0,
            cap=self.wanted.cap,
            bypass=self.wanted.bypass,
        )

    def _has_failed(self) -> bool:
        """Whether the engine is wedged, down, or starting after it had served."""
        monitor = self._engine.monitor
        state = monitor.assessment.state
        restarting = state is State.STARTING and self._recovery().engines[self._name].has_served
        self.failed_before &= state is not State.HEALTHY and not monitor.served
        return state in FAILED_STATES or restarting or self.failed_before

    def _judge_service(self, members: Sequence[RoutedEngine]) -> None:
        monitor, now = self._engine.monitor, monotonic()
        assumed = self._topology.is_assumed(self._name)
        if self._topology.discovers(self._name):
            assumed = self._engine.fleet.behind.assumed
        router = RouterFacts(monitor.canary_passed_at, monitor.takes_canaries, assumed)
        service = judge_service(self.service, members, router, now)
        monitor.want_canary(service.since if service.failed else None)
        if service.stale_before is not None:
            service, cut = take_stale(service, router, self._backend.traffic().requests, now)
            if cut is not None:
                self.wanted = structs.replace(self.wanted, abandoned_before=cut)
        self.service = service

    def _orders(self, members: Sequence[RoutedEngine]) -> RelayOrders:
        engine, recovery = self._engine, self._recovery()
        assessment, is_router = engine.monitor.assessment, engine.role is Role.ROUTER
        # What the engines behind a router do is known sooner from the service.
        is_theirs = assessment.follows_peer or assessment.reason is HealthReason.ENGINES_GONE
        failed = self._has_failed() and not (is_router and is_theirs)
        coming = recovery.restart_coming(self._name)
        stall = stall_of(assessment, self._backend.settings.move_after)
        remedies: list[RelayOrders | RoutedEngine] = [e.director.wanted for e in engine.entering]
        remedies += [e.routed for e in engine.fleet.behind.engines if e.role.is_disaggregated]
        # A router has the model, the parser and the load time of the engines behind it.
        servers = engine.servers()
        load_times = [each.load_time for each in members] or [recovery.load_time(self._name) or 0.0]
        flags = [server.arguments or {} for server in servers]
        return structs.replace(
            self.wanted,
            failed=failed or self.service.failed,
            partly=assessment.partial,
            stalled=stall.whole,
            stalled_ranks=stall.ranks,
            others_flow=stall.others_flow,
            canary_passed_at=engine.monitor.canary_passed_at,
            restart_coming=self.service.worth_holding(failed=failed, restart_coming=coming),
            held=self.wanted.held or self.service.held,
            cap=min((each.cap for each in remedies if each.cap is not None), default=None),
            bypass=any(each.bypass for each in remedies),
            passes_probes=self.answers_probes and self._is_in_hand(failed=failed, coming=coming),
            load_time=max(load_times),
            is_router=is_router,
            half_of_a_pair=engine.role.is_disaggregated,
            model=" ".join(sorted({e.identity.model_path for e in servers if e.identity})),
            tool_parser=max(str(each.get("tool_call_parser") or "") for each in flags),
            stores_responses=any(each.get("enable_response_store") for each in flags),
        )

    def _is_in_hand(self, *, failed: bool, coming: bool) -> bool:
        """Whether the watchdog sees the engine work, or will restart it if it does not."""
        monitor, target = self._engine.monitor, self._recovery().engines[self._name]
        if failed or self.wanted.held:
            return coming or self._backend.gate.holds
        state = monitor.assessment.state
        return target.has_served and (monitor.takes_canaries or state is not State.HEALTHY)

    # For recovery, whose `RelayHandle` describes these.

    def hold(self, on: bool) -> None:
        self._want(held=on)

    def abandon(self, opened_before: float) -> None:
        self._want(abandoned_before=min(opened_before, monotonic()))

    def drain(self, on: bool) -> None:
        self._want(draining=on)

    def cap(self, limit: int | None) -> None:
        self._want(cap=limit)

    def bypass_cache(self, on: bool) -> None:
        self._want(bypass=on)

    def _want(self, **changes: object) -> None:
        self.wanted = structs.replace(self.wanted, **changes)
        self.sync()

    @property
    def carries_clients(self) -> bool:
        return bool(self._topology.entrances(self._name))

    @property
    def unsalted(self) -> int:
        entrances = self._engine.named(self._topology.entrances(self._name))
        return sum(engine.relay.backend.cache_bypass.unsalted for engine in entrances)

    def traffic(self) -> Traffic:
        """It includes the requests at routers that wait for this engine and can still finish."""
        traffic, role, now = self._backend.traffic(), self._engine.role, monotonic()
        requests = traffic.requests
        for router in self._engine.routers:
            if router.director.service.held or router.director.service.failed:
                ready = [(each.role, each.monitor.assessment.ready) for each in router.behind]
                routed = router.relay.backend.traffic().requests
                requests += worth_waiting_for(role, ready, routed, now)
        return replace(traffic, requests=requests)
