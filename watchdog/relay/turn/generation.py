"""An exchange on a generation route. It waits at the gate, and can outlive the engine.

Each try at an engine is an `Attempt`. A failed attempt goes to `after_failure`, which may allow
another: the same request, or one that continues the stream, at this engine or at the fallback.
What an attempt brings is handled by the base class.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic

from ...common.traffic import OpenRequest
from ...wire.cache_salt import with_fresh_salt
from ...wire.marks import CONTINUED_HEADER, MOVED_HEADER
from ...wire.routes import CHAT_PATH, ApiFormat
from ..attempt import Attempt, Client
from ..backends.admission import held_too_long, out_of_service, quarantined, unavailable
from ..backends.backend import Backend
from ..backends.fallback import without_rank
from ..client_response import ClientHas, ClientResponse
from ..context import RelayContext
from ..continuation.cut import Cut, examine
from ..continuation.obstacles import CannotContinue, Obstacle
from ..continuation.planning import ContinuationPlan
from ..http.messages import HttpRequest, stream_head
from ..http.upstream_connection import UpstreamFailure
from ..metrics import CONTINUED, Moved, RequestOutcome
from .continuing import ContinuedFilter, plan_at
from .failure_policy import NextStep, RequestState, after_failure
from .filter_selection import filter_for
from .losses import Losses
from .query import QueryFailed
from .remembered import Remembered
from .sound_words import SecondPartFilter

COMMENT_EVERY = 15.0
REPAIR_PLANNING = 60.0
"""How long a bad turn's own ending waits for the engine to say how the turn can go on."""
_STALLED = UpstreamFailure("stopped answering")


class Generation(Remembered):
    def __init__(
        self,
        context: RelayContext,
        client: Client,
        request: HttpRequest,
        response: ClientResponse,
        api: ApiFormat,
    ) -> None:
        super().__init__(context, client, request, response, api)
        self._losses = Losses()
        self._resend_timer: asyncio.TimerHandle | None = None
        self._commented_at = 0.0
        self._cut: Cut | None = None
        """Set once the next attempt has to continue the client's stream."""
        self._obstacle: Obstacle | None = None
        """Why the stream was not continued, should it end in an error."""
        self._examined: tuple[int, Cut | Obstacle] | None = None
        """What `_examine` found, and how much the client had then."""
        self._asking_since: float | None = None
        self._in_turn = False
        self._postponing: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._backend.draining:
            # A Kubernetes Service steers only new connections, so a kept one would stay here.
            self.response.writer.keep_alive = False
            self.refuse(unavailable("draining", "The engine is draining."))
        elif self._marks.moved and self._backend.is_out:
            self.refuse(out_of_service())
        else:
            self._read_request(self._enter_gate)

    def describe(self) -> OpenRequest | None:
        if self._asking_since is None:
            return super().describe()
        # An engine that leaves the questions about continuing unanswered has stopped too.
        return OpenRequest(self._asking_since, None, False, False, None, self.request.size, False)

    def client_left(self) -> None:
        if self.attempt:
            self.attempt.leave_fast_path()
        if self.response.has_final_frame:  # Many clients do not wait for the end of the HTTP body.
            self.response.writer.keep_alive = False
            self._finish(RequestOutcome.OK)
            return
        if self.attempt and self.attempt.connection and not self._at_fallback:
            self._backend.note_hang_up()
        super().client_left()

    def keep_waiting(self, now: float) -> None:
        """Nothing is sent at first, so that until then a refusal can still be a real status."""
        response, after = self.response, self._context.settings.keep_alive_after
        if not (self.hold_until or self._at_fallback or self._context.backend.in_trouble):
            return
        heard_at = max(self._heard_at, self.attempt.heard_at if self.attempt else 0.0)
        if now - heard_at < after or now - self._commented_at < min(after, COMMENT_EVERY):
            return
        if response.has is ClientHas.NOTHING and self._peek.stream and not self._sender_retries:
            if self._filter or self.paired:  # The engine has begun an answer of another form.
                return
            self._decide_keep_alive()
            self._start_stream(stream_head())
        if response.is_stream and not response.withholds_head:
            self._commented_at = now
            response.keep_alive()

    # The gate.

    def _enter_gate(self) -> None:
        fallback, now = self._context.fallback, monotonic()
        # A stored response is found again only at the engine that gave it.
        stays_if_it_can = self.api is ApiFormat.RESPONSES and not self._context.backend.is_out
        if fallback and not stays_if_it_can and fallback.takes_next(now) and self._may_move(now):
            self._enter(fallback.backend, Moved.OPEN if self.hold_until else Moved.NEW)
        else:
            self._enter(self._context.backend)

    def _enter(self, backend: Backend, moved: Moved | None = None) -> None:
        if moved:
            self._context.metrics.moved[moved].inc()
        self._backend = backend
        backend.enter(self)

    def admit(self) -> None:
        # A count taken later would depend on the length of the answer, and so on its verdict.
        self._concurrency = len(self._backend.gate.active)
        self._admitted_at = monotonic()
        self._outgoing = self._head_for_attempt(self._cut)
        if self._cut:
            self._waiting = asyncio.get_running_loop().create_task(self._continue(self._cut))
        else:
            # A fallback's address may stand for several engines, of which one has refused it.
            fresh = self._at_fallback and self.hold_until is not None
            # The loss of a pooled connection may mean nothing, and needs the body once more.
            fresh |= self.trial is not None or self._abridged is not None
            self._start_attempt(self._backend, self.request.body, fresh=fresh)

    def _head_for_attempt(self, cut: Cut | None) -> HttpRequest:
        head = self.request
        if self.response.is_stream:  # The client's stream has begun uncompressed.
            target = CHAT_PATH if cut and cut.api is not self.api else None
            head = head.rewritten(without=(b"accept-encoding",), target=target)
        if cut:
            mark = CONTINUED_HEADER, self._context.proofs.value
            head = head.rewritten(mark, without=(CONTINUED_HEADER,))
        if self._at_fallback:
            head = head.rewritten((MOVED_HEADER, b"0"), without=(b"x-data-parallel-rank",))
        return head

    def _start_attempt(self, backend: Backend, body: bytes | None, *, fresh: bool = False) -> None:
        if self._at_fallback and body and self._peek.dp_rank is not None:
            body = without_rank(body)
        super()._start_attempt(backend, body, fresh=fresh)

    @property
    def belongs_to_sender(self) -> bool:
        return self._marks.moved or self.paired

    # Leaving an engine in trouble.

    async def prepare_to_move(self) -> None:
        """Do the long part of `move_to`, in slices."""
        sent = self.attempt and self.attempt.connection
        if sent and not self._at_fallback and self._may_move(monotonic()):
            await self._context.loss_work.run(self._prepare_next_attempt)

    def move_to(self, fallback: Backend, now: float) -> bool:
        """Go to the fallback. If that would lose the request, nothing changes."""
        if self._at_fallback or self._postponed is not None or not self._may_move(now):
            return False
        held = self in self._backend.gate.held
        if not held:
            sent = bool(self.attempt and self.attempt.connection)
            loss = self._loss()
            if self._give_up_attempt(_STALLED._replace(delivered=sent)) is None:
                self._losses.rule_out_fallback()
                return False
            self._note_stall(loss)
        self._backend.leave(self)
        self._enter(fallback, Moved.HELD if held else Moved.OPEN)
        return True

    def hand_back(self) -> bool:
        """Fail the request if its sender can try another engine."""
        if not (self._marks.moved or (self._sender_retries and self.response.allows_status)):
            return False
        self.refuse(out_of_service())
        return True

    def _may_move(self, now: float) -> bool:
        tied = self.request.body is None or self.belongs_to_sender or self._peek.needs_state
        return not tied and self._losses.may_move(now)

    # Failure.

    def on_failure(self, attempt: Attempt, failure: UpstreamFailure) -> None:
        if not (failure.stale or self._in_turn):
            self._backend.last_failure = monotonic()
        if self._postpone(partial(self.on_failure, attempt, failure)):
            return
        if not (self._filter and self._filter.retrying):
            if not self._try_again(failure):
                self._fail(failure)
        elif after_failure(failure, self._state()) is NextStep.RESEND:
            self._start_attempt(self._backend, attempt.body, fresh=True)
        else:
            self._conclude(self._filter.retry_failed(), failure)

    def _fail(self, failure: UpstreamFailure) -> None:
        if self.fingerprint and self._context.suspects.culprit(self.fingerprint):
            self.refuse(quarantined(self.fingerprint))
        else:
            super()._fail(failure)

    def _postpone(self, step: Callable[[], None]) -> bool:
        if self._in_turn:
            return False
        if self._postponed is None:
            self._postponed = []
            self._end_stay(lost=True)
            self._postponing = asyncio.get_running_loop().create_task(self._take_turn(self.attempt))
            if connection := self.attempt and self.attempt.connection:
                connection.reading.pause()
                self._postponing.add_done_callback(lambda _: connection.reading.resume())
        self._postponed.append(step)
        return True

    async def _take_turn(self, attempt: Attempt | None) -> None:
        if self._last_batch:
            await self._context.loss_work.run(lambda: None)
            self._take_last_batch()
        await self._context.loss_work.run(self._prepare_next_attempt)
        steps, self._postponed, self._postponing = self._postponed or (), None, None
        self._report_loss()
        self._in_turn = True
        for step in steps:
            if self.attempt is attempt:
                step()
        self._in_turn = False

    def _prepare_next_attempt(self) -> None:
        """The work that grows with the request and with what the client has."""
        self._learn_fingerprint()
        if not (self._has_finished or self._starts_anew):
            self._examine()

    def _try_again(self, failure: UpstreamFailure) -> bool:
        step = self._give_up_attempt(failure)
        if step is NextStep.RESEND and not self._cut:
            self._start_attempt(self._backend, self.request.body, fresh=True)
        elif step is not None:
            if self._at_fallback:
                self._losses.note_fallback_failure(monotonic())
            self._hold()
        return step is not None

    def _give_up_attempt(self, failure: UpstreamFailure) -> NextStep | None:
        """End the attempt and say what follows it. If nothing can, the attempt is left as it is."""
        if self.attempt:
            self.attempt.leave_fast_path()
        if self._has_finished or (self._filter and self._filter.retrying):
            self._obstacle = Obstacle.FINISHED
            return None
        state = self._state()
        step = after_failure(failure, state)
        if step is NextStep.FAIL:
            self._obstacle = Obstacle.TOO_OFTEN if state.may_hold else Obstacle.NO_ENGINE
            return None
        if not self._find_cut():
            return None
        self._losses.add(failure, outage_known=state.gate_closed or self._at_fallback)
        if failure.delivered and state.client_has.allows_resend:
            self._context.metrics.resent.inc()
        self._forget_attempt()
        return step

    def _state(self) -> RequestState:
        context, gate, losses = self._context, self._context.backend.gate, self._losses
        elsewhere = self._at_fallback or bool(context.fallback and context.fallback.usable)
        return RequestState(
            self.response.has,
            body_kept=self.request.body is not None,
            repeatable=not self.belongs_to_sender,
            resends=losses.resends,
            repair_retry=bool(self._filter and self._filter.retrying),
            gate_closed=gate.closed and not self._at_fallback,
            may_hold=elsewhere or (gate.holds and not context.closing),
            continuable=self.response.delivered is not None,
            refusals=0 if self._at_fallback else losses.refusals,
        )

    @property
    def _starts_anew(self) -> bool:
        """A stream that has only its opening frames is continued too, so that it keeps their id.

        No later frame of the Messages format repeats the id.
        """
        response = self.response
        repeats_id = response.last_sent and self.api is not ApiFormat.MESSAGES
        return response.has.allows_resend and not repeats_id

    def _find_cut(self) -> bool:
        """Whether another attempt can give the client the rest, by continuing or starting anew."""
        if self._starts_anew:
            return True
        found, self._examined = self._examine(), None
        if not isinstance(found, Cut):
            self._obstacle = found or self._obstacle
            return self.response.has.allows_resend
        # From here on the request is needed only in the form in which it is continued.
        self._cut, self._obstacle, self.request.body = found, Obstacle.NO_ENGINE, found.request
        self._context.bodies.count(self.client, len(found.request))
        return True

    def _examine(self) -> Cut | Obstacle | None:
        delivered, body, context = self.response.delivered, self.request.body, self._context
        if not (delivered and body):
            return None
        if self._examined is None or self._examined[0] != delivered.size:
            size, api = delivered.size, self._cut.api if self._cut else self.api
            judge, parser = context.inspection.judge, context.backend.tool_parser
            try:
                self._examined = size, examine(api, body, delivered, judge, parser)
            except CannotContinue as error:
                self._examined = size, error.obstacle
            except Exception as error:
                context.inspection.fault(error)
                self._examined = size, Obstacle.UNSUPPORTED
        return self._examined[1]

    def _forget_attempt(self) -> None:
        """The client will get another attempt's response, and only that one is judged."""
        if self._waiting:
            self._waiting.cancel()
        if self.attempt:
            self._heard_at = max(self._heard_at, self.attempt.heard_at)
            self.attempt.cancel()
        if filter_ := self._joining or self._filter:
            filter_.discard()
        self.attempt = self._filter = self._waiting = self._joining = None
        self._sound_words = self._asking_since = None
        if self._cut:
            self.response.expect_continuation()
        else:
            self.response.expect_resend()

    def _hold(self) -> None:
        gate, now = self._context.backend.gate, monotonic()
        self._end_stay(lost=True)
        self._backend.leave(self)
        if self.hold_until is None:
            self.hold_until = now + gate.hold_for
        if now >= self.hold_until:
            self.refuse(held_too_long())
        elif gate.closed:
            self._enter_gate()
        else:
            loop = asyncio.get_running_loop()
            self._resend_timer = loop.call_later(self._losses.delay, self._enter_gate)

    # Continuing.

    async def _continue(self, cut: Cut) -> None:
        context, model = self._context, self._context.backend.model
        try:
            if self._model and model and self._model != model:
                raise CannotContinue(Obstacle.OTHER_MODEL)
            joining = await context.loss_work.run(partial(self._join, cut))
            plan = await self._plan(cut, context.backend.gate.hold_for)
        except CannotContinue as error:
            self._waiting = None
            self._cannot_continue(error.obstacle)
        except QueryFailed as error:
            self._waiting = None
            self._end_stay(lost=True)
            # The questions were not the request, so their loss does not count against it.
            if not self._try_again(error.failure._replace(delivered=False, stale=False)):
                self._fail(error.failure)
        else:
            self._waiting = None
            joining.begin(plan.spent)
            self._start_attempt(self._backend, plan.body, fresh=True)

    async def _plan(self, cut: Cut, timeout: float) -> ContinuationPlan:
        self._asking_since = monotonic()
        try:
            return await plan_at(self._backend, self._context.backend, cut, self._outgoing, timeout)
        finally:
            self._asking_since = None

    def _join(self, cut: Cut) -> ContinuedFilter:
        """The filter reads what the client has now, since first tokens come for many at once."""
        context, head = self._context, stream_head()
        inner = filter_for(context, cut.api, cut.request, head, self.response, self._repair)
        joining = self._joining = ContinuedFilter(inner, self.api, cut)
        joining.replay()
        return joining

    def _continue_bad_turn(self, second_part: SecondPartFilter) -> None:
        self._outgoing = self._head_for_attempt(second_part.cut)
        self._waiting = asyncio.get_running_loop().create_task(self._ask_for(second_part))

    async def _ask_for(self, second_part: SecondPartFilter) -> None:
        try:
            plan = await self._plan(second_part.cut, REPAIR_PLANNING)
        except (CannotContinue, QueryFailed):
            self._waiting = None
            self._give_up_retry(UpstreamFailure("could not continue the turn"))
        else:
            self._waiting, second_part.spent = None, plan.spent
            self._start_attempt(self._backend, with_fresh_salt(plan.body), fresh=True)

    def _cannot_continue(self, obstacle: Obstacle) -> None:
        failure = UpstreamFailure(
            f"lost this stream, and could not continue it ({obstacle})", delivered=False
        )
        if self._at_fallback:  # Its own engine may still be able to.
            self._losses.rule_out_fallback()
            if self._try_again(failure):
                return
        self._obstacle = obstacle
        self._fail(failure)

    def _finish(self, outcome: RequestOutcome) -> None:
        if self._resend_timer:
            self._resend_timer.cancel()
        if self._postponing:
            self._postponing.cancel()
        if self.response.delivered and self.response.has is ClientHas.STREAM_OUTPUT:
            counters = self._context.metrics.continuations
            if self._passed_error or outcome in (RequestOutcome.FAILED, RequestOutcome.REFUSED):
                counters[self._obstacle or Obstacle.FINISHED].inc()
            elif self._cut and outcome is RequestOutcome.OK:
                counters[CONTINUED].inc()
        broke_off = (self._passed_error or self._aborted) and outcome is RequestOutcome.OK
        ended = RequestOutcome.ENGINE_ERROR if broke_off else outcome
        self._context.metrics.recent.add(monotonic(), ended if ended.is_failure else None)
        self._end_with_suspicion(ended)
        self._backend.leave(self)
        super()._finish(outcome)
