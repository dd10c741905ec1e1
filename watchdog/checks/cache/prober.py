"""Runs the probes and the audits of one engine, one at a time, and keeps the verdict up to date."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import islice
from random import Random
from time import monotonic, time
from typing import Any

import structlog

from ...common.aio import sleep_or_wake
from ...common.errors import Unavailable
from ...common.logs import describe_fault
from ...engine.client import EngineClient
from .audit import Audit
from .budget import Account, Budget
from .metrics import IntegrityMetrics
from .reads import Corruption, Read, ReadCounts, misses_the_cache, tally
from .recent_turns import MAX_AGE
from .request import CannotProbe, NoAnswer, ProbeRequest
from .scores import Scores
from .scoring_server import ScoringServer
from .sending import FINISH_WAIT, LOOK_AGAIN, PATIENCE, CheckKind, Interrupted, ScoreSender
from .settings import IntegritySettings
from .target import Target
from .tester import CacheTester
from .turn_audits import SUSPECTS_AT_ONCE, Occasion, TurnAudits
from .turns import RealTurn
from .verdict import CONFIRMING_READS, MAX_READS, VIOLATION_LASTS, WINDOW, Circumstances, judge

log = structlog.get_logger()

BURST_ROUNDS, BURST_TOKENS = 54, 12_000
_UNCACHED_READS, _PAGE_WAIT = 20, 0.5
"""These show whether the cache is to blame. A slow engine's page does not wait for them all."""
_SCREENS, _AUDITS_PER_PROBE = 3, 3
_MAX_ASKED = 8
_CORRECT_BEFORE_BURST = 20
_BURST_GAP = 30
"""The shortest time between two bursts, in intervals between probes."""
_FRESH_BURST = 6
"""For this many intervals, a burst's reads are given again to whoever asks for another."""
_TICK, _MOMENT = 0.5, 2.0
_ASK_AGAIN = 600.0
_MISSING = "Probes keep missing the engine's cache, so they show nothing about it."
_PROBES, _AUDITS = CheckKind


class Prober:
    def __init__(
        self,
        name: str,
        client: EngineClient,
        settings: IntegritySettings,
        target: Callable[[], Target],
        metrics: IntegrityMetrics,
    ) -> None:
        self._name, self._client, self._target, self._metrics = name, client, target, metrics
        self.budget = Budget(settings, monotonic())
        self.sender = ScoreSender(name, target, settings)
        self.audits = TurnAudits(name, client, self.budget, metrics)
        self.corruption: Corruption | None = None
        """The confirmed fault, until enough correct reads have shown that it is gone."""
        self._unpublished: Corruption | None = None
        """A new fault, until uncached reads have shown whether the cache is to blame."""
        self._page_by = math.inf
        self._reads: deque[Read] = deque(maxlen=MAX_READS)
        self._ended_at = -math.inf
        """When the last fault ended. Earlier reads are no evidence for the next."""
        self._tester = self._new_tester(Target())
        self._weights: object = None
        self.on_transfers: Callable[[list[Read]], None] = lambda _: None
        """Takes a prefill server's audits to its router's `note_transfers`."""
        self._wake = asyncio.Event()
        self._not_before, self._out_at = monotonic() + settings.interval, monotonic()
        self._refusal: str | None = None
        self._asked: deque[tuple[RealTurn, asyncio.Future[None]]] = deque()
        self._burst: asyncio.Future[ReadCounts] | None = None
        self._burst_began = self._burst_ended = -math.inf
        self._in_burst, self._burst_tokens = False, 0
        metrics.add_engine(name)

    def reconfigure(self, settings: IntegritySettings) -> None:
        if settings != self.budget.settings:
            self.sender.begin_anew(settings)
        self.budget.settings, self._not_before = settings, monotonic() + settings.interval

    @property
    def unavailable(self) -> str | None:
        """Why this engine is not probed, as a sentence. None if it is."""
        return self.sender.ruled_out(_PROBES, self._target()) or self._refusal

    @property
    def warning(self) -> str | None:
        """Why the probes that it takes prove nothing, as a sentence."""
        return _MISSING if misses_the_cache(self._reads) else None

    @property
    def not_audited(self) -> str | None:
        """Why its turns are not audited, as a sentence. None if they are."""
        return self.sender.ruled_out(_AUDITS, self._target()) or self.audits.refusal

    @property
    def reads_anything(self) -> bool:
        return not (self.unavailable and self.not_audited)

    async def audit(self, turn: RealTurn) -> Audit:
        """For an operator. A turn is scored only once, since its audit changes the cache."""
        if not turn.is_audited:
            if len(self._asked) >= _MAX_ASKED:
                raise Unavailable("too many audits are waiting; try again")
            self._asked.append((turn, done := asyncio.get_running_loop().create_future()))
            self._wake.set()
            await asyncio.shield(done)
        if turn.audit is None:
            raise Unavailable(self.not_audited or "the engine is not serving now; try again")
        return turn.audit

    def note_transfers(self, reads: Iterable[Read]) -> None:
        """A router judges the transfer, so it takes what its prefill server's audits show of it."""
        self._reads += [
            r._replace(wrong=r.only_in_decode, spoilt=False, dp_rank=None) for r in reads
        ]
        self._publish(self._target())

    def tally(self, since: float) -> ReadCounts:
        """The reads since this reading of `time.monotonic`, as far as they are remembered."""
        return tally(read for read in self._reads if read.at >= since)

    def resume(self, corruption: Corruption) -> None:
        """Take over a fault that an earlier process found. It lasts until correct reads end it."""
        self.corruption = corruption

    async def burst(self) -> ReadCounts:
        """Run a bounded burst now, or join the one under way, and return its reads.

        `corruption` is up to date when it returns. If a burst has only just run, its reads are
        returned again. The tally is empty if the engine cannot be probed now.
        """
        if self._burst is None:
            if monotonic() - self._burst_ended < _FRESH_BURST * self._interval:
                return self.tally(self._burst_began)
            self._want_burst()
        assert self._burst is not None
        return await asyncio.shield(self._burst)

    async def finish(self, quiet_for: float) -> None:
        """Wait for the open probe or cancel it, and send none for `quiet_for` more seconds."""
        deadline = monotonic() + quiet_for + FINISH_WAIT
        while self._is_starved(now := monotonic(), quiet_for):
            if now >= deadline:
                break
            await asyncio.sleep(LOOK_AGAIN)
        await self.sender.finish(quiet_for)

    def status(self) -> dict[str, Any]:
        return {
            "unavailable": self.unavailable,
            "warning": self.warning,
            "audits_unavailable": self.not_audited,
            **self.audits.status(),
            "corruption": self.corruption.summary if self.corruption else None,
            "window": WINDOW,
            **asdict(self.tally(monotonic() - WINDOW)),
        }

    async def run(self) -> None:
        await self.sender.load_crashes()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._watch())
                await self._keep_probing()
        finally:
            await self.audits.close()
            await self.sender.store_crashes()

    async def _keep_probing(self) -> None:
        while True:
            waited_for = self._not_before
            try:
                await self._audit_if_due()
            except Exception as error:  # One odd turn must not stop the probes.
                log.error("an audit failed", engine=self._name, fault=describe_fault(error))
            try:
                await self._probe_if_due()
            except Exception as error:
                log.error("a probe failed", engine=self._name, fault=describe_fault(error))
                self._not_before = monotonic() + _ASK_AGAIN
            await self.sender.store_crashes()
            pause = self._not_before - monotonic()
            held_up = pause <= 0 and self._not_before == waited_for
            await sleep_or_wake(self._wake, _TICK if held_up else min(pause, _TICK))

    @property
    def _interval(self) -> float:
        return self.budget.settings.interval

    def _is_starved(self, now: float, quiet_for: float) -> bool:
        """Whether a probe is overdue because maintenance calls keep coming, from any client."""
        if (
            now > self.sender.suspended_until + quiet_for + FINISH_WAIT
            or now < self._not_before + PATIENCE
        ):
            return False
        target = self._target()
        return (
            target.ready
            and not self.sender.ruled_out(_PROBES, target)
            and self.budget.allows(Account.PROBES, now)
        )

    def _takes_probes(self, target: Target) -> bool:
        return not (self.sender.ruled_out(_PROBES, target) or self._refusal)

    async def _watch(self) -> None:
        """What must be noticed while a probe waits for its answer."""
        while True:
            target, now = self._target(), monotonic()
            self._metrics.probing.labels(self._name).set(
                self._takes_probes(target) and not self.warning
            )
            self.sender.watch(target, now)
            if target.out:  # Held requests go first.
                self._out_at, self._not_before = now, now + self._interval
            self.audits.turns.forget(time() - MAX_AGE if target.audits else math.inf)
            before = self.corruption
            is_overdue = self._unpublished and now >= self._page_by
            if before or is_overdue or now - target.violation_at < VIOLATION_LASTS:
                self._publish(target)
            if self.corruption and not before and not is_overdue:
                self._burst_unless_recent()
            await asyncio.sleep(min(_TICK, self._interval))

    async def _audit_if_due(self) -> None:
        target = self._follow_launch()
        while self._asked:
            turn, done = self._asked.popleft()
            try:
                if not turn.is_audited:
                    self._follow_up(await self._audit(turn, Occasion.SUSPECT))
            finally:
                done.set_result(None)
        settled = monotonic() >= self._out_at + self._interval
        is_open = (
            settled and target.ready and not (self._burst or self.sender.ruled_out(_AUDITS, target))
        )
        if is_open and (due := self.audits.next_due(monotonic(), Occasion.ROUTINE)):
            self._follow_up(await self._audit(*due))

    async def _probe_if_due(self) -> None:
        if burst := self._burst:
            began = monotonic()
            try:
                await self._run_burst()
            finally:
                self._burst, self._in_burst = None, False
                burst.set_result(found := self.tally(began))
            if found.total:
                self._burst_began, self._burst_ended = began, monotonic()
        elif (now := monotonic()) >= self._not_before and self.budget.allows(Account.PROBES, now):
            reads = await self._run_round()
            if reads is not None:
                self._not_before = now + self._interval / len(self._target().dp_ranks)
            self._follow_up(reads)

    def _follow_up(self, reads: list[Read] | None) -> None:
        if self._unpublished:
            self._want_burst()
        elif reads and self._is_in_doubt(reads):
            self._burst_unless_recent()

    def _is_in_doubt(self, latest: list[Read]) -> bool:
        """Whether a fault seems to have begun, or to have ended."""
        if self.corruption is None:
            return any(read.wrong for read in latest)
        last = list(islice(reversed(self._reads), _CORRECT_BEFORE_BURST))
        return len(last) == _CORRECT_BEFORE_BURST and not any(read.wrong for read in last)

    def _burst_unless_recent(self) -> None:
        if monotonic() - self._burst_ended >= _BURST_GAP * self._interval:
            self._want_burst()

    def _want_burst(self) -> None:
        self._burst = self._burst or asyncio.get_running_loop().create_future()
        self._wake.set()

    async def _run_burst(self) -> None:
        """Audits and probes take turns. A few audits are made however long their prompts are."""
        self._in_burst, self._burst_tokens, began = True, 0, monotonic()
        was_known = self.corruption is not None
        # A doubt that an audit has raised may be of a kind that no probe can confirm.
        last_wrong = next((read for read in reversed(self._reads) if read.wrong), None)
        audits_lead = bool(last_wrong and last_wrong.turn_tokens) and not was_known
        for number in range(BURST_ROUNDS):
            has_tokens, has_read = self._burst_tokens < BURST_TOKENS, False
            if has_tokens or number < SUSPECTS_AT_ONCE:
                has_read = await self._audit_in_burst(
                    screens=_SCREENS * (has_tokens and not was_known)
                )
            skips_probe = audits_lead and has_read and (number + 1) % _AUDITS_PER_PROBE
            if has_tokens and not (self._unpublished or skips_probe):
                has_read |= await self._run_round() is not None
            is_confirmed = self.corruption and self.tally(began).wrong >= CONFIRMING_READS
            if self._unpublished or not has_read or (is_confirmed and number >= SUSPECTS_AT_ONCE):
                break
        await self._locate()
        self._publish(self._target())
        # These find conversations that the new fault has spoilt.
        for _ in range(SUSPECTS_AT_ONCE if self.corruption and not was_known else 0):
            await self._audit_in_burst(screens=0)

    async def _audit_in_burst(self, screens: int) -> bool:
        """Cheap audits, which find a live fault sooner, and a whole one. False if none ran."""
        has_run = False
        for wanted in [Occasion.SCREEN] * screens + [Occasion.BURST]:
            is_open = not (
                self._unpublished or self.sender.ruled_out(_AUDITS, self._follow_launch())
            )
            if due := is_open and self.audits.next_due(monotonic(), wanted):
                if await self._audit(*due) is None:
                    return False
                has_run = True
        return has_run

    async def _locate(self) -> None:
        """Read probes without the cache, where a new fault lies."""
        found, self._page_by = self._unpublished, monotonic() + _PAGE_WAIT
        for _ in range(_UNCACHED_READS):
            if not found or self.sender.ruled_out(_PROBES, self._target()):
                break
            there = (r for r in self._reads if not found.dp_ranks or r.dp_rank in found.dp_ranks)
            if tally(r for r in there if r.at >= found.began_at).uncached >= _UNCACHED_READS:
                break
            if await self._run_round(uncached_on=found.dp_ranks) is None:
                await asyncio.sleep(min(self._interval, _MOMENT))

    def _follow_launch(self) -> Target:
        target = self._target()
        if target.launch != self.sender.launch:
            self.sender.launch, self._refusal = target.launch, None
            self._tester = self._new_tester(target)
        if target.weights != self._weights:
            if self._weights is not None:
                self.audits.forget()
            self._weights = target.weights
        self.audits.note_flush(target.flushed_at)
        return target

    def _new_tester(self, target: Target) -> CacheTester:
        return CacheTester(self._send_probe, target.layout, target.dp_ranks, monotonic, Random())

    async def _audit(self, turn: RealTurn, occasion: Occasion) -> list[Read] | None:
        """None if the engine may not be asked now."""
        learns = occasion is Occasion.ROUTINE and not self.corruption
        try:
            target = await self.sender.when_ready(_AUDITS)
            reads = await self.audits.run(
                turn, occasion, self._send_audit, self._tester.noise, learns=learns
            )
        except Interrupted:
            return None
        if target.through:
            self.on_transfers([read for read in reads if not read.control])
            reads = [read for read in reads if not read.only_in_decode]
        return self._count(reads, target)

    async def _run_round(self, uncached_on: tuple[int, ...] | None = None) -> list[Read] | None:
        """None if no probe could be made."""
        target = self._follow_launch()
        try:
            if uncached_on is not None:
                reads = await self._tester.read_uncached(uncached_on)
            else:
                reads = await self._tester.run_round(self._interval, in_burst=self._in_burst)
        except Interrupted:
            return None
        except (CannotProbe, NoAnswer) as error:
            self._note_failure(error)
            return None
        self._refusal = None
        self._metrics.noise.labels(self._name).set(self._tester.noise.level)
        if target.prefill_is_probed:
            reads = [read for read in reads if read.only_in_decode or not read.wrong]
        return self._count(reads, target)

    def _count(self, reads: list[Read], target: Target) -> list[Read]:
        # A pair's cache is prefill's. Only an audit knows that rank, and it knows none of decode's.
        if target.paired or target.through:
            reads = [
                r if r.turn_tokens and not r.only_in_decode else r._replace(dp_rank=None)
                for r in reads
            ]
        for read in reads:
            self._reads.append(read)
            self._metrics.count_read(self._name, read)
        if self.corruption:
            self._publish(target)
        elif self._unpublished or any(read.wrong for read in reads):
            self._unpublished = self._judge(target)
        return reads

    async def _send_probe(self, request: ProbeRequest) -> Scores:
        target = await self.sender.when_ready(_PROBES)
        if not target.identity:
            raise Interrupted
        request = request._replace(decodes=request.decodes and not target.through)
        server = ScoringServer(target.through or self._client, target.identity)
        account = None if self._in_burst else Account.PROBES
        return self._paid(account, await self.sender.send(_PROBES, server, request))

    async def _send_audit(
        self, server: ScoringServer, account: Account | None, request: ProbeRequest
    ) -> Scores:
        await self.sender.when_ready(_AUDITS)
        return self._paid(account, await self.sender.send(_AUDITS, server, request))

    def _paid(self, account: Account | None, scores: Scores) -> Scores:
        self._metrics.count_tokens(self._name, scores.computed_tokens, in_burst=account is None)
        if account:
            self.budget.spend(account, scores.computed_tokens)
        else:
            self._burst_tokens += scores.computed_tokens
        return scores

    def _note_failure(self, error: CannotProbe | NoAnswer) -> None:
        self._metrics.failures.labels(self._name).inc()
        refused = isinstance(error, CannotProbe)
        self._not_before = monotonic() + (_ASK_AGAIN if refused else self._interval)
        if refused and self._refusal != str(error):
            self._refusal = str(error)
            log.warning("the cache is not checked", engine=self._name, reason=self._refusal)

    def _judge(self, target: Target) -> Corruption | None:
        routed = bool(target.paired or target.through)
        setting = Circumstances(
            target.layout.tiers,
            target.paired,
            target.violation_at,
            self.audits.dp_size if routed else target.dp_size,
            takes_probes=self._takes_probes(target),
            serving_since=self._out_at,
            audits=target.audits,
            routed=routed,
        )
        reads = (read for read in self._reads if read.at > self._ended_at)
        return judge(reads, self.corruption, setting, monotonic())

    def _publish(self, target: Target) -> None:
        before, self._unpublished, self._page_by = self.corruption, None, math.inf
        self.corruption = self._judge(target) if target.enabled else None
        if before and not self.corruption:
            self._ended_at = monotonic()
