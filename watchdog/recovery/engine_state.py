"""One engine as recovery sees it: its restarter, its supervisor and the limits on its traffic."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path

import structlog

from ..checks.health.assessment import FAILED_STATES, OUT_STATES, Assessment, HealthReason, State
from ..common.logs import describe_fault
from ..common.traffic import OpenRequest
from .errors import RestartError
from .interfaces import EngineHandles, EventKind, RecoveryEvent
from .load_timer import LoadTimer
from .metrics import RecoveryMetrics
from .outage import Phase, describe
from .outage_timer import OutageTimer
from .policy import Decision, DecisionReason, SupervisorStatus
from .release import POLL
from .restarters.base import Restarter, Supervision
from .restarters.child import ChildRestarter
from .restarters.selection import build_restarter
from .settings import RecoverySettings

log = structlog.get_logger()

_POLL_WHEN_READY = 60.0
_POLL_WHEN_NOT_READY = 1.0
_POLL_TIMEOUT = 15.0
_ASSESSMENT_LAG = 3.0
"""How many seconds the monitor may need to notice that a rank is at work."""


def _may_finish(request: OpenRequest, assessment: Assessment, now: float) -> bool:
    """Whether an open request can still be answered, so that it is worth waiting for."""
    live = [rank for rank in assessment.ranks if rank.state in (State.HEALTHY, State.BUSY)]
    if assessment.ready or any(rank.reason is not HealthReason.IDLE for rank in live):
        return True
    # No rank was seen at work, but the assessment may be older than the request's last output,
    # or than its arrival at an idle rank.
    active_at = request.last_output or (request.sent_at if live else -math.inf)
    return now - active_at < _ASSESSMENT_LAG


class EngineRecovery:
    def __init__(
        self,
        engine: EngineHandles,
        state_dir: Path,
        metrics: RecoveryMetrics,
        on_event: Callable[[RecoveryEvent], None],
    ) -> None:
        self.name = engine.name
        self.action: asyncio.Task[None] | None = None
        self.decision = Decision(DecisionReason.NOTHING_WRONG, "There is nothing to do.")
        self.restart_in: int | None = None
        """Seconds until a failed engine is restarted, if only time stands in the way."""
        self.supervision = Supervision()
        self.has_served = False
        """Whether the engine has been ready at any time since the watchdog started."""
        self.serving_since = math.inf
        """When the present launch was first seen to be ready."""
        self.restarted_at = -math.inf
        """When the last restart began of which it was the cause."""
        self.outage = OutageTimer(lambda: self.engine.relay.traffic(), self._report_outage)
        self.load = LoadTimer(time.monotonic())
        self.holding = False
        """Whether an action keeps new requests waiting in the relay."""
        self.drained = False
        self.child_ended_at: float | None = None
        self.failed_since: float | None = None
        self._polled_at = -math.inf
        self._poll: asyncio.Task[None] | None = None
        self._state_dir = state_dir
        self._metrics = metrics
        self.on_event = on_event
        self.reconfigure(engine)

    def reconfigure(self, engine: EngineHandles) -> None:
        """Build the restarter from these handles' settings."""
        self.engine = engine
        log_file = self._state_dir / f"restart-{engine.name}.log"
        self.restarter: Restarter | None = (
            ChildRestarter(engine.child)
            if engine.child
            else build_restarter(engine.restart, log_file)
        )

    @property
    def assessment(self) -> Assessment:
        return self.engine.monitor.assessment

    @property
    def acting(self) -> bool:
        return self.action is not None and not self.action.done()

    def emit(self, kind: EventKind, summary: str) -> None:
        self.on_event(RecoveryEvent(self.name, kind, summary))

    def _report_outage(self, seconds: Mapping[Phase, float]) -> None:
        self._metrics.add_outage(self.name, seconds)
        log.info(describe(seconds), engine=self.name)

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Run `work` as a task. If it raises, the exception is logged."""

        def log_exception(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.explain(error)

        task = asyncio.create_task(work)
        task.add_done_callback(log_exception)
        return task

    def explain(self, error: BaseException) -> RestartError:
        """Turn any exception into an error that may go into a page, and log an unexpected one."""
        if isinstance(error, RestartError):
            return error
        log.error("recovery failed", engine=self.name, fault=describe_fault(error))
        timed_out = isinstance(error, TimeoutError)
        return RestartError("it timed out" if timed_out else "an internal fault")

    def hold(self, on: bool) -> None:
        self.holding = on
        self.engine.relay.hold(on)

    def on_assessment(self, assessment: Assessment) -> None:
        self.has_served |= assessment.ready
        if assessment.state is State.STARTING:
            self.serving_since = math.inf
        elif assessment.ready:
            self.serving_since = min(self.serving_since, time.monotonic())
        if self.supervision.status is SupervisorStatus.STOPPED:
            self._polled_at = -math.inf  # Someone may have started it again, so poll at once.

    def time_load(self, known: float | None, now: float) -> float | None:
        """The seconds of a load that has just ended, unless a restart was timing it."""
        if self.acting:
            return None
        self.load.observe(self.assessment.state, now)
        if not self.assessment.ready:
            return None
        server = self.engine.monitor.processes[:1]
        took = self.load.served(now - server[0].age() if server else None, known, now)
        return took and self.unblocked_part(took, now)

    def unblocked_part(self, took: float, now: float) -> float | None:
        """A wait for another host is no part of a load. None if it lasted to the end."""
        since = now - self.engine.monitor.blocked_at
        return min(took, since) if since > _ASSESSMENT_LAG else None

    def observe(self, now: float) -> bool:
        """Note when a failure began, and poll the supervisor if that is due.

        After a failure this returns False, to put off the decision, until a poll has ended.
        """
        self.outage.observe(self.assessment, self.engine.monitor.served, now)
        failed = self.assessment.state in FAILED_STATES
        self.failed_since = (self.failed_since or now) if failed else None
        interval = _POLL_WHEN_READY if self.assessment.ready else _POLL_WHEN_NOT_READY
        outdated = self.failed_since is not None and self._polled_at < self.failed_since
        due = outdated or now - self._polled_at >= interval
        if self.restarter and due and (self._poll is None or self._poll.done()):
            self._poll = self.spawn(self._poll_supervisor(self.restarter))
        return not (self.restarter and outdated)

    async def _poll_supervisor(self, restarter: Restarter) -> None:
        began = time.monotonic()
        found = Supervision()
        try:
            with contextlib.suppress(RestartError, OSError):
                found = await asyncio.wait_for(restarter.supervision(), _POLL_TIMEOUT)
        except Exception as error:  # The poll must end, because decisions wait for it.
            self.explain(error)
        monitor, known = self.engine.monitor, self.supervision.instance
        state = monitor.assessment.state
        if restarter.always_restarts_dead_engine and state is State.DOWN:
            found = Supervision(SupervisorStatus.RESTARTING)
        if not self.acting:
            died_starting = found.status is SupervisorStatus.DEAD and state is State.STARTING
            if known and found.instance not in (None, known) and state in FAILED_STATES:
                monitor.launched(None)  # Its supervisor has started a new engine.
            elif died_starting and self.has_served:
                monitor.launch_failed()
        self.supervision = Supervision(found.status, found.instance or known)
        self._polled_at = began

    async def drain_requests(self, limit: float, group: Sequence["EngineRecovery"] = ()) -> None:
        """Wait for the open requests that can still be answered. The caller holds new ones.

        None can be if the engine only waits for its peer, and that or one of its `group` is out.
        """
        deadline = time.monotonic() + limit
        while (now := time.monotonic()) < deadline:
            only_waits = self.assessment.reason is HealthReason.WAITING_FOR_PEER
            partner = self.engine.partner()
            is_out = partner is not None and partner.state in OUT_STATES
            if only_waits and (is_out or any(e.assessment.state in FAILED_STATES for e in group)):
                return
            requests = self.engine.relay.traffic().requests
            if not any(_may_finish(request, self.assessment, now) for request in requests):
                return
            await asyncio.sleep(POLL)

    async def flush_cache(self, settings: RecoverySettings) -> str | None:
        """Returns why it failed, if it did."""
        self.hold(True)  # SGLang flushes only when it is idle.
        try:
            await self.drain_requests(settings.drain_timeout)
            await self.engine.monitor.flush_cache()
        except Exception as error:
            return str(error if isinstance(error, OSError) else self.explain(error)) or "it failed"
        finally:
            self.hold(False)
        return None
