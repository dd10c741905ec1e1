"""Sends one-token requests after silence, at most one at a time for each rank."""

import asyncio
from collections.abc import Callable

from ....common.http import ConnectionFailure
from ....engine.client import Answer, CanaryForm, Identity
from ....engine.roles import Role
from ..assessment import State
from ..facts import NEVER, Facts, Rank
from ..metrics import CanaryOutcome
from ..rules.rank_view import RankView
from ..rules.schedule import canary_is_due, canary_is_lost
from .context import ProbeContext

_WRONG_FORM = (400, 404, 405, 422)
_TIMED_OUT = (0, 408, 504)
_ASLEEP_ROUTES = ("is_sleeping", "is_paused")
"""vLLM answers each with a flag of the same name."""


class Canaries:
    def __init__(self, context: ProbeContext, facts: Facts, on_good: Callable[[], None]) -> None:
        self._context, self._facts, self._on_good = context, facts, on_good
        self._open: dict[int, asyncio.Task[None]] = {}
        self._ended: dict[int, float] = {}
        self._asleep_routes = list(_ASLEEP_ROUTES)
        self._hushed_until = NEVER

    def send_if_due(self, view: RankView, identity: Identity, state: State) -> None:
        number, rank = view.number, view.rank
        if view.now < self._hushed_until:
            return
        if number in self._open:
            if not canary_is_lost(view, rank.canary_sent_at, state):
                return
            self._open[number].cancel()
            self._count(CanaryOutcome.ABANDONED)
        elif not canary_is_due(view, self._ended.get(number, NEVER)):
            return
        rank.canary_sent_at = view.now
        rank.canary_due_since = rank.canary_due_since or view.now
        self._open[number] = asyncio.create_task(self._send(number, rank, identity))

    def cancel_all(self) -> None:
        for task in self._open.values():
            task.cancel()
        self._open.clear()
        self._ended.clear()

    @property
    def are_open(self) -> bool:
        return bool(self._open)

    def hush(self, seconds: float) -> None:
        self._hushed_until = self._context.now() + seconds

    def note_server_answered(self, asked_at: float) -> None:
        """The server is up, so a canary that failed before `asked_at` was only refused."""
        for number, rank in self._facts.ranks.items():
            if number not in self._open and rank.canary_sent_at < rank.canary_refused_at < asked_at:
                rank.canary_due_since = rank.canary_admitted_at = None

    async def says_asleep(self) -> bool:
        context = self._context
        for name in list(self._asleep_routes if self._facts.role is not Role.ROUTER else ()):
            answer = await context.client.call(f"/{name}", timeout=context.settings().suspect_time)
            if answer.document.get(name) is True:
                return True
            if (answer.ok or answer.status == 404) and name not in answer.document:
                self._asleep_routes = [other for other in self._asleep_routes if other != name]
        return False

    async def _send(self, number: int, rank: Rank, identity: Identity) -> None:
        context, facts = self._context, self._facts
        if not identity.native and await self.says_asleep():
            facts.says_paused, rank.canary_due_since = True, None
            del self._open[number]
            return
        answer = await self._ask(identity, number if len(facts.ranks) > 1 else None)
        del self._open[number]
        self._ended[number] = now = context.now()
        outcome = _outcome_of(answer)
        self._count(outcome)
        facts.key_refused = answer.key_refused if answer.status else facts.key_refused
        if outcome is CanaryOutcome.OK:
            rank.canary_ok_at, rank.canary_status = now, None
            rank.answered_at = rank.canary_sent_at
            rank.canary_due_since = rank.canary_admitted_at = None
            context.metrics.canary_duration.labels(context.name).observe(now - rank.canary_sent_at)
            self._on_good()
        elif answer.failure is ConnectionFailure.OWN:
            rank.canary_due_since = rank.canary_admitted_at = None
        elif not self._went_unanswered(answer, now - rank.canary_sent_at):
            _note_refusal(rank, answer, now)

    async def _ask(self, identity: Identity, pinned: int | None) -> Answer:
        """Try the form that last worked, and then each other one that the engine may take."""
        context = self._context
        forms = list(CanaryForm) if identity.native else [CanaryForm.CHAT]
        if not identity.native and identity.model is None:
            forms.append(CanaryForm.TEXT)
        forms.sort(key=lambda form: form is not context.canary_form)
        for form in forms:
            answer = await context.client.canary(identity, pinned, form)
            if answer.status not in _WRONG_FORM:
                break
        context.canary_form = form if answer.ok else context.canary_form
        return answer

    def _went_unanswered(self, answer: Answer, waited: float) -> bool:
        """Whether a proxy's time limit ended a canary that the engine had accepted.

        A router's server error counts too: it says that the engines behind it do not answer.
        """
        timed_out = answer.status in _TIMED_OUT and waited >= self._context.settings().suspect_time
        return timed_out or (self._facts.role is Role.ROUTER and answer.status >= 500)

    def _count(self, outcome: CanaryOutcome) -> None:
        self._context.metrics.canaries.labels(self._context.name, outcome).inc()


def _note_refusal(rank: Rank, answer: Answer, now: float) -> None:
    if rank.canary_status is None:
        rank.canary_refused_since = now
    rank.canary_refused_at = now
    aborted = 500 if answer.ok else answer.status
    rank.canary_status = 429 if b"queue is full" in answer.body else aborted
    # A server error or a broken connection may mean that the engine has gone. So the canary
    # counts as unanswered until `note_server_answered` shows otherwise.
    if 0 < rank.canary_status < 500:
        rank.canary_due_since = rank.canary_admitted_at = None


def _outcome_of(answer: Answer) -> CanaryOutcome:
    aborted = b'"abort"' in answer.body or answer.document.get("error")
    if answer.ok and answer.body and not aborted:
        return CanaryOutcome.OK
    rejected = 300 <= answer.status < 500 and answer.status != 408
    return CanaryOutcome.REJECTED if rejected else CanaryOutcome.FAILED
