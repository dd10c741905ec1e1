"""One engine as the relay sees it: its connections, its gate, and the traffic that it has had."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Protocol

import structlog

from ...common.traffic import OpenRequest, Traffic
from ..http.fast_path import WriteBatch
from ..http.pool import Pool
from ..http.upstream_connection import UpstreamConnection
from ..metrics import EngineMetrics
from ..settings import RelaySettings
from ..turn.cache_bypass import CacheBypass
from ..turn.failure_policy import Upstream
from . import admission, cancel_pacing
from .admin_calls import AdminCalls
from .diversion import StalledPart
from .suspects import EngineFailure

log = structlog.get_logger()

MAX_RANKS = 1024


class OpenAttempt(Protocol):
    connection: UpstreamConnection | None

    def interrupt(self, cause: str) -> None: ...


class Backend:
    def __init__(
        self, name: str, url: str, settings: RelaySettings, metrics: EngineMetrics
    ) -> None:
        self.settings = settings
        self.pool = Pool(url, settings, WriteBatch(metrics.gaps))
        self.gate = admission.Gate(settings)
        self.pacer = cancel_pacing.CancelPacer[UpstreamConnection](settings)
        self.attempts: set[OpenAttempt] = set()
        """Those that have a connection to the engine now."""
        self.last_output: float | None = None
        self.last_failure: float | None = None
        self.served_sent_at = -math.inf
        self.canary_passed_at: float | None = None
        self.admin_calls = AdminCalls()
        self.finish_probes: Callable[[], Awaitable[None]] | None = None
        """Ends the watchdog's own requests to the engine, before a call that needs it idle."""
        self.draining = False
        self.cache_bypass = CacheBypass()
        self.kind = Upstream.ENGINE
        self.model = self.tool_parser = ""
        """What the engine serves, and its tool-call parser, as far as they are known."""
        self.stores_responses = False
        """The engine says that it keeps the turns of the Responses API, for later requests."""
        self.stall = StalledPart()
        self.inherited: tuple[OpenRequest, ...] = ()
        """The requests that an older process still has at the engine, after an upgrade."""
        self.abandoned_before: float | None = None
        self.given_up_at: float | None = None
        self.url = url
        self._outcomes = [0, 0, 0]
        self._name = name
        self._metrics = metrics
        self._storms = cancel_pacing.CancelStormDetector()
        self._last_output_by_rank: dict[int, float] = {}
        self._failed = self._partly_failed = self._restart_coming = self._held = False
        self._gate_timer: asyncio.TimerHandle | None = None
        self._releases_soon = False
        self._pacer_timer: asyncio.TimerHandle | None = None

    @property
    def in_service(self) -> bool:
        return not (self._failed or self._held or self.draining)

    @property
    def has_failed(self) -> bool:
        return self._failed

    @property
    def wholly_failed(self) -> bool:
        return self._failed and not self._partly_failed

    @property
    def is_out(self) -> bool:
        """Whether a request that was sent here now would make no progress."""
        return self.gate.engine_unavailable or self.stall.whole

    @property
    def in_trouble(self) -> bool:
        return self._failed or self._held or self.stall.whole or bool(self.stall.ranks)

    @property
    def controls(self) -> tuple[bool, bool, bool, bool]:
        """What `set_engine` and `hold` were last told, in the order of their arguments."""
        return self._failed, self._partly_failed, self._restart_coming, self._held

    @property
    def worked_at(self) -> float:
        """When the engine last gave output, to a client or to the watchdog."""
        return max(self.last_output or -math.inf, self.canary_passed_at or -math.inf)

    def reconfigure(self, settings: RelaySettings) -> None:
        self.settings = self.pool.settings = self.gate.settings = self.pacer.settings = settings

    # Controls, for health and recovery.

    def set_engine(self, *, failed: bool, partly: bool, restart_coming: bool) -> None:
        """`partly`: some ranks still serve. `restart_coming`: a failed engine will be replaced."""
        if failed and not (self._failed or self._held):  # A planned restart begins with a hold.
            self.note_failure(partly=partly)
        elif self._failed and not failed:
            self.gate.trials.forget_lost()
        self._failed, self._partly_failed, self._restart_coming = failed, partly, restart_coming
        self._update_gate()

    def note_failure(self, *, partly: bool = False) -> None:
        """The engine has crashed or wedged, and a request may be the cause."""
        self.gate.note_failure(self.url, self.failure(partly=partly))

    def failure(self, *, partly: bool) -> EngineFailure:
        self.traffic()  # It learns of the latest output.
        self.gate.trials.worked_at = self.worked_at
        return EngineFailure(monotonic(), self.worked_at, partly)

    def hold(self, on: bool) -> None:
        """Keep new generation requests from the engine while it is restarted or flushed."""
        if on and not self._held:
            self.gate.renew_holds(monotonic())
        self._held = on
        self._update_gate()

    def abandon(self, opened_before: float = math.inf) -> None:
        """Cut the connections to an engine that was replaced, which will never answer."""
        self.abandoned_before = min(opened_before, monotonic())
        self.pool.close_idle(monotonic())
        for attempt in list(self.attempts):
            if attempt.connection and attempt.connection.opened_at < opened_before:
                attempt.interrupt("was restarted")

    def give_up(self) -> None:
        """Cut the connections to an engine that hangs, and that is not ours to restart."""
        self.given_up_at = monotonic()
        for attempt in list(self.attempts):
            attempt.interrupt("stopped answering")

    def drain(self, on: bool) -> None:
        self.draining = on

    def cap(self, limit: int | None) -> None:
        self.gate.cap = limit

    def _update_gate(self) -> None:
        self.gate.set_engine(
            unavailable=self._held or self.wholly_failed,
            restart_coming=self._held or self._restart_coming,
            now=monotonic(),
        )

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
        self._outcomes[0 if failed else 1 if aborted else 2] += 1

    def take_outcomes(self) -> list[int]:
        """How many requests have failed, been aborted and succeeded since the last call."""
        counts, self._outcomes = self._outcomes, [0, 0, 0]
        return counts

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
        self.gate.trials.worked_at = self.worked_at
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
