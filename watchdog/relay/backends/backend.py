"""One engine as the relay sees it: its connections, its gate, and the traffic that it has had."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from enum import StrEnum, auto
from time import monotonic
from typing import Protocol

import structlog

from ...common.traffic import OpenRequest, Stay, Traffic
from ..http.fast_path import WriteBatch
from ..http.pool import Pool
from ..http.upstream_connection import UpstreamConnection
from ..metrics import EngineMetrics
from ..settings import RelaySettings
from . import admission, cancel_pacing
from .admin_calls import AdminCalls
from .cache_bypass import CacheBypass
from .orders import RelayOrders
from .suspects import EngineFailure
from .upstream import Upstream

log = structlog.get_logger()

MAX_RANKS = 1024
_MAX_STAYS = 2048


class OpenAttempt(Protocol):
    connection: UpstreamConnection | None

    def interrupt(self, cause: str) -> None: ...


class _Answered(StrEnum):
    OK = auto()
    FAILED = auto()
    ABORTED = auto()


class Backend:
    def __init__(
        self, name: str, url: str, settings: RelaySettings, metrics: EngineMetrics
    ) -> None:
        self.url, self.settings = url, settings
        self.orders = RelayOrders()
        """Only `apply` changes them."""
        self.is_fallback = False
        self.pool = Pool(url, settings, WriteBatch(metrics.gaps))
        self.gate = admission.Gate(settings)
        self.pacer = cancel_pacing.CancelPacer[UpstreamConnection](settings)
        self.cache_bypass = CacheBypass()
        self.finish_probes: Callable[[], Awaitable[None]] | None = None
        """Ends the watchdog's own requests to the engine, before a call that needs it idle."""
        self.attempts: set[OpenAttempt] = set()
        """Those that have a connection to the engine now."""
        self.inherited: tuple[OpenRequest, ...] = ()
        """The requests that the old process still has at the engine, after an upgrade."""
        self.last_output: float | None = None
        self.last_failure: float | None = None
        self.served_sent_at = -math.inf
        self.seeks_lost = False
        """A request has long been silent, so the stays of the others are kept when they end."""
        self.ended_stays: deque[Stay] = deque(maxlen=_MAX_STAYS)
        self.admin_calls = AdminCalls()
        self._outcomes: Counter[_Answered] = Counter()
        self._name = name
        self._metrics = metrics
        self._storms = cancel_pacing.CancelStormDetector()
        self._last_output_by_rank: dict[int, float] = {}
        self._gate_timer: asyncio.TimerHandle | None = None
        self._releases_soon = False
        self._pacer_timer: asyncio.TimerHandle | None = None

    def reconfigure(self, settings: RelaySettings) -> None:
        self.settings = self.pool.settings = self.gate.settings = self.pacer.settings = settings

    # The engine's state.

    def apply(self, orders: RelayOrders) -> None:
        """Act on what has changed since the last orders."""
        before, self.orders = self.orders, orders
        self.cache_bypass.on = orders.bypass
        self.gate.apply(orders, monotonic())
        if orders.failed and not (before.failed or orders.held):  # A planned restart is held.
            self.note_failure(partly=orders.partly)
        elif before.failed and not orders.failed:
            self.gate.probation.forget_lost()
        # This comes last, so that the requests which it cuts wait at a closed gate.
        if orders.abandoned_before and orders.abandoned_before != before.abandoned_before:
            self._abandon(orders.abandoned_before)

    def note_failure(self, *, partly: bool = False) -> None:
        """The engine has crashed or wedged, and a request may be the cause."""
        self.gate.note_failure(self.url, self.failure(partly=partly))

    def failure(self, *, partly: bool) -> EngineFailure:
        self.traffic()  # This brings `last_output` up to date.
        self.gate.probation.worked_at = self.worked_at
        return EngineFailure(monotonic(), self.worked_at, partly)

    def _abandon(self, opened_before: float) -> None:
        self.pool.close_idle(monotonic())
        for attempt in list(self.attempts):
            if attempt.connection and attempt.connection.opened_at < opened_before:
                attempt.interrupt("stopped answering" if self.is_fallback else "was restarted")

    @property
    def kind(self) -> Upstream:
        if self.is_fallback:
            return Upstream.FALLBACK
        return Upstream.ROUTER if self.orders.is_router else Upstream.ENGINE

    @property
    def in_service(self) -> bool:
        orders = self.orders
        return not (orders.failed or orders.held or orders.draining)

    @property
    def is_out(self) -> bool:
        """Whether a request that was sent here now would make no progress."""
        return self.gate.engine_unavailable or self.orders.stalled

    @property
    def in_trouble(self) -> bool:
        orders = self.orders
        return orders.failed or orders.held or orders.stalled or bool(orders.stalled_ranks)

    @property
    def worked_at(self) -> float:
        """When the engine last gave output, to a client or to the watchdog."""
        return max(self.last_output or -math.inf, self.orders.canary_passed_at)

    # The traffic, as evidence for health.

    def traffic(self) -> Traffic:
        requests = tuple(found for waiter in self.gate.active if (found := waiter.describe()))
        requests += self.inherited
        for request in requests:
            if request.last_output is not None:
                self.last_output = max(self.last_output or 0, request.last_output)
                self.note_rank_output(request.dp_rank, request.last_output)
        return Traffic(
            requests=requests,
            last_output=self.last_output,
            last_output_by_rank=dict(self._last_output_by_rank),
            admin_calls=self.admin_calls.latest(),
            last_failure=self.last_failure,
            cancels=tuple(self._storms.times),
            last_storm=self._storms.last,
            served_sent_at=self.served_sent_at,
        )

    def note_rank_output(self, rank: int | None, at: float) -> None:
        if rank is not None and 0 <= rank < MAX_RANKS:
            self._last_output_by_rank[rank] = max(at, self._last_output_by_rank.get(rank, at))

    def note_outcome(self, *, failed: bool, aborted: bool) -> None:
        how = _Answered.FAILED if failed else _Answered.ABORTED if aborted else _Answered.OK
        self._outcomes[how] += 1

    def take_outcomes(self) -> tuple[int, int, int]:
        """How many requests have failed, been aborted and succeeded since the last call."""
        counts, self._outcomes = self._outcomes, Counter()
        return counts[_Answered.FAILED], counts[_Answered.ABORTED], counts[_Answered.OK]

    def note_lost(self, stay: Stay) -> None:
        self._metrics.lost.inc()
        log.warning(
            "the engine no longer has a request",
            engine=self._name,
            silent_for=round(monotonic() - stay.quiet_since),
            had_output=stay.output is not None,
        )

    def note_hang_up(self) -> None:
        self._metrics.cancellations.inc()
        if self._storms.add(monotonic(), self.settings.storm_size):
            self._metrics.storms.inc()
            log.warning("cancel storm", engine=self._name, paced=self.settings.pace_cancels)

    # The gate and the pacer take the time as an argument, so their timers are here.

    def enter(self, waiter: admission.Waiter) -> None:
        self.gate.enter(waiter, monotonic())
        self._schedule_release()

    def leave(self, waiter: admission.Waiter) -> None:
        self.gate.leave(waiter)
        if self.gate.held and not self._releases_soon:
            self._releases_soon = True
            asyncio.get_running_loop().call_soon(self._release_after_leaving)

    def _release_after_leaving(self) -> None:
        self._releases_soon = False
        self.gate.release(monotonic())

    def _schedule_release(self) -> None:
        if self.gate.held and self._gate_timer is None:
            self._gate_timer = asyncio.get_running_loop().call_later(admission.TICK, self._release)

    def _release(self) -> None:
        self._gate_timer = None
        self.gate.probation.worked_at = self.worked_at
        self.gate.expire(monotonic())
        self.gate.release(monotonic())
        self._schedule_release()

    def cancel(self, connection: UpstreamConnection, *, paced: bool) -> None:
        """End a request at the engine, which learns of it from the closed connection."""
        if not (paced and self.settings.pace_cancels):
            connection.close()
            return
        connection.discard_response()
        self.pacer.add(connection, monotonic())
        if self._pacer_timer is None:
            self._pace()

    def _pace(self) -> None:
        self._pacer_timer = None
        for connection in self.pacer.due(monotonic()):
            connection.close()
        if self.pacer.waiting:
            loop = asyncio.get_running_loop()
            self._pacer_timer = loop.call_later(cancel_pacing.TICK, self._pace)
