"""Decides which of one engine's real turns is audited when, and keeps what the audits showed."""

import math
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from functools import partial
from random import Random
from typing import Any

from ...common.token_bucket import TokenBucket
from ...engine.client import EngineClient
from ...inspection.judge.blame import engine_fault
from ...wire.conversation import conversation_key
from .audit import Audit, AuditOutcome
from .auditor import Auditor, Doubt
from .budget import Account, Budget
from .metrics import IntegrityMetrics
from .reads import Read
from .recent_turns import RecentTurns
from .request import CannotProbe, NoAnswer, ProbeRequest, tokenize
from .scores import Noise, Scores
from .scoring_server import ScoringServer, find_scoring_server
from .turns import MAX_REQUEST, CannotAudit, NotAudited, RealTurn

SUSPECTS_AT_ONCE = 6
_SUSPECT_EVERY = 60
"""After those, one more suspect is allowed in so many intervals between probes."""
_ROUTINE_GAP = 0.5
"""In intervals. An audit is several small requests, which cost more than their tokens."""
_SERVER_KEPT, _ASK_AGAIN = 60.0, 600.0
_REMEMBERED, _REPEATS = 256, 3

SendTo = Callable[[ScoringServer, Account | None, ProbeRequest], Awaitable[Scores]]
"""Has the server score a request, at the account's cost. None stands for suspicion."""


class Occasion(Enum):
    ROUTINE = auto()
    SUSPECT = auto()
    """The response was bad or doubtful, or an operator has asked."""
    BURST = auto()
    SCREEN = auto()
    """In a burst, but scored afresh only if its own cache raises a doubt."""


def _ended_at(turn: RealTurn) -> float:
    return time.monotonic() - (time.time() - turn.at)


class TurnAudits:
    def __init__(
        self, name: str, client: EngineClient, budget: Budget, metrics: IntegrityMetrics
    ) -> None:
        self._name, self._client, self._budget, self._metrics = name, client, budget, metrics
        self._random = Random()
        self.turns = RecentTurns(self._random)
        self.on_audit: Callable[[RealTurn, Audit], None] = lambda *_: None
        self.refusal: str | None = None
        """Why the engine took no audit the last time, as a sentence."""
        self._not_before = self._refused_until = self._flushed_at = -math.inf
        self._suspicion = TokenBucket(SUSPECTS_AT_ONCE, time.monotonic())
        self._server: tuple[ScoringServer, EngineClient | None, float] | None = None
        self._worker: EngineClient | None = None
        self._spoilt: deque[tuple[bytes | None, str | None]] = deque(maxlen=_REMEMBERED)
        self._of_bad: deque[tuple[float, AuditOutcome]] = deque(maxlen=_REMEMBERED)
        self._skipped: Counter[str] = Counter()
        self.last_skip = ""
        """Why a turn was last left out, as a sentence."""

    @property
    def dp_size(self) -> int | None:
        """How many ranks the audited server has, if that is known. A pair's router does not say."""
        return len(self._server[0].dp_ranks) if self._server else None

    def add(self, turn: RealTurn) -> None:
        if 0 < len(turn.request) <= MAX_REQUEST:
            self.turns.add(turn)
        else:
            self._skip(CannotAudit(NotAudited.TOO_LARGE))

    def forget(self) -> None:
        """Other weights would find the earlier answers unlikely."""
        self.turns.forget(math.inf)
        self._server, self.refusal, self._refused_until = None, None, -math.inf

    def of_bad_responses(self, since: float) -> list[AuditOutcome]:
        """For those that ended after this reading of `time.monotonic`."""
        return [outcome for at, outcome in self._of_bad if at >= since]

    def status(self) -> dict[str, Any]:
        return {"not_audited": dict(self._skipped)}

    async def close(self) -> None:
        worker, self._worker, self._server = self._worker, None, None
        if worker:
            await worker.close()

    def note_flush(self, at: float) -> None:
        """`at` is a reading of `time.monotonic`."""
        if at > self._flushed_at:
            self._flushed_at = at
            for turn in self.turns:
                turn.evicted |= _ended_at(turn) < at

    def next_due(self, now: float, wanted: Occasion) -> tuple[RealTurn, Occasion] | None:
        """A suspect goes before what is `wanted`."""
        if now < self._refused_until:
            return None
        in_burst = wanted is not Occasion.ROUTINE
        if (turn := self.turns.next_suspect()) and (in_burst or self._may_suspect(now)):
            return turn, Occasion.SUSPECT
        is_due = now >= self._not_before and self._budget.allows(Account.CACHED_TURNS, now)
        # A screen cannot see spoilt entries, so its turn may still get a whole audit.
        if (in_burst or is_due) and (
            turn := self.turns.next_ordinary(screened_too=wanted is Occasion.BURST) or turn
        ):
            return turn, wanted
        return None

    async def run(
        self, turn: RealTurn, occasion: Occasion, send: SendTo, noise: Noise, *, learns: bool
    ) -> list[Read]:
        """Leaves the outcome in the turn, unless only its cheap half was done."""
        turn.tried, is_routine = True, occasion is Occasion.ROUTINE
        on_suspicion = not is_routine
        self._not_before = time.monotonic() + _ROUTINE_GAP * self._budget.settings.interval

        def may_prefill(doubt: Doubt) -> bool:
            nonlocal on_suspicion
            if occasion is Occasion.SCREEN:
                return doubt is not Doubt.NONE
            now = time.monotonic()
            on_suspicion = on_suspicion or (doubt is Doubt.GRAVE and self._may_suspect(now))
            is_wanted = doubt is not Doubt.NONE or not noise.knows_turns
            can_pay = self._budget.allows if is_wanted else self._budget.has_savings
            return on_suspicion or can_pay(Account.FRESH_TURNS, now)

        def score(server: ScoringServer, request: ProbeRequest) -> Awaitable[Scores]:
            account = Account.FRESH_TURNS if isinstance(request.salt, str) else Account.CACHED_TURNS
            return send(server, None if on_suspicion else account, request)

        try:
            server = await self._server_of(turn)
            scoring, tokenizing = partial(score, server), partial(tokenize, server.client)
            auditor = Auditor(scoring, tokenizing, server, noise, time.monotonic, self._random)
            searches = occasion is Occasion.SUSPECT
            found = await auditor.audit(turn, may_prefill, search=searches, learns=learns)
        except (CannotAudit, CannotProbe, NoAnswer) as error:
            turn.audit = Audit(AuditOutcome.UNKNOWN, str(error))
            self._skip(error)
            return []
        self.refusal = None
        if found is None:
            self._metrics.audits.labels(self._name, "screened").inc()
            return []
        return self._conclude(turn, found)

    def _may_suspect(self, now: float) -> bool:
        """Takes one from the allowance, if there is one."""
        rate = 1 / (_SUSPECT_EVERY * self._budget.settings.interval)
        self._suspicion.refill(now, rate=rate, capacity=SUSPECTS_AT_ONCE)
        if allowed := self._suspicion.tokens >= 1:
            self._suspicion.take()
        return allowed

    async def _server_of(self, turn: RealTurn) -> ScoringServer:
        """It is asked for again and again, since a router's workers come and go."""
        now = time.monotonic()
        if not self._server or self._server[1] is not turn.router or now > self._server[2]:
            await self.close()
            try:
                server = await find_scoring_server(self._client, turn.router, self._connect)
                await tokenize(server.client, {"prompt": "ping"})
            except (CannotAudit, CannotProbe) as error:
                self.refusal, self._refused_until = str(error), now + _ASK_AGAIN
                raise
            self._server = server, turn.router, now + _SERVER_KEPT
        return self._server[0]

    def _connect(self, url: str) -> EngineClient:
        self._worker = EngineClient(url, self._client.api_key)
        self._worker.proof = self._client.proof
        return self._worker

    def _skip(self, error: Exception) -> None:
        reason = NotAudited.NO_ANSWER if isinstance(error, NoAnswer) else NotAudited.REFUSED
        reason = error.reason if isinstance(error, CannotAudit) else reason
        self._skipped[reason] += 1
        self.last_skip = str(error)
        self._metrics.not_audited.labels(self._name, reason).inc()

    def _conclude(self, turn: RealTurn, found: Audit) -> list[Read]:
        turn.audit, reads = found, [r._replace(served_at=_ended_at(turn)) for r in found.reads]
        self._metrics.audits.labels(self._name, found.outcome).inc()
        if turn.judgement.bad and engine_fault(turn.judgement):
            self._of_bad.append((_ended_at(turn), found.outcome))
        if reads and reads[0].spoilt:
            # One stale read spoils every later turn of its conversation. But conversations may also
            # begin alike, so the repeats do count for a little.
            entries = conversation_key(turn.request, turn.client_key), turn.salt
            reads[0] = reads[0]._replace(control=self._spoilt.count(entries) % _REPEATS > 0)
            self._spoilt.append(entries)
        if found.outcome.is_wrong:
            self.turns.keep_longer(turn)
        self.on_audit(turn, found)
        return reads
