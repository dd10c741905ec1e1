"""Asks the policy about each engine, acts on its answer, and carries out operator commands."""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..checks.health.assessment import FAILED_STATES, Assessment, State
from ..common.aio import sleep_or_wake
from ..common.durations import format_duration
from ..common.errors import UserError
from .engine_state import EngineRecovery
from .errors import RestartError
from .forecast import decide_ahead
from .history import HistoryFile
from .history_record import RestartHistory
from .interfaces import EngineHandles, EventKind, PartnerState, RecoveryEvent
from .metrics import RecoveryMetrics
from .policy import (
    REMEDY_REASONS,
    Decision,
    DecisionReason,
    Situation,
    follows_partner,
    restart_coming,
)
from .remedies.applied import BY_HAND_FOR, LASTING, Order
from .remedies.engine_remedies import Remedies
from .restart import Restart
from .restarters.k8s_liveness import LivenessRestarter
from .settings import RecoverySettings, Remedy, names_a_pair

MAX_PAUSE = 7 * 86400.0
_NOT_REPORTED = (DecisionReason.NOTHING_WRONG, DecisionReason.STARTING, DecisionReason.UNDER_WAY)


class EngineExited(Exception):
    """The child exited before it had ever served, which means that its command is wrong."""

    def __init__(self, status: int) -> None:
        self.status = status


class Recovery:
    def __init__(
        self,
        engines: Sequence[EngineHandles],
        settings: RecoverySettings,
        state_dir: Path,
        metrics: RecoveryMetrics,
        on_event: Callable[[RecoveryEvent], None],
    ) -> None:
        self.settings = settings
        self.engines = {
            each.name: EngineRecovery(each, state_dir, metrics, on_event) for each in engines
        }
        self.remedies = {name: Remedies(each, metrics) for name, each in self.engines.items()}
        self.history = HistoryFile(state_dir, self.engines)
        self._metrics = metrics
        self._wake = asyncio.Event()
        self._stopping = False
        metrics.history_saved.set_function(lambda: self.history.problem is None)
        for name in self.engines:
            metrics.add_engine(name)
            if last := self.history.records[name].last(Remedy.RESTART):
                metrics.last_restart.labels(name).set(last.at + time.time() - time.monotonic())
            self._update_gauges(name)

    async def launch(self) -> None:
        for target in self.engines.values():
            if child := target.engine.child:
                try:
                    target.engine.monitor.launched(await child.start())
                except RestartError as error:
                    raise UserError(str(error)) from None
                target.engine.monitor.workers.order_new_launch()
                target.load.launched(time.monotonic())

    async def run(self) -> None:
        while True:
            for target in self.engines.values():
                self._check_child(target)
                try:
                    await self._step(target)
                except Exception as error:
                    target.explain(error)
            calm = all(
                target.assessment.ready and not target.outage.awaits_token
                for target in self.engines.values()
            )
            await sleep_or_wake(self._wake, 1.0 if calm else 0.1)

    def on_assessment(self, name: str, assessment: Assessment) -> None:
        """Call this whenever the monitor's assessment of the engine changes."""
        self.engines[name].on_assessment(assessment)
        self._wake.set()

    def reconfigure(self, settings: RecoverySettings, engines: Sequence[EngineHandles]) -> None:
        self.settings = settings
        for engine in engines:
            # A restarter can hold state, such as a failing probe, so an unchanged one is kept.
            if engine.restart != self.engines[engine.name].engine.restart:
                self.engines[engine.name].reconfigure(engine)

    def begin_shutdown(self) -> None:
        """Start no more automatic actions, because the watchdog is stopping."""
        self._stopping = True

    async def stop(self, signal_number: int) -> None:
        for target in self.engines.values():
            if target.action:
                target.action.cancel()
            if child := target.engine.child:
                number = None if target.assessment.state is State.WEDGED else signal_number
                await child.stop(number, target.engine.restart.stop_timeout)

    def restart_coming(self, name: str) -> bool:
        """Whether a failure of this engine ends in a new one, so that requests should wait."""
        target, history, now = self.engines[name], self.history.records[name], time.monotonic()
        if target.holding:
            return True
        coming = restart_coming(self._situation(target, now), history, self.settings, now)
        return coming and target.has_served and not self._stopping

    def is_paused(self, name: str) -> bool:
        return self.history.records[name].is_paused(time.monotonic())

    def as_partner(self, name: str) -> PartnerState:
        target = self.engines[name]
        state, paused = target.assessment.state, self.is_paused(name)
        return PartnerState(name, state, paused, target.acting, target.restarted_at)

    def load_time(self, name: str) -> float | None:
        """Seconds from the old engine's end until it and its group serve, or None if not known."""
        records = [self.history.records[each.name] for each in self._group(self.engines[name])]
        known = [record.load_time for record in records if record.load_time is not None]
        return max(known, default=None)

    def status(self, name: str) -> dict[str, Any]:
        target, history, now = self.engines[name], self.history.records[name], time.monotonic()
        paused = history.is_paused(now)
        return {
            "restarter": target.restarter.name if target.restarter else None,
            "decision": target.decision.summary,
            "decision_code": target.decision.reason,
            "restart_in": target.restart_in,
            "restarting": target.acting,
            "restarts_in_window": history.count(Remedy.RESTART, now - self.settings.window),
            "load_time": self.load_time(name),
            "gave_up": history.gave_up,
            "paused": paused,
            "paused_for": round((history.paused_until or now) - now) if paused else 0,
            "pause_reason": history.pause_reason if paused else "",
            "drained": target.drained,
            "dry_run": self.settings.dry_run,
            "remedies": self.remedies[name].status(now),
        }

    # Operator commands.

    async def pause(self, name: str, seconds: float, reason: str) -> None:
        if not 0 < seconds <= MAX_PAUSE:
            raise UserError(f"a pause lasts between 1s and {format_duration(MAX_PAUSE)}")
        until = time.monotonic() + seconds
        await self.history.update([name], lambda old: old.paused(until, reason))
        summary = f"Recovery is paused for {format_duration(seconds)}."
        self.engines[name].emit(EventKind.PAUSED, summary)
        self._wake.set()

    async def resume(self, name: str) -> None:
        await self.history.update([name], lambda old: old.paused(None))
        self.engines[name].emit(EventKind.RESUMED, "Recovery is no longer paused.")
        self._wake.set()

    def restart(self, name: str) -> None:
        target = self.engines[name]
        if target.restarter is None:
            raise UserError(f"no way to restart {name} is configured")
        partner = self._partner(target)
        if any(member.acting for member in self._group(target)) or (partner and partner.acting):
            raise UserError(f"{name} is already being restarted")
        summary = "An operator asked for a restart."
        self._begin(target, Decision(DecisionReason.MANUAL, summary, Remedy.RESTART))

    async def remedy(
        self, name: str, remedy: Remedy, lasts: float | None, limit: int | None
    ) -> str:
        """Apply it now, even while paused. Returns what was done, in sentences."""
        target, remedies = self.engines[name], self.remedies[name]
        if lasts is not None and remedy not in LASTING:
            raise UserError("only a bypass or a cap has a duration")
        if limit and remedy is not Remedy.CAP_CONCURRENCY:
            raise UserError("only a cap has a limit")
        if lasts is not None and not 0 < lasts <= MAX_PAUSE:
            raise UserError(f"a remedy lasts between 1s and {format_duration(MAX_PAUSE)}")
        order = Order(lasts or BY_HAND_FOR, limit)
        if remedy is Remedy.FLUSH_CACHE and target.acting:
            raise UserError(f"{name} is being restarted or flushed already")
        self._metrics.remedies.labels(name, remedy).inc()
        applying = target.spawn(remedies.apply(remedy, self.settings, order))
        if remedy is Remedy.FLUSH_CACHE:
            target.action = applying
        await asyncio.shield(applying)
        self._wake.set()
        return remedies.result_of(remedy)

    def undo_remedy(self, name: str, remedy: Remedy) -> str:
        return self.remedies[name].undo(remedy)

    def drain(self, name: str, on: bool) -> None:
        target = self.engines[name]
        target.drained = on
        target.engine.relay.drain(on)
        summary = "New requests are refused." if on else "New requests are accepted again."
        target.emit(EventKind.DRAINED if on else EventKind.UNDRAINED, summary)
        self._wake.set()

    def answer_liveness_probe(self, name: str) -> bool:
        restarter = self.engines[name].restarter
        return restarter.probe() if isinstance(restarter, LivenessRestarter) else True

    # The steps of the loop in `run`.

    def _group(self, target: EngineRecovery) -> list[EngineRecovery]:
        """The engines that restart with this one, itself included, in their order."""
        names = next((group for group in self.settings.groups if target.name in group), ())
        return [self.engines[name] for name in names if name in self.engines] or [target]

    def _partner(self, target: EngineRecovery) -> PartnerState | None:
        """The engine of another watchdog that restarts with this one."""
        is_paired = any(map(names_a_pair, self.settings.groups)) and len(self._group(target)) == 1
        return target.engine.partner() if is_paired else None

    def _check_child(self, target: EngineRecovery) -> None:
        child = target.engine.child
        exit_is_handled = target.has_served or target.acting or self._stopping
        if child and child.pid is None and not exit_is_handled:
            raise EngineExited(child.status or 0)
        if child and child.pid is None and target.assessment.works and not target.acting:
            monitor = target.engine.monitor
            # Whatever has answered since the child's end is not its engine.
            target.child_ended_at = target.child_ended_at or time.monotonic()
            if monitor.assessment.answered_at > target.child_ended_at:
                monitor.launch_failed()
        else:
            target.child_ended_at = None

    async def _step(self, target: EngineRecovery) -> None:
        name, now = target.name, time.monotonic()
        history = self.history.records[name]
        serves = target.engine.monitor.served and target.assessment.works
        if history.paused_until is not None and not history.is_paused(now):
            await self.resume(name)
        elif serves and (history.uncured or history.gave_up) and not target.acting:
            await self.history.update([name], RestartHistory.served)
            if history.gave_up:
                summary = "It serves again, so restarts are allowed again."
                target.emit(EventKind.GAVE_UP_ENDED, summary)
        if (seconds := target.time_load(history.load_time, now)) is not None:
            await self.history.update([name], lambda old: old.loaded(seconds))
        self.remedies[name].step(self.settings, now)
        self._update_gauges(name)
        if target.observe(now) and not self._stopping:
            await self._decide(target, now)

    def _situation(self, target: EngineRecovery, now: float) -> Situation:
        assessment, records = target.assessment, self.history.records
        partners = [self.as_partner(e.name) for e in self._group(target) if e is not target]
        follows = False
        if remote := self._partner(target):
            partners.append(remote)
            follows = follows_partner(
                remote.restarted_at, remote.acting, target.serving_since, records[target.name], now
            )
        return Situation(
            state=assessment.state,
            proven=assessment.proven,
            stalled_for=assessment.stalled_for,
            still_for=assessment.still_for,
            down_for=now - (target.failed_since or now),
            restartable=assessment.restartable,
            supervisor=target.supervision.status,
            has_restarter=target.restarter is not None,
            under_way=target.acting or (not follows and any(each.acting for each in partners)),
            partner_starting=any(each.state is State.STARTING for each in partners),
            partner_paused=any(each.paused for each in partners),
            follows_partner=follows,
            trouble=self.remedies[target.name].trouble,
            history_saved=self.history.problem is None,
            step_limit=assessment.step_limit,
            hosts_away=assessment.hosts_away,
            hosts_away_for=assessment.hosts_away_for,
            culprits_found=target.engine.culprits_found(),
        )

    async def _decide(self, target: EngineRecovery, now: float) -> None:
        history = self.history.records[target.name]
        situation = self._situation(target, now)
        decision, target.restart_in = decide_ahead(situation, history, self.settings, now)
        before, target.decision = target.decision, decision
        if decision.remedy:
            self._begin(target, decision)
        elif decision.reason is DecisionReason.GAVE_UP and not history.gave_up:
            await self.history.update([target.name], RestartHistory.given_up)
            target.emit(EventKind.GAVE_UP, decision.summary)
        elif decision.reason is DecisionReason.HISTORY_UNSAVED and before == decision:
            await self.history.save()
        elif decision.reason not in _NOT_REPORTED and decision.reason is not before.reason:
            self._withhold(target, decision, before)

    def _withhold(self, target: EngineRecovery, decision: Decision, before: Decision) -> None:
        if target.assessment.state in FAILED_STATES:
            target.emit(EventKind.WITHHELD, decision.summary)
        elif decision.reason is not DecisionReason.REMEDY_HOLDS:
            self.remedies[target.name].withhold(decision.summary)
        elif before.reason is DecisionReason.NOTHING_WRONG:
            # The remedy was applied before this incident opened, so its page has not heard of it.
            self.remedies[target.name].emit(EventKind.WITHHELD, decision.summary)

    def _begin(self, target: EngineRecovery, decision: Decision) -> None:
        if decision.reason in REMEDY_REASONS:
            self._metrics.remedies.labels(target.name, decision.remedy).inc()
        if decision.remedy is Remedy.RESTART:
            group = self._group(target)
            restart = Restart(target, group, decision, self.settings, self.history, self._metrics)
            task = target.spawn(self._restart(target, restart, decision))
        else:
            group = [target]
            task = target.spawn(self._remedy(target, decision.remedy or Remedy.FLUSH_CACHE))
        task.add_done_callback(lambda _: self._wake.set())
        for member in group:
            member.action = task

    async def _restart(self, target: EngineRecovery, restart: Restart, decision: Decision) -> None:
        if await restart.run() and decision.reason in REMEDY_REASONS:
            self.remedies[target.name].begin_check(Remedy.RESTART)

    async def _remedy(self, target: EngineRecovery, remedy: Remedy) -> None:
        now = time.monotonic()
        await self.history.update([target.name], lambda old: old.attempted(remedy, now))
        await self.remedies[target.name].apply(remedy, self.settings)

    def _update_gauges(self, name: str) -> None:
        status, metrics = self.status(name), self._metrics
        metrics.restarts_in_window.labels(name).set(status["restarts_in_window"])
        metrics.gave_up.labels(name).set(status["gave_up"])
        metrics.paused.labels(name).set(status["paused"])
        metrics.drained.labels(name).set(status["drained"])
