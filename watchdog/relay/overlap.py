"""Keeps two relays of one engine in step, while an old process finishes after an upgrade.

The newer relay gives orders, since only its process watches the engine. The older one reports its
requests, so that they count as evidence, against a cap, and in the wait before a restart.
"""

from time import monotonic

from msgspec import Struct
from msgspec.structs import asdict, replace

from ..common.traffic import AdminCall, OpenRequest
from .backends.fallback import Fallback
from .backends.orders import RelayOrders
from .context import RelayContext

_LEARNT_FROM_THE_ENGINE = ("half_of_a_pair", "model", "tool_parser", "stores_responses")


class ForwardedOrders(RelayOrders, frozen=True, kw_only=True):
    active: int = 0
    """How many requests the newer process has at the engine."""
    fallback_problem: str | None = None
    fallback_given_up_at: float | None = None
    checks_fallback: bool = True
    """False if the older relay's fallback is not the one that the newer process checks."""


class RelayReport(Struct, frozen=True):
    requests: tuple[OpenRequest, ...] = ()
    active: int = 0
    held: int = 0
    last_output: float | None = None
    admin_calls: tuple[AdminCall, ...] = ()
    fallback: str | None = None
    """Its address."""


class Overlap:
    """A relay is the newer one after the upgrade that started it, and the older after the next."""

    def __init__(self, context: RelayContext) -> None:
        self.older = RelayReport()
        self.outputs_count_from = 0.0
        """Output from before an outage must not be taken for a sign of life."""
        self._context = context
        self._orders = ForwardedOrders()
        self._checked_at = monotonic()

    @property
    def fallback_usable(self) -> bool:
        return bool(self._context.fallback and self._context.fallback.usable)

    @property
    def fallback_url(self) -> str | None:
        return self._context.fallback.backend.url if self._context.fallback else None

    @property
    def shared_fallback(self) -> Fallback | None:
        """What is found out about a fallback holds for the older relay only at the same address."""
        return self._context.fallback if self.fallback_url == self.older.fallback else None

    def give_up_unchecked(self, hung_after: float) -> None:
        """Requests stay at a fallback that nobody checks only for as long as it sends output."""
        fallback, now = self._context.fallback, monotonic()
        if self._orders.checks_fallback or not fallback:
            self._checked_at = now
        elif now - max(self._checked_at, fallback.backend.traffic().last_output or 0) > hung_after:
            fallback.give_up(now)

    def orders(self) -> ForwardedOrders:
        backend, fallback = self._context.backend, self.shared_fallback
        return ForwardedOrders(
            **{name: getattr(backend.orders, name) for name in RelayOrders.__struct_fields__},
            active=len(backend.gate.active),
            fallback_problem=fallback.problem if fallback else "It is no longer configured.",
            fallback_given_up_at=fallback.backend.orders.abandoned_before if fallback else None,
            checks_fallback=bool(fallback),
        )

    def obey(self, orders: ForwardedOrders) -> None:
        backend, before, self._orders = self._context.backend, self._orders, orders
        # The engine may not have answered the new process yet.
        known = asdict(backend.orders)
        kept = {name: known[name] for name in _LEARNT_FROM_THE_ENGINE if not getattr(orders, name)}
        backend.apply(replace(orders, **kept))
        self._share_cap()
        if fallback := self._context.fallback:
            fallback.problem = orders.fallback_problem
            if orders.fallback_given_up_at != before.fallback_given_up_at:
                fallback.give_up(monotonic())

    def report(self) -> RelayReport:
        backend = self._context.backend
        traffic = backend.traffic()
        return RelayReport(
            traffic.requests,
            len(backend.gate.active),
            len(backend.gate.held),
            traffic.last_output,
            traffic.admin_calls,
            self.fallback_url,
        )

    def take_report(self, report: RelayReport) -> None:
        backend, self.older = self._context.backend, report
        backend.inherited = tuple(
            replace(each, last_output=self._counted(each.last_output)) for each in report.requests
        )
        if output := self._counted(report.last_output):
            backend.last_output = max(backend.last_output or output, output)
        backend.admin_calls.inherit(report.admin_calls)
        self._share_cap()

    def _counted(self, output: float | None) -> float | None:
        return output if output is not None and output >= self.outputs_count_from else None

    def _share_cap(self) -> None:
        """What the older process holds has waited longest, so room is kept for it."""
        waiting = self.older.active + self.older.held
        self._context.backend.gate.elsewhere = waiting + self._orders.active
