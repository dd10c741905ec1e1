"""Keeps two relays of one engine in step, while an old process finishes after an upgrade.

The newer relay gives orders, since only its process watches the engine. The older one reports its
requests, so that they count as evidence, against a cap, and in the wait before a restart.
"""

from time import monotonic

from msgspec import Struct

from ..common.traffic import AdminCall, OpenRequest
from .backends.diversion import StalledPart
from .backends.fallback import Fallback
from .context import RelayContext


class RelayOrders(Struct, frozen=True):
    failed: bool = False
    partly: bool = False
    restart_coming: bool = False
    held: bool = False
    draining: bool = False
    bypass: bool = False
    cap: int | None = None
    active: int = 0
    """How many requests the newer processes have at the engine."""
    stalled: bool = False
    stalled_ranks: frozenset[int] = frozenset()
    others_flow: bool = False
    abandoned_before: float | None = None
    fallback_problem: str | None = None
    fallback_given_up_at: float | None = None
    checks_fallback: bool = True
    """False if the older relay's fallback is not the one that the newest process checks."""
    model: str = ""
    """What the engine serves now, which a restart may have changed."""


class ReportedRequest(Struct, frozen=True):
    """An `OpenRequest` whose fields go by name, so that a later release can add to them."""

    sent_at: float
    last_output: float | None
    streamed: bool
    has_tools: bool
    dp_rank: int | None
    size: int
    client_blocked: bool


class ReportedCall(Struct, frozen=True):
    """The same for an `AdminCall`."""

    path: str
    sent_at: float
    ended_at: float | None
    status: int | None
    tags: frozenset[str]


class RelayReport(Struct, frozen=True):
    requests: tuple[ReportedRequest, ...] = ()
    active: int = 0
    held: int = 0
    last_output: float | None = None
    admin_calls: tuple[ReportedCall, ...] = ()
    fallback: str | None = None
    """Its address."""


class Overlap:
    """After repeated upgrades, one relay may have both an older and a newer one."""

    def __init__(self, context: RelayContext) -> None:
        self.older = RelayReport()
        self.outputs_count_from = 0.0
        """Output from before an outage must not be taken for a sign of life."""
        self._context = context
        self._orders = RelayOrders()
        self._checked_at = monotonic()

    @property
    def fallback_usable(self) -> bool:
        return bool(self._context.fallback and self._context.fallback.usable)

    @property
    def shared_fallback(self) -> Fallback | None:
        """What is found out about a fallback holds for the older relay only at the same address."""
        fallback = self._context.fallback
        return fallback if fallback and fallback.backend.url == self.older.fallback else None

    def give_up_unchecked(self, hung_after: float) -> None:
        """Requests stay at a fallback that nobody checks only for as long as it sends output."""
        fallback, now = self._context.fallback, monotonic()
        if self._orders.checks_fallback or not fallback:
            self._checked_at = now
        elif now - max(self._checked_at, fallback.backend.traffic().last_output or 0) > hung_after:
            fallback.backend.give_up()

    def orders(self) -> RelayOrders:
        backend, fallback = self._context.backend, self.shared_fallback
        return RelayOrders(
            *backend.controls,
            draining=backend.draining,
            bypass=backend.cache_bypass.on,
            cap=backend.gate.cap,
            active=len(backend.gate.active) + self._orders.active,
            stalled=backend.stall.whole,
            stalled_ranks=backend.stall.ranks,
            others_flow=backend.stall.others_flow,
            abandoned_before=backend.abandoned_before,
            fallback_problem=fallback.problem if fallback else "It is no longer configured.",
            fallback_given_up_at=fallback.backend.given_up_at if fallback else None,
            checks_fallback=bool(fallback) and self._orders.checks_fallback,
            model=backend.model,
        )

    def obey(self, orders: RelayOrders) -> None:
        backend, before, self._orders = self._context.backend, self._orders, orders
        backend.model = orders.model or backend.model
        backend.hold(orders.held)
        backend.set_engine(
            failed=orders.failed, partly=orders.partly, restart_coming=orders.restart_coming
        )
        backend.drain(orders.draining)
        backend.cap(orders.cap)
        backend.cache_bypass.on = orders.bypass
        backend.stall = StalledPart(orders.stalled, orders.stalled_ranks, orders.others_flow)
        self._share_cap()
        if orders.abandoned_before and orders.abandoned_before != before.abandoned_before:
            backend.abandon(orders.abandoned_before)
        if fallback := self._context.fallback:
            fallback.problem = orders.fallback_problem
            if orders.fallback_given_up_at != before.fallback_given_up_at:
                fallback.backend.give_up()

    def report(self) -> RelayReport:
        backend, fallback = self._context.backend, self._context.fallback
        traffic = backend.traffic()
        return RelayReport(
            tuple(
                ReportedRequest(*(getattr(each, name) for name in ReportedRequest.__match_args__))
                for each in traffic.requests
            ),
            len(backend.gate.active) + self.older.active,
            len(backend.gate.held) + self.older.held,
            traffic.last_output,
            tuple(
                ReportedCall(each.path, each.sent_at, each.ended_at, each.status, each.tags)
                for each in traffic.admin_calls
            ),
            fallback.backend.url if fallback else None,
        )

    def take_report(self, report: RelayReport) -> None:
        backend, self.older = self._context.backend, report
        backend.inherited = tuple(
            OpenRequest(
                each.sent_at,
                self._counted(each.last_output),
                each.streamed,
                each.has_tools,
                each.dp_rank,
                each.size,
                each.client_blocked,
            )
            for each in report.requests
        )
        if output := self._counted(report.last_output):
            backend.last_output = max(backend.last_output or output, output)
        backend.admin_calls.inherit(
            AdminCall(each.path, each.sent_at, each.ended_at, each.status, each.tags)
            for each in report.admin_calls
        )
        self._share_cap()

    def _counted(self, output: float | None) -> float | None:
        return output if output is not None and output >= self.outputs_count_from else None

    def _share_cap(self) -> None:
        """What an older process holds has waited longest, so room is kept for it."""
        waiting = self.older.active + self.older.held
        self._context.backend.gate.elsewhere = waiting + self._orders.active
