"""Carries out one restart, of an engine or of its group, to the point where it serves again."""

import asyncio
import time
from collections.abc import Sequence

from ..checks.health.assessment import FAILED_STATES
from .engine_state import EngineRecovery
from .errors import RestartError
from .history import HistoryFile
from .history_record import RestartHistory
from .interfaces import EventKind, RecoveryEvent
from .metrics import RecoveryMetrics, RestartOutcome
from .policy import REMEDY_REASONS, Decision, DecisionReason
from .replacement import Replacement
from .restarters.base import Supervision
from .settings import RecoverySettings, Remedy

_OVERRUN = 35.0
"""Restarters enforce `restart.timeout` themselves. One that takes this much longer is cancelled."""


class Restart:
    def __init__(
        self,
        cause: EngineRecovery,
        group: Sequence[EngineRecovery],
        decision: Decision,
        settings: RecoverySettings,
        history: HistoryFile,
        metrics: RecoveryMetrics,
    ) -> None:
        self._cause = cause
        self._group = [target for target in group if target.restarter]
        self._names = [target.name for target in self._group]
        self._decision = decision
        self._settings = settings
        self._history = history
        self._metrics = metrics
        self._unfinished: list[EngineRecovery] = []
        """The members that have had `RESTART_STARTED`, but no outcome yet."""
        self._decided_at = time.monotonic()
        self._replacements: list[Replacement] = []
        self._load_times: dict[str, float] = {}

    async def run(self) -> bool:
        """Returns False if the restart was called off before it began."""
        try:
            await self._prepare()
            if goes_ahead := await self._record():
                await self._replace()
            return goes_ahead
        finally:
            for target in self._group:
                target.hold(False)
            for target in list(self._unfinished):
                self._fail(target, RestartError("the watchdog stopped following it"))

    @property
    def _still_wanted(self) -> bool:
        """The engine may have recovered, or been paused, while the evidence was saved."""
        reason, now = self._decision.reason, time.monotonic()
        paused = any(self._history.records[name].is_paused(now) for name in self._names)
        has_failed = self._cause.assessment.state in FAILED_STATES
        due = has_failed or reason in (*REMEDY_REASONS, DecisionReason.PARTNER)
        return reason is DecisionReason.MANUAL or (due and not paused)

    async def _prepare(self) -> None:
        for target in self._group:
            target.hold(True)
        saving = [target.spawn(target.engine.save_evidence()) for target in self._group]
        await asyncio.wait(saving, timeout=self._settings.evidence_timeout)
        for task in saving:
            task.cancel()
        limit = self._settings.drain_timeout
        await asyncio.gather(*(target.drain_requests(limit, self._group) for target in self._group))

    async def _record(self) -> bool:
        """Save the attempt before the action, so that killing the watchdog resets nothing.

        Returns whether the restart should go ahead.
        """
        if not self._still_wanted:
            return False
        # A restart that follows a partner's has been paid for from that one's budget.
        manual = self._decision.reason in (DecisionReason.MANUAL, DecisionReason.PARTNER)
        now = time.monotonic()
        await self._history.update(
            self._names, lambda old: old.attempted(Remedy.RESTART, now, manual=manual)
        )
        if problem := self._history.problem:
            summary = f"The restart history is not saved: {problem}."
            self._cause.emit(EventKind.HISTORY_UNSAVED, summary)
        if manual or (self._still_wanted and not (problem and self._settings.require_history)):
            return True
        await self._history.update(self._names, RestartHistory.withdrawn)
        return False

    async def _replace(self) -> None:
        decision, cause = self._decision, self._cause.name
        if decision.reason is DecisionReason.PARTNER:
            cause = partner.name if (partner := self._cause.engine.partner()) else "its partner"
        else:
            self._cause.restarted_at = time.monotonic()
        # All members are announced first, since restarting one can take the others down.
        for target in self._group:
            together = "" if target.name == cause else f", together with {cause}"
            kind, summary = EventKind.RESTART_STARTED, f"Restarting {target.name}{together}."
            self._unfinished.append(target)
            target.outage.restart_began(self._decided_at, time.monotonic())
            target.on_event(RecoveryEvent(target.name, kind, summary, decision.reason, cause))
        async with asyncio.TaskGroup() as tasks:
            blocker = None
            for target in self._group:
                replacement = Replacement(target.engine, decision)
                self._replacements.append(replacement)
                if blocker:
                    error = RestartError(f"{blocker} comes before it, and was not restarted")
                    self._fail(target, error)
                elif await self._act(target, replacement):
                    tasks.create_task(self._await_recovery(target, replacement, time.monotonic()))
                else:
                    blocker = target.name
        for name, seconds in self._load_times.items():
            self._history.records[name] = self._history.records[name].loaded(seconds)
        await self._history.update(self._names, lambda old: old.ended(time.monotonic()))

    async def _act(self, target: EngineRecovery, replacement: Replacement) -> bool:
        restarter, engine = target.restarter, target.engine
        assert restarter is not None
        self._metrics.last_restart.labels(engine.name).set_to_current_time()
        watching = target.spawn(replacement.watch_old_engine()) if restarter.is_hook else None
        try:
            async with asyncio.timeout(engine.restart.timeout + _OVERRUN):
                done = await restarter.restart(replacement)
        except Exception as error:
            self._fail(target, error, RestartOutcome.FAILED)
            return False
        finally:
            if watching:
                watching.cancel()
        target.supervision = Supervision()
        if not replacement.launch_reported:
            if replacement.old_engine_gone or not restarter.is_hook:
                replacement.launched()
            else:
                engine.monitor.reprobe()
        if not restarter.is_hook:
            replacement.stopped_at = now = time.monotonic()
            engine.relay.abandon(replacement.gone_at or now)
        target.emit(EventKind.RESTART_DONE, f"Restarted {engine.name}: {done}.")
        return True

    async def _await_recovery(
        self, target: EngineRecovery, replacement: Replacement, acted_at: float
    ) -> None:
        try:
            await replacement.wait_until_recovered(
                by_hook=bool(target.restarter and target.restarter.is_hook)
            )
        except Exception as error:
            target.outage.old_engine_ended(replacement.ended_at or time.monotonic())
            self._fail(target, error, RestartOutcome.NOT_CURED)
            return
        now = time.monotonic()
        target.outage.old_engine_ended(replacement.ended_at or acted_at)
        if replacement.ended_at:  # Otherwise the old engine may only have come back.
            first_end = min(each.ended_at or now for each in self._replacements)
            if seconds := target.unblocked_part(now - first_end, now):
                self._load_times[target.name] = seconds
        # Later connections may lead to the new engine, so they are left alone.
        target.engine.relay.abandon(replacement.gone_at or acted_at)
        self._metrics.restarts.labels(target.name, RestartOutcome.RECOVERED).inc()
        took, figures = now - replacement.began_at, target.outage.restart_succeeded(now)
        target.load.reset(now)
        summary = f"Restarted {target.name}, and it served again after {took:.0f}s. {figures}"
        self._finish(target, EventKind.RECOVERED, summary.strip())

    def _fail(
        self, target: EngineRecovery, cause: Exception, outcome: RestartOutcome | None = None
    ) -> None:
        """`outcome` is None, and nothing is counted, if the restart was skipped or cut short."""
        error = target.explain(cause)
        target.outage.restart_failed(time.monotonic())
        if outcome:
            self._metrics.restarts.labels(target.name, outcome).inc()
            if target.engine.child and target.engine.child.pid is None:
                target.engine.monitor.launch_failed()
        summary = f"The restart of {target.name} failed: {error}. {error.fix}".strip()
        self._finish(target, EventKind.RESTART_FAILED, summary, error.output)

    def _finish(
        self, target: EngineRecovery, kind: EventKind, summary: str, output: str = ""
    ) -> None:
        self._unfinished.remove(target)
        target.hold(False)
        target.on_event(RecoveryEvent(target.name, kind, summary, output=output))
