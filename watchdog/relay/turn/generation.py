"""An exchange on a generation route. It carries out the commands of its `Turn`.

The timers, tasks and attempts of a turn are made here. What an attempt brings is the business of
`Delivery`.
"""

import asyncio
import math
from collections.abc import Coroutine
from functools import partial
from time import monotonic
from typing import Any

from ...common.slices import pause_point
from ...common.traffic import LONG_SILENCE, OpenRequest, Stay
from ...inspection.judge.abridging import abridged
from ...wire.cache_salt import own_salt, with_fresh_salt
from ...wire.routes import ApiFormat
from ..attempt import Attempt, Client
from ..backends.admission import out_of_service, quarantined, unavailable
from ..backends.backend import Backend
from ..backends.fallback import without_rank
from ..backends.probation import RequestProgress
from ..client_response import ClientHas, ClientResponse
from ..context import RelayContext
from ..continuation.cut import Cut
from ..continuation.obstacles import CannotContinue, Obstacle
from ..gated_exchange import GatedExchange
from ..http.messages import HttpRequest, RelayError, stream_head
from ..http.upstream_connection import UpstreamFailure
from ..metrics import Moved, RequestOutcome
from ..record import GAVE_UP, EndTrace, Purpose, SentAttempt
from ..repair.actions import Action
from ..steps import BadTurn, NotContinued
from .continued_filter import ContinuedFilter
from .continuing import find_rest, join, plan_at
from .counting import count_turn, record_of
from .delivery import Delivery
from .machine import (
    DONE,
    EXAMINING,
    RELAYING,
    Admitted,
    Ended,
    EnterGate,
    Examine,
    Examined,
    Planned,
    PlanRest,
    RequestRead,
    SendRequest,
    TimeUp,
    Turn,
    TurnEvent,
)
from .next_attempt import (
    AskAgain,
    DropSecondAnswer,
    Fail,
    KeepAttempt,
    KeepFirstAnswer,
    Lost,
    Refuse,
    Setback,
    Stalled,
    TryAgain,
    TurnFacts,
    Via,
)
from .query import QueryFailed
from .request import TurnRequest

COMMENT_EVERY = 15.0
_LARGE = 256 << 10
_SENT_POLL = 0.01
_READ, _ADMITTED, _ENDED = RequestRead(), Admitted(), Ended()
_DROPPED = Lost(UpstreamFailure("lost this request, while it served others"), dropped=True)


class Generation(GatedExchange):
    api: ApiFormat
    _rest: Cut | Obstacle | None = None
    """What the last examination found. None if another attempt would begin anew."""
    _planned: tuple[bytes, ContinuedFilter | None] | None = None
    """The body that planning has written, and the filter that joins its response to the stream."""
    _asking_since: float | None = None
    _shedding: asyncio.Task[None] | None = None
    _heard_at = _commented_at = 0.0
    _error: str | None = None
    """The code of the error with which the relay ends the request."""
    _end_trace: EndTrace | None = None
    was_dropped = False
    """The engine's counts have shown one of its attempts to be gone."""

    def __init__(
        self,
        context: RelayContext,
        client: Client,
        request: HttpRequest,
        response: ClientResponse,
        api: ApiFormat,
    ) -> None:
        super().__init__(context, client, request, response)
        self.api, self._backend = api, context.backend
        self._turn_request = turn_request = TurnRequest(request, api, context.proofs)
        self._delivery = delivery = Delivery(context, self, client, turn_request, response)
        self._turn = Turn(delivery.arrived_at)
        self._sent: list[SentAttempt] = []
        if context.begin_trace and not turn_request.marks.replayed:
            self._end_trace = context.begin_trace(request, api)
        if delivery.repair:
            context.retry_budget.note_request(delivery.arrived_at)

    def _handle(self, event: TurnEvent, facts: TurnFacts | None = None) -> None:
        command = self._turn.handle(event, monotonic(), facts)
        if command is None:
            return
        if self._waiting:  # It belongs to the phase that has just ended.
            self._waiting.cancel()
            self._waiting = self._asking_since = None
        match command:
            case EnterGate():
                self._enter_gate()
            case SendRequest():
                self._send()
            case PlanRest():
                self._begin(self._plan(Action.CONTINUE))
            case Examine(setback):
                self._examine(setback)
            case TryAgain():
                self._try_again(command)
            case AskAgain():
                self._ask_again(command)
            case KeepAttempt():
                self._delivery.resume()
            case KeepFirstAnswer(action, outcome):
                self._delivery.keep_first_answer(action, outcome)
            case DropSecondAnswer(failure):
                self._delivery.drop_second_answer(failure)
            case Fail(failure):
                self.fail(failure)
            case Refuse(error):
                self.refuse(error())

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._waiting = asyncio.get_running_loop().create_task(work)

    def _facts(self) -> TurnFacts:
        context, request, delivery = self._context, self._turn_request, self._delivery
        own, repair, moved, now = context.backend, delivery.repair, request.marks.moved, monotonic()
        has_budget = repair and context.retry_budget.allows(
            now, repair.retry_share, repair.retry_floor
        )
        return TurnFacts(
            client_has=self.response.has,
            engine_finished=delivery.engine_finished,
            can_continue=isinstance(self._rest, Cut),
            obstacle=self._rest if isinstance(self._rest, Obstacle) else None,
            body_kept=self.request.body is not None,
            abridged=request.abridged is not None,
            paired=request.paired,
            moved_here=moved,
            movable=request.movable,
            sender_retries=moved or (delivery.sender_retries and self.response.allows_status),
            at_fallback=self._backend.is_fallback,
            fallback_usable=bool(context.fallback and context.fallback.usable),
            engine_failed=own.orders.wholly_failed,
            gate_closed=own.gate.closed,
            holds=own.gate.holds and not context.closing,
            hold_until=self.hold_until or now + own.gate.hold_for,
            resend_delay=context.timing.resend_delay,
            may_retry=bool(has_budget)
            and not (context.closing or self._backend.gate.engine_unavailable),
        )

    # Events from outside.

    def start(self) -> None:
        context, body = self._context, self.request.body
        crowded = context.bodies.is_crowded_by(self.size) or context.bodies.has_turn(self.client)
        if self._backend.orders.draining:
            # A Kubernetes Service steers only new connections, so a kept one would stay here.
            self.response.writer.keep_alive = False
            self.refuse(unavailable("draining", "The engine is draining."))
        elif self._turn_request.marks.moved and self._backend.is_out:
            self.refuse(out_of_service())
        elif body and crowded and not self._backend.is_out:
            self._begin(self._abridge(body))
        elif body and len(body) > _LARGE:
            self._begin(self._read_large_request())
        else:
            if self._may_be_known:
                self._learn_fingerprint()
            self._handle(_READ)

    def admit(self) -> None:
        # A count taken later would depend on the length of the answer, and so on its verdict.
        self._turn_request.concurrency = len(self._backend.gate.active)
        self._turn_request.admitted_at = monotonic()
        self._handle(_ADMITTED)

    def set_back(self, setback: Setback) -> None:
        self._handle(setback, self._facts())

    async def divert(self) -> bool:
        """Leave an engine in trouble, for the fallback or back to the sender. False if it stays."""
        if not self._delivery.busy:
            self.set_back(Stalled(sent=bool(self.attempt and self.attempt.connection)))
            if self._turn.phase is EXAMINING and isinstance(self._waiting, asyncio.Task):
                await asyncio.wait([self._waiting])
        return self._backend.is_fallback or self._turn.phase is DONE

    @property
    def arrived_at(self) -> float:
        return self._delivery.arrived_at

    def give_up_attempt(self) -> bool:
        """The engine no longer has the request. False if the turn is busy with something else."""
        attempt = self.attempt
        if self._turn.phase is not RELAYING or self._delivery.busy or not attempt:
            return False
        self.was_dropped = True
        self._acquit_stay()
        attempt.leave_fast_path()
        attempt.cancel()
        self.set_back(_DROPPED)
        return True

    def keep_waiting(self, now: float) -> None:
        hold_for = self._context.backend.gate.hold_for
        heard_at = max(self._heard_at, self.attempt.heard_at if self.attempt else 0.0)
        hold_until = self.hold_until or now + hold_for
        if now >= self._turn.deadline(heard_at=heard_at, hold_until=hold_until, hold_for=hold_for):
            self._time_up()
        elif self.hold_until or self._backend.is_fallback or self._context.backend.in_trouble:
            self._comment_if_due(now, max(heard_at, self._delivery.arrived_at))

    def _time_up(self) -> None:
        self._handle(TimeUp(), self._facts())

    def _comment_if_due(self, now: float, heard_at: float) -> None:
        """Nothing is sent at first, so that until then a refusal can still be a real status."""
        response, request, delivery = self.response, self._turn_request, self._delivery
        after = self._context.settings.keep_alive_after
        if now - heard_at < after or now - self._commented_at < min(after, COMMENT_EVERY):
            return
        if (
            response.has is ClientHas.NOTHING
            and request.peek().stream
            and not delivery.sender_retries
        ):
            if delivery.filter or request.paired:  # The engine has begun an answer of another form.
                return
            delivery.start_stream(stream_head())
        if response.is_stream and not response.withholds_head:
            self._commented_at = now
            response.keep_alive()

    def client_left(self) -> None:
        if self.attempt:
            self.attempt.leave_fast_path()
        if self.response.has_final_frame:  # Many clients do not wait for the end of the HTTP body.
            self.response.writer.keep_alive = False
            self._finish(RequestOutcome.OK)
            return
        if self.attempt and self.attempt.connection and not self._backend.is_fallback:
            self._backend.note_hang_up()
        if self._backend.is_out or self.hold_until:
            self._error = GAVE_UP
        super().client_left()

    # What the gate and health ask.

    @property
    def belongs_to_sender(self) -> bool:
        return self._turn_request.marks.moved or self._turn_request.paired

    def describe(self) -> OpenRequest | None:
        attempt, request = self.attempt, self._turn_request
        if self._asking_since is not None:
            # An engine that leaves the questions about continuing unanswered has stopped too.
            return OpenRequest(self._asking_since, None, False, False, None, self.size, False)
        if not (attempt and attempt.connection):
            return None
        return OpenRequest(
            attempt.sent_at,
            attempt.heard_at or None,
            self.response.is_stream or request.peek().stream,
            request.peek().has_tools,
            request.dp_rank,
            self.size,
            self.client.blocked or not attempt.uploaded,
        )

    def stay(self, now: float, *, ended: bool = False) -> Stay | None:
        attempt, request = self.attempt, self._turn_request
        if not (attempt and attempt.sent_at and (ended or attempt.connection)):
            return None
        heard_at, quiet_since = attempt.heard_at, attempt.quiet_since
        begun = self.response.is_stream and bool(heard_at)
        # The Responses API runs its built-in tools in the middle of a stream.
        may_wait = not begun or self.api.spec.stores_turns
        matters = (ended and not begun) or now - quiet_since >= LONG_SILENCE
        return Stay(
            attempt.sent_at,
            quiet_since,
            (self._delivery.first_output_at, heard_at) if heard_at else None,
            self.response.is_stream,
            self.size,
            may_wait and matters and request.needs_preparation,
            now if ended else math.inf,
        )

    def progress(self) -> RequestProgress | None:
        attempt = self.attempt
        if not (attempt and attempt.sent_at):
            return None
        return RequestProgress(
            attempt.sent_at,
            attempt.heard_at - self._delivery.first_output_at if attempt.heard_at else None,
            self.response.is_stream or self._turn_request.peek().stream,
            attempt.events,
            self._turn.past.continued,
        )

    # Reading.

    @property
    def _may_be_known(self) -> bool:
        return self._context.suspects.any or self._context.backend.in_trouble

    def _read(self, *, identify: bool) -> None:
        """Health asks about all open requests at once, which is no time to read large ones."""
        self._turn_request.peek()
        if identify:
            pause_point()
            self._learn_fingerprint()

    async def _read_large_request(self) -> None:
        await self._context.arrival_work.run(partial(self._read, identify=self._may_be_known))
        self._handle(_READ)

    async def _abridge(self, body: bytes) -> None:
        """The whole body is kept until the engine has it, and then only what judging needs."""
        context = self._context
        await context.arrival_work.run(partial(self._read, identify=True))
        markers = context.inspection.judge.settings.markers
        short = await context.arrival_work.run(partial(abridged, self.api, body, markers))
        fits = short and context.bodies.has_room_for_abridged(len(short))
        self._turn_request.abridged = short = short if short and fits else b""
        self._shedding = asyncio.get_running_loop().create_task(self._shed_body(len(short)))
        self._handle(_READ)

    async def _shed_body(self, kept: int) -> None:
        while not (self.attempt and self.attempt.connection and self.attempt.connection.writable):  # noqa: ASYNC110
            await asyncio.sleep(_SENT_POLL)
        self.request.body = None
        self._context.bodies.count(self.client, kept)
        self._context.bodies.end_turn(self.client, monotonic())

    # Queued, and relaying.

    def _enter_gate(self) -> None:
        own, fallback = self._context.backend, self._context.fallback
        # A stored response is found again only at the engine that gave it.
        if fallback and (own.is_out or not self.api.spec.stores_turns):
            now = monotonic()
            if (
                fallback.takes_next(now)
                and self._turn_request.movable
                and self._turn.past.may_move(now)
            ):
                self._move(fallback.backend, Moved.OPEN if self.hold_until else Moved.NEW)
                return
        self._backend = own
        own.enter(self)

    def _move(self, fallback: Backend, moved: Moved) -> None:
        self._context.metrics.moved[moved].inc()
        self._backend = fallback
        fallback.enter(self)

    def _head(self) -> HttpRequest:
        continues = self._turn.past.continued or isinstance(self._rest, Cut)
        return self._turn_request.head(
            stream_begun=self.response.is_stream,
            continues=self._context.proofs if continues else None,
            moved=self._backend.is_fallback,
            to_router=self._backend.orders.is_router,
        )

    def _purpose(self) -> Purpose:
        if not self._sent:
            return Purpose.FIRST
        if self._turn.past.second_answer:
            return Purpose.SECOND_ANSWER
        return Purpose.CONTINUATION if self._turn.past.continued else Purpose.RESEND

    def _send(self, *, fresh: bool = False) -> None:
        backend, request, planned = self._backend, self._turn_request, self._planned
        (body, continued), self._planned = planned or (self.request.body, None), None
        # The loss of a pooled connection may mean nothing, and needs the body once more.
        fresh |= planned is not None or self.trial is not None or request.abridged is not None
        if backend.is_fallback:
            # A fallback's address may stand for several engines, of which one has refused it.
            fresh |= self.hold_until is not None
            if body and request.peek().dp_rank is not None:
                body = without_rank(body)
        self._sent.append(SentAttempt(monotonic(), self._purpose(), backend.is_fallback))
        self.attempt = Attempt(self._delivery, backend, self._head(), body)
        self._delivery.expect(self.attempt, continued)
        self.attempt.start(fresh=fresh)

    # Examining.

    def _examine(self, setback: Setback) -> None:
        self._delivery.pause()
        self._rest = None
        if isinstance(setback, Lost):
            self._end_stay(lost=True)
        self._begin(self._examine_in_turn(setback))

    async def _examine_in_turn(self, setback: Setback) -> None:
        """One crash loses every request at once, so this work waits for its turn."""
        work = self._context.loss_work
        await work.run(lambda: None)
        self._delivery.take_last_batch()
        self._rest = await work.run(partial(self._find_rest, setback))
        self._report_loss()
        self._handle(Examined(), self._facts())

    def _find_rest(self, setback: Setback) -> Cut | Obstacle | None:
        if not isinstance(setback, BadTurn):
            self._learn_fingerprint()
            if setback is _DROPPED:
                self._turn_request.drop_id()
            if self._delivery.engine_finished or self._turn.past.second_answer:
                return None
        return find_rest(self._context, self._turn_request, self.response, setback)

    def _try_again(self, command: TryAgain) -> None:
        context, backend, held = self._context, self._backend, self in self._backend.gate.held
        self._end_stay(lost=True)
        if command.via is Via.FALLBACK and self._unreported and not backend.orders.failed:
            # A request that leaves a stalled engine is a suspect before health has decided.
            context.suspects.note_failure(
                backend.url, backend.failure(partly=not backend.orders.stall.whole)
            )
        self._report_loss()
        if command.was_read and self.response.has.allows_resend:
            context.metrics.resent.inc()
        self._heard_at = max(self._heard_at, self.attempt.heard_at if self.attempt else 0.0)
        self.attempt = None
        self._delivery.drop_attempt()
        self.response.expect_attempt(continues=self._adopt_cut() is not None)
        if command.via is Via.SAME_BACKEND:
            self._send(fresh=True)
            return
        backend.leave(self)
        if command.via is Via.FALLBACK:
            assert context.fallback
            self._move(context.fallback.backend, Moved.HELD if held else Moved.OPEN)
        else:
            self.hold_until = self.hold_until or monotonic() + context.backend.gate.hold_for
            self._waiting = asyncio.get_running_loop().call_later(command.after, self._time_up)

    def _ask_again(self, command: AskAgain) -> None:
        self._context.retry_budget.spend(monotonic())
        self._delivery.ask_again(self._adopt_cut(), after_loop=command.after_loop)
        self._begin(self._plan(command.action))

    def _adopt_cut(self) -> Cut | None:
        if not isinstance(cut := self._rest, Cut):
            return None
        self._turn_request.replace_body(cut)
        self._context.bodies.count(self.client, len(cut.request))
        return cut

    # Planning.

    async def _plan(self, action: Action) -> None:
        try:
            if action is Action.RETRY:
                self._planned = (
                    await self._context.loss_work.run(self._turn_request.retry_body),
                    None,
                )
            else:
                assert isinstance(self._rest, Cut)
                self._planned = await self._plan_rest(self._rest)
        except CannotContinue as error:
            self.set_back(NotContinued(error.obstacle))
        except QueryFailed as error:
            # The questions were not the request, so their loss does not count against it.
            self.set_back(Lost(error.failure._replace(delivered=False, stale=False)))
        else:
            # The entries of a bad turn may be spoilt, and a second answer computes them all anew.
            salt = self._turn.past.second_answer and own_salt(self._planned[0])
            if salt and self.request.body and not self._backend.cache_bypass.on:
                self._backend.cache_bypass.keep(
                    self.request.body, self.request.client_key, salt.decode()
                )
            self._handle(Planned())

    async def _plan_rest(self, cut: Cut) -> tuple[bytes, ContinuedFilter]:
        context, began_with = self._context, self._delivery.model
        if began_with and context.backend.orders.model not in ("", began_with):
            raise CannotContinue(Obstacle.OTHER_MODEL)
        self._asking_since = monotonic()
        body, spent = await plan_at(self._backend, context.backend, cut, self._head())
        self._asking_since = None
        repairs = self._delivery.repair is not None
        continued = await context.loss_work.run(partial(join, context, cut, spent, repairs=repairs))
        if self._turn.past.second_answer:
            body = await context.loss_work.run(partial(with_fresh_salt, body))
        return body, continued

    # The end.

    def fail(self, failure: UpstreamFailure) -> None:
        if self.fingerprint and self._context.suspects.culprit(self.fingerprint):
            self.refuse(quarantined(self.fingerprint))
        else:
            super().fail(failure)

    def end_with(self, error: RelayError, outcome: RequestOutcome) -> None:
        self._delivery.flush()
        if self._delivery.filter and self.response.has_final_frame:
            self.response.close_final_frame()  # Only the last bytes of the framing were lost.
            self.end(self._delivery.head)
        else:
            self._error = error.code if outcome.is_failure else str(error.status)
            super().end_with(error, outcome)

    def _finish(self, outcome: RequestOutcome) -> None:
        delivery = self._delivery
        self._handle(_ENDED)
        if self._shedding:
            self._shedding.cancel()
        delivery.flush()
        self._settle_suspicion(delivery.as_the_client_sees(outcome))
        if self._backend.seeks_lost and (stay := self.stay(monotonic(), ended=True)):
            # An error may have come from the HTTP server, and shows nothing about a scheduler.
            answered = stay.streamed or delivery.as_the_client_sees(outcome) is RequestOutcome.OK
            self._backend.ended_stays.append(stay if answered else stay._replace(output=None))
        self._backend.leave(self)
        past, held = self._turn.past, self._turn.held
        record = record_of(delivery, outcome, self._error, held, self._sent)
        count_turn(self._context, self._backend, delivery, past, outcome, record, self._end_trace)
        delivery.close()
        super()._finish(outcome)
