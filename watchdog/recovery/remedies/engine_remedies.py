"""Applies one engine's remedies for a leak spike or a corruption, checks them, and lifts them."""

import asyncio
import time
from typing import Any

from ...checks.cache.reads import Fault, ReadCounts
from ...common.errors import UserError
from ...common.rate import Rate
from ...common.window import Window
from ...engine.roles import Role
from ..engine_state import EngineRecovery
from ..interfaces import EventKind
from ..metrics import RecoveryMetrics
from ..settings import RecoverySettings, Remedy
from . import check
from .applied import AppliedRemedy, Order
from .check import JudgedResponse, Measured, RemedyFinding, RemedyOutcome
from .trouble import Trouble

_BYPASS, _CAP = Remedy.BYPASS_CACHE, Remedy.CAP_CONCURRENCY


class Remedies:
    def __init__(self, target: EngineRecovery, metrics: RecoveryMetrics) -> None:
        self._target, self._metrics = target, metrics
        self._applied: dict[Remedy, AppliedRemedy] = {}
        """Oldest first."""
        self._since: float | None = None
        """When the present trouble began."""
        self._lifted = ""
        """Why the bypass was lifted, if that was during the present trouble."""
        self._responses = Window(60.0, buckets=60)
        """They give the rate before a remedy."""
        self._burst: asyncio.Task[None] | None = None

    @property
    def trouble(self) -> Trouble | None:
        engine, applied = self._target.engine, list(self._applied.values())
        spiking, fault = engine.spiking(), self._fault
        if self._since is None or not (spiking or fault):
            return None
        return Trouble(
            self._since,
            spiking,
            fault,
            engine.fault_behind(),
            in_force=frozenset(each.remedy for each in applied if each.until is not None),
            holding=next((each.verdict for each in reversed(applied) if each.holds), None),
            refuted=bool(applied) and applied[-1].finding.outcome is RemedyOutcome.NOT_HELPED,
            at_router=self._target.assessment.role is Role.ROUTER,
        )

    def on_response(self, response: JudgedResponse) -> None:
        self._responses.add(time.monotonic(), response.bad)
        for applied in self._applied.values():
            if response.sent_at >= applied.at:
                applied.seen.add(response)

    def emit(self, kind: EventKind, summary: str) -> None:
        """An event replaces the action on a page, so each one says what is still in force."""
        now = time.monotonic()
        effects = (self._effect(each, now) for each in self._applied.values())
        self._target.emit(kind, " ".join(filter(None, (summary, *effects))))

    def withhold(self, summary: str) -> None:
        """Report that nothing more is done for now, after what came of the last remedy."""
        last = [each.verdict for each in self._applied.values()][-1:]
        self.emit(EventKind.WITHHELD, " ".join(filter(None, (*last, self._lifted, summary))))

    def status(self, now: float) -> list[dict[str, Any]]:
        return [
            {
                "remedy": each.remedy,
                "in_force": each.until is not None,
                "ends_in": None if each.until is None else max(round(each.until - now), 0),
                "outcome": each.finding.outcome,
                "summary": f"{self._effect(each, now)} {each.verdict}".strip(),
            }
            for each in self._applied.values()
        ]

    async def apply(
        self, remedy: Remedy, settings: RecoverySettings, order: Order | None = None
    ) -> None:
        """Any remedy but a restart."""
        relay = self._target.engine.relay
        if remedy is Remedy.FLUSH_CACHE:
            if problem := await self._target.flush_cache(settings):
                self._fail(remedy, f"the cache was not flushed: {problem}")
            else:
                self.begin_check(remedy)
                self.emit(EventKind.REMEDY_APPLIED, "Flushed the engine's cache.")
        elif not relay.carries_clients:
            self._fail(remedy, f"neither this engine nor its router has a relay for {remedy}")
        elif remedy is _CAP:
            relay.cap(limit := (order and order.limit) or settings.concurrency_cap)
            applied = self.begin_check(remedy, order.lasts if order else settings.cap_for)
            applied.limit, applied.by_hand = limit, order is not None
            self.emit(EventKind.REMEDY_APPLIED, "Capped concurrency.")
        else:
            relay.bypass_cache(True)
            applied = self.begin_check(remedy, order.lasts if order else settings.bypass_for)
            applied.by_hand = order is not None
            self.emit(EventKind.REMEDY_APPLIED, "Began a bypass of the cache.")

    def result_of(self, remedy: Remedy) -> str:
        """For the operator who has just applied it. Raises `UserError` if that failed."""
        applied = self._applied[remedy]
        if applied.problem:
            raise UserError(applied.problem)
        return self._effect(applied, time.monotonic()) or "Flushed the engine's cache."

    def undo(self, remedy: Remedy) -> str:
        applied = self._applied.get(remedy)
        if applied is None or applied.until is None:
            raise UserError(f"{remedy} is not in force")
        return self._lift(applied, "an operator has ended it", time.monotonic())

    def in_force(self) -> list[AppliedRemedy]:
        return [each for each in self._applied.values() if each.until is not None]

    def take_over(self, remedy: Remedy, lasts: float, limit: int | None, *, by_hand: bool) -> None:
        """Keep up a cap or a bypass that is in force, and check it afresh, with no rate before."""
        if remedy is _CAP:
            self._target.engine.relay.cap(limit)
        else:
            self._target.engine.relay.bypass_cache(True)
        applied = self.begin_check(remedy, lasts)
        applied.limit, applied.responses_before, applied.reads_before = limit, Rate(), Rate()
        applied.by_hand = by_hand

    def begin_check(self, remedy: Remedy, lasts: float | None = None) -> AppliedRemedy:
        now = time.monotonic()
        applied = AppliedRemedy(remedy, now, None if lasts is None else now + lasts)
        applied.for_corruption = self._probes_see_a_fault
        applied.responses_before = self._responses.rate(now)
        if corruption := self._target.engine.probes.corruption:
            applied.reads_before = _wrong_reads(corruption.tally)
        if remedy is _BYPASS:
            applied.unsalted_before = self._target.engine.relay.unsalted
        self._applied.pop(remedy, None)
        self._applied[remedy] = applied
        return applied

    def step(self, settings: RecoverySettings, now: float) -> None:
        troubled = self._target.engine.spiking() or self._fault is not None
        if troubled and self._since is None:
            self._begin_trouble(now)
        elif not troubled:
            self._since = None
        for applied in list(self._applied.values()):
            if applied.settled_at is None:
                self._check(applied, settings, now)
            if applied.until is not None:
                self._lift_if_due(applied, settings, now)
            elif not troubled and now - (applied.settled_at or now) > settings.window:
                del self._applied[applied.remedy]
        self._metrics.show_remedies(self._target.name, self._applied)

    @property
    def _fault(self) -> Fault | None:
        corruption = self._target.engine.probes.corruption
        return corruption.fault if corruption else None

    @property
    def _probes_see_a_fault(self) -> bool:
        return self._fault not in (None, Fault.KV_CANARY)

    def _effect(self, applied: AppliedRemedy, now: float) -> str:
        return applied.effect(now, troubled=self._since is not None)

    def _begin_trouble(self, now: float) -> None:
        """What is still in force from an earlier trouble is checked afresh against this one."""
        before, self._applied, self._since = self._applied, {}, now
        self._lifted = ""
        for old in before.values():
            if old.until is not None:
                self.take_over(old.remedy, old.until - now, old.limit, by_hand=old.by_hand)

    def _fail(self, remedy: Remedy, why: str) -> None:
        applied = self.begin_check(remedy)
        applied.finding = RemedyFinding(RemedyOutcome.NOT_HELPED, why)
        applied.settled_at, applied.problem = applied.at, why
        self.emit(EventKind.REMEDY_FAILED, f"{why[0].upper()}{why[1:]}.")

    def _check(self, applied: AppliedRemedy, settings: RecoverySettings, now: float) -> None:
        if self._probes_see_a_fault and not applied.for_corruption:
            applied.for_corruption = True
            applied.finding = applied.finding._replace(outcome=RemedyOutcome.CHECKING)
        overdue = now - applied.at >= settings.remedy_interval
        before, applied.finding = applied.finding.outcome, self._judge(applied, overdue)
        outcome = applied.finding.outcome
        if outcome is RemedyOutcome.NOT_HELPED or (self._since is None and applied.until is None):
            applied.settled_at = now
        if outcome is RemedyOutcome.CHECKING:
            if self._probes_see_a_fault and not overdue:
                self._want_burst()
        elif outcome is not before:
            self.emit(EventKind.REMEDY_CHECKED, applied.verdict)

    def _judge(self, applied: AppliedRemedy, overdue: bool) -> RemedyFinding:
        engine, corrupt, seen = self._target.engine, self._probes_see_a_fault, applied.seen
        spiking, reads = engine.spiking(), engine.probes.tally(applied.at)
        if not corrupt and (spiking or not applied.for_corruption):
            limits = check.response_limits(engine.spike_threshold())
            groups = [
                Measured(seen.all, "responses were bad", applied.responses_before),
                Measured(seen.with_tools, "responses to requests with tools were bad"),
            ]
        elif applied.remedy is _BYPASS:
            limits, uncached = check.UNCACHED_READS, Rate(reads.uncached_wrong, reads.uncached)
            groups = [Measured(uncached, "uncached reads were wrong", applied.reads_before)]
        else:
            limits = check.WHILE_CORRUPT if corrupt else check.NO_LONGER_CORRUPT
            groups = [Measured(_wrong_reads(reads), "reads were wrong", applied.reads_before)]
        finding = check.judge(groups, limits, overdue=overdue, ended=not (corrupt or spiking))
        # Once a remedy has helped, only evidence against it ends that, and not mere doubt.
        has_helped = applied.finding.outcome in (RemedyOutcome.HELPED, RemedyOutcome.PARTLY)
        if has_helped and finding.outcome is not RemedyOutcome.NOT_HELPED:
            finding = finding._replace(outcome=RemedyOutcome.HELPED)
        if applied.remedy is not _BYPASS:
            return finding
        seen.unsalted = engine.relay.unsalted - applied.unsalted_before
        return check.with_escapes(finding, seen)

    def _want_burst(self) -> None:
        """The prober spaces its bursts, and the check reads them from its tally."""

        async def burst() -> None:
            await self._target.engine.probes.burst()

        if self._burst is None or self._burst.done():
            self._burst = self._target.spawn(burst())

    def _lift_if_due(self, applied: AppliedRemedy, settings: RecoverySettings, now: float) -> None:
        if applied.remedy is _CAP and self._since is not None and not applied.by_hand:
            applied.until = now + settings.cap_for
        if why := self._why_lift(applied, settings, now):
            self._lift(applied, why, now)

    def _lift(self, applied: AppliedRemedy, why: str, now: float) -> str:
        applied.until, applied.settled_at = None, now
        if applied.finding.outcome is RemedyOutcome.CHECKING:
            applied.finding = applied.finding._replace(outcome=RemedyOutcome.UNKNOWN)
        if applied.remedy is _CAP:
            self._target.engine.relay.cap(None)
            self.emit(EventKind.CAP_LIFTED, lifted := f"Lifted the cap on concurrency: {why}.")
            return lifted
        self._target.engine.relay.bypass_cache(False)
        self._lifted = f"Requests use the cache again: {why}."
        self.emit(EventKind.BYPASS_LIFTED, self._lifted)
        return self._lifted

    def _why_lift(
        self, applied: AppliedRemedy, settings: RecoverySettings, now: float
    ) -> str | None:
        assert applied.until is not None
        if applied.by_hand:
            return "its time has run out" if now >= applied.until else None
        if applied.remedy not in settings.spike_remedies:
            return "it is no longer in recovery.spike_remedies"
        if applied.remedy is _CAP:
            over = self._since is None and now >= applied.until
            return "recovery.cap_for has passed since the incident" if over else None
        if now >= applied.until:
            still = ", although the cache is still faulty" if self._fault is Fault.CACHE else ""
            return f"the bypass has expired (recovery.bypass_for){still}"
        if applied.for_corruption and self._since is None:
            return "the probes no longer find the fault"
        if (trouble := self.trouble) and trouble.fault and not trouble.fits(_BYPASS, settings):
            return f"a bypass does not fit a {trouble.fault} fault"
        # A bypass that some requests escape may still protect the others.
        useless = applied.finding.outcome is RemedyOutcome.NOT_HELPED and not applied.seen.escaped
        return "the bypass did not help" if useless else None


def _wrong_reads(reads: ReadCounts) -> Rate:
    return Rate(reads.cached_wrong + reads.uncached_wrong, reads.cached + reads.uncached)
