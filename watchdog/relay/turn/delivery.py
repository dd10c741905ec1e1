"""Passes what a turn's attempts bring through a filter, into the one `ClientResponse`.

It decides nothing about the next attempt. What looks like a lost engine or a bad turn is reported
as a setback, and is kept from the client until the turn has decided.
"""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar

from ...common.slices import Job
from ...common.traffic import Opening
from ...wire.endings import (
    NO_PROGRESS,
    error_message,
    has_final_frame,
    has_finish_reason,
    reports_failure,
    server_error_at,
    sheds_load,
)
from ...wire.preamble import carries_output
from ..attempt import Attempt, Client
from ..backends.upstream import Upstream, failure_in
from ..client_response import ClientResponse
from ..context import RelayContext
from ..continuation.cut import Cut
from ..continuation.delivered import Delivered
from ..continuation.obstacles import Obstacle
from ..http.fast_path import Nowhere
from ..http.messages import RelayError, ResponseHead
from ..http.upstream_connection import UpstreamFailure
from ..metrics import RequestOutcome, SkipReason
from ..repair.actions import Action, RepairOutcome
from ..steps import BadTurn, Ending, ErrorAnswer, FastPath, NotContinued, Step, StopEngine
from .filter_selection import filter_for
from .filters import ErrorFilter, ResponseFilter
from .inbox import Inbox
from .next_attempt import Lost, Setback
from .request import TurnRequest
from .second_answer import SecondAnswerFilter

_TAIL = 256
_ENGINE = Upstream.ENGINE
_RUNAWAY = UpstreamFailure("was stopped because its output had degenerated")
_Result = TypeVar("_Result", Step, Ending)


class DeliveryOwner(Protocol):
    hold_until: float | None

    def set_back(self, setback: Setback) -> None: ...
    def decide_keep_alive(self) -> None: ...
    def end(self, head: ResponseHead) -> None: ...
    def fail(self, failure: UpstreamFailure) -> None: ...
    def end_with(self, error: RelayError, outcome: RequestOutcome) -> None: ...


class Delivery:
    attempt: Attempt | None = None
    filter: ResponseFilter | None = None
    """Set once an attempt has a response head."""
    head: ResponseHead
    """Of that response. A second answer is given under the first one's head."""
    opening: Opening | None = None
    """Of the response that is judged, whose id the client may never see."""
    salt: bytes | None = None
    """The watchdog's own, if the request of that response was sent under one."""
    model = ""
    """The model that began the client's stream."""
    first_output_at = 0.0
    """Of the latest attempt."""
    stream_output_at: float | None = None
    """When the stream had its first output, from whichever attempt."""
    passed_error = False
    """The engine's own error event has gone to the client."""
    aborted = shed = False
    """The engine gave up on it after status 200; the engine turned it away for its load."""

    _continued: ResponseFilter | None = None
    """The filter for an attempt that continues the stream."""
    _second: SecondAnswerFilter | None = None
    _step = Step()
    """The filter's last."""
    _judged = _ended = False
    """Whether the filter's `end`, and its `ending`, have been called."""
    _proxied = False
    """The attempt is at a router or a fallback, which may end a response that its engine lost."""
    _last_piece = b""
    """Of a stream that came through such a proxy."""
    _finish_seen = False
    """Such a stream has had a finish reason, so it is whole even without its final frame."""
    _last_batch = b""
    """What had passed on the fast path when the connection was lost."""
    _inbox: Inbox | None = None
    _slices: tuple[Job[Any], asyncio.Task[None]] | None = None
    _comment_timer: asyncio.TimerHandle | None = None

    def __init__(
        self,
        context: RelayContext,
        owner: DeliveryOwner,
        client: Client,
        request: TurnRequest,
        response: ClientResponse,
    ) -> None:
        self.client, self.api = client, request.api
        self.arrived_at = monotonic()
        self.repair = context.repair if context.inspects and not request.marks.unrepaired else None
        self._context, self._owner = context, owner
        self.request, self.response = request, response

    @property
    def busy(self) -> bool:
        """The filter is at work, or the turn has a setback to decide on."""
        return self._inbox is not None

    @property
    def engine_finished(self) -> bool:
        """Whether the engine has said all that it had to say."""
        ended = self.response.has_final_frame or has_final_frame(self._last_piece)
        return ended or self.passed_error or self._step.finished

    @property
    def sender_retries(self) -> bool:
        """Whether a router or a watchdog in front tries elsewhere if it gets an error status."""
        return self.request.marks.moved or self._context.settings.hold_requests is False

    def as_the_client_sees(self, outcome: RequestOutcome) -> RequestOutcome:
        """An answer that breaks off after status 200 is the engine's error."""
        broke_off = (self.passed_error or self.aborted) and outcome is RequestOutcome.OK
        return RequestOutcome.ENGINE_ERROR if broke_off else outcome

    # What the turn asks for.

    def expect(self, attempt: Attempt, continued: ResponseFilter | None) -> None:
        self.attempt, self._continued = attempt, continued
        self._proxied = attempt.backend.kind is not _ENGINE

    def start_stream(self, head: ResponseHead) -> None:
        self._owner.decide_keep_alive()
        self.response.start_stream(head, self.api, withhold=self.sender_retries)
        marks = self.request.marks
        if self._context.continues_streams and not (marks.moved or marks.continued):
            self.response.delivered = Delivered(self.api)

    def pause(self) -> Inbox:
        if self._inbox is None:
            if self.attempt:
                self.attempt.leave_fast_path()
            self._inbox = Inbox(self.attempt)
        return self._inbox

    def resume(self) -> None:
        attempt = self.attempt
        for event in self._close_inbox():
            if self.attempt is attempt:  # An event that finds a new inbox goes into that.
                event()

    def take_last_batch(self) -> None:
        data, self._last_batch = self._last_batch, b""
        if data:
            self._take_batch(data)

    def drop_attempt(self) -> None:
        """The client will get another attempt's response, and only that one is judged."""
        self._cancel_attempt()
        self.filter, self._step, self._last_piece = None, Step(), b""
        self._judged = self._ended = self._finish_seen = False

    def ask_again(self, cut: Cut | None, *, after_loop: bool) -> None:
        assert self.filter
        self._cancel_attempt()
        metrics, is_stream = self._context.metrics, self.response.is_stream
        self.filter = self._second = SecondAnswerFilter(
            self.filter, metrics, self.api, cut, is_stream=is_stream, after_loop=after_loop
        )
        self._judged = False

    def keep_first_answer(self, action: Action, outcome: RepairOutcome) -> None:
        assert self.filter and self.filter.repairer
        self.filter.repairer.actions.append((action, outcome))
        self._close_inbox()
        self._end(None)

    def drop_second_answer(self, failure: UpstreamFailure) -> None:
        self._cancel_attempt()
        self._judge(failure)

    def flush(self) -> None:
        """Give a stream that will not be finished whatever the filter still holds."""
        if self._ended and not self._slices:
            return
        if self.attempt:
            self.attempt.leave_fast_path()
        self.take_last_batch()
        held = b""
        if self._slices:
            (job, task), self._slices = self._slices, None
            task.cancel()
            job.advance(math.inf)
            held += job.result.data
        if self.filter and not self._judged:
            held += self.filter.end(complete=False).data
        if self.filter and not self._ended:
            held += self.filter.ending().data
        self._judged = self._ended = True
        # The watchdog that moved a stream here can continue it only if it has no part of a call.
        if self.response.is_stream and not self.request.marks.moved:
            self._send(held)

    def close(self) -> None:
        if self._comment_timer:
            self._comment_timer.cancel()
        self._close_inbox()
        self.attempt = None
        del self._owner  # It refers to this object, and cycles are collected late.

    def _cancel_attempt(self) -> None:
        if self.attempt:
            self.attempt.cancel()
        self.attempt = self._continued = None
        self._close_inbox()

    def _close_inbox(self) -> list[Callable[[], None]]:
        inbox, self._inbox = self._inbox, None
        if inbox is None:
            return []
        inbox.close()
        return inbox.events

    # What the attempt reports.

    def on_interim(self, head: ResponseHead) -> None:
        self.response.send_interim(head)

    def on_head(self, head: ResponseHead) -> None:
        if self._inbox:
            self._inbox.events.append(partial(self.on_head, head))
            return
        assert self.attempt
        if head.status >= 500:
            self.attempt.backend.last_failure = monotonic()
        if self._second:
            self._begin_second_answer(self._second, head)
        else:
            self._begin_answer(head)

    def on_body(self, data: bytes) -> None:
        if self._inbox:
            self._inbox.events.append(partial(self.on_body, data))
            return
        if self._may_stand_for_an_outage and self.head.is_event_stream:
            start = server_error_at(data)
            if start == 0:
                lost = Lost(UpstreamFailure("gave up in the middle of its answer"), answered=True)
                self._set_back(lost, otherwise=partial(self._pass_error, data))
                return
            if start:
                self.pause().events += [
                    partial(self.on_body, part) for part in (data[:start], data[start:])
                ]
                self.resume()
                return
            self._last_piece = data
            self._finish_seen |= has_finish_reason(data)
        self._feed(data)

    def on_fast_path_batch(self, data: bytes) -> None:
        if self.attempt and self.attempt.connection and self.attempt.connection.open:
            self._take_batch(data)
        else:
            self._last_batch += data  # Every stream may have been lost in this turn of the loop.

    def on_end(self) -> None:
        if self._inbox:
            self._inbox.events.append(self.on_end)
        elif self._proxied and self._is_cut_short:
            # A stream that the relay was to continue must not end as if it were whole.
            as_it_is = self.response.delivered is None
            lost = Lost(UpstreamFailure("ended its stream too early"), answered=as_it_is)
            self._set_back(lost, otherwise=self._judge)
        else:
            self._judge()

    def on_failure(self, attempt: Attempt, failure: UpstreamFailure) -> None:
        if not failure.stale:
            attempt.backend.last_failure = monotonic()
        if self._inbox:
            self._inbox.events.append(partial(self.on_failure, attempt, failure))
        else:
            self._set_back(Lost(failure))

    def _set_back(self, setback: Setback, otherwise: Callable[[], None] | None = None) -> None:
        """`otherwise` is done first if the turn keeps the attempt."""
        self.pause().events += [otherwise] if otherwise else []
        self._owner.set_back(setback)

    @property
    def _may_stand_for_an_outage(self) -> bool:
        """Whether an error may say that an engine is lost, and not that the request is at fault."""
        return self._proxied or self._context.backend.gate.engine_unavailable

    @property
    def _is_cut_short(self) -> bool:
        finished = self.engine_finished or self._finish_seen
        return self.response.is_stream and self.head.status == 200 and not finished

    # The head.

    def _begin_answer(self, head: ResponseHead) -> None:
        response, self.head = self.response, head
        self.aborted = self.shed = False
        # A stream that declares its length can take added frames only if repair may change it.
        extensible = head.length is None or self.repair is not None or response.is_stream
        stream = head.status == 200 and head.is_event_stream and extensible and not head.encoding
        if not (stream or response.is_stream):
            self._owner.decide_keep_alive()
        if head.status >= 400 and (response.is_stream or self._may_stand_for_an_outage):
            self.filter = ErrorFilter(may_pass=not response.is_stream)
            return
        if response.is_stream and not stream:
            self._owner.fail(
                UpstreamFailure(f"answered the resent request with HTTP {head.status}")
            )
            return
        if stream and not response.is_stream:
            self.start_stream(head)
        elif head.status != 200:
            response.start_body(head)
        # Any other head waits for its body, so that until then a resend leaves no trace.
        self.filter = self._continued or self._first_filter(head)
        self.opening = Opening(head.fields, head.is_event_stream)
        self.salt = self.attempt.salt if self.attempt else None

    def _first_filter(self, head: ResponseHead) -> ResponseFilter:
        context, request = self._context, self.request
        if request.marks.judged_by_sender:
            if head.status == 200 and context.inspects:
                context.inspection.skip(SkipReason.CONTINUATION)
            return ResponseFilter()
        orders = context.backend.orders
        self.model = orders.model
        # The next request may build on the engine's own copy, which repair cannot change.
        stored = orders.stores_responses and self.api.spec.stores_turns
        repairs = self.repair is not None and not (stored and request.peek().may_be_stored)
        return filter_for(context, self.api, request.judged_body, head, repairs=repairs)

    def _begin_second_answer(self, second: SecondAnswerFilter, head: ResponseHead) -> None:
        first, self._last_piece, self._finish_seen = self.head, b"", False
        same_form = (head.is_event_stream, head.encoding) == (first.is_event_stream, first.encoding)
        if head.status == 200 and same_form:
            second.begin(self._continued)
            self._step = Step(holding=True)
        else:
            self._set_back(Lost(UpstreamFailure("refused a second answer", delivered=False)))

    # The body.

    def _pass_error(self, data: bytes) -> None:
        self.passed_error = True
        self._feed(data)

    def _feed(self, data: bytes) -> None:
        assert self.filter
        is_error = self._note_failure(data)
        if self.opening and not self._second:
            self.opening.add(data)
        if self.head.status == 200:
            self._note_output(data, is_error=is_error)
        if self.filter.repairer:
            self._run(partial(self.filter.feed, data), self._after_feeding)
        else:
            self._after_feeding(self.filter.feed(data))

    def _after_feeding(self, step: Step) -> None:
        attempt, response, then = self.attempt, self.response, step.then
        assert attempt
        self._follow(step)
        if isinstance(then, FastPath):
            if attempt.last_output and attempt.connection:
                enter, since = attempt.connection.enter_fast_path, attempt.last_output
                if not then.batcher.passes:
                    enter(Nowhere(), then.batcher, since, then.size)
                elif response.allows_fast_path:
                    enter(response.writer.transport, then.batcher, since, then.size)
        elif isinstance(then, StopEngine):
            self._cancel_attempt()
            self._judge(_RUNAWAY)
        elif isinstance(then, NotContinued):
            self._set_back(then)

    def _take_batch(self, data: bytes) -> None:
        assert self.filter
        self._note_failure(data)
        if isinstance(fast := self._step.then, FastPath) and fast.batcher.passes:
            self.response.note_fast_path(data)
        if self._proxied:
            self._last_piece = data[-_TAIL:]
            self._finish_seen |= has_finish_reason(data)
        self._follow(step := self.filter.catch_up(data))
        if self.attempt and not isinstance(step.then, FastPath):
            self.attempt.leave_fast_path()

    def _follow(self, step: Step) -> None:
        self._step = step
        self._send(step.data)
        if step.holding and self._comment_timer is None:
            self._schedule_comment()

    def _send(self, data: bytes) -> None:
        if data:
            self.response.send(self.head, data)

    def _schedule_comment(self) -> None:
        """Send comments while output is held back, so that the client does not time out."""
        if self.repair and self.response.is_stream:
            loop = asyncio.get_running_loop()
            self._comment_timer = loop.call_later(self.repair.keep_alive, self._comment)

    def _comment(self) -> None:
        self._comment_timer = None
        if self._step.holding:
            self.response.keep_alive()
            self._schedule_comment()

    def _note_failure(self, data: bytes) -> bool:
        status = self.head.status
        if is_error := status >= 500 or reports_failure(data):
            self.aborted, self.shed = status == 200, self.shed or sheds_load(data)
        return is_error

    def _note_output(self, data: bytes, *, is_error: bool) -> None:
        """Record progress. A role frame, an error or a proxy's keep-alive comment proves none."""
        attempt, metrics = self.attempt, self._context.metrics
        assert attempt
        last, stream = attempt.last_output, self.response.is_stream
        goes_on = last is not None and not data.startswith(NO_PROGRESS)
        if goes_on or not stream or carries_output(self.api, data):
            # The HTTP server answers a background request by itself, before any token.
            at_once = not stream and self.api.spec.stores_turns and self.request.peek().needs_state
            shows_work = not (at_once or is_error)
            attempt.note_output(now := monotonic(), data.count(b"data:"), shows_work=shows_work)
            if last is None:
                if stream and not self.first_output_at:
                    self.stream_output_at = now
                    metrics.first_token.observe(now - self.arrived_at)
                self.first_output_at, self._owner.hold_until = now, None
            elif stream and goes_on:
                metrics.gaps.observe(now - last)

    # The end. `failure` says why the engine's response is not whole.

    def _judge(self, failure: UpstreamFailure | None = None) -> None:
        assert self.filter
        self._judged = True
        if self.filter.repairer:
            judge = partial(self.filter.end, complete=failure is None)
            self._run(judge, partial(self._after_judging, failure))
        else:
            self._after_judging(failure, self.filter.end(complete=failure is None))

    def _after_judging(self, failure: UpstreamFailure | None, step: Step) -> None:
        if isinstance(step.then, BadTurn):
            self._follow(step)
            self._set_back(step.then)
        elif isinstance(step.then, ErrorAnswer):
            self._on_error_answer(step.then.body)
        else:
            self._send(step.data)
            self._end(failure)

    def _on_error_answer(self, body: bytes) -> None:
        assert self.attempt
        status, is_stream = self.head.status, self.response.is_stream
        kind, engine_out = self.attempt.backend.kind, self._context.backend.is_out
        if failure := failure_in(status, body, kind, engine_out=engine_out):
            self._set_back(
                Lost(failure, answered=not is_stream), otherwise=partial(self._end, None)
            )
        elif not is_stream:
            self._end(None)
        elif self._continued:
            self._set_back(NotContinued(Obstacle.REFUSED))
        else:
            message = error_message(body) or f"The engine answered with HTTP {status}."
            error = RelayError(status, "engine_refused", message)
            self._owner.end_with(error, RequestOutcome.of_status(status))

    def _end(self, failure: UpstreamFailure | None) -> None:
        assert self.filter
        self._ended = True
        if self.filter.repairer:
            self._run(self.filter.ending, partial(self._after_ending, failure))
        else:
            self._after_ending(failure, self.filter.ending())

    def _after_ending(self, failure: UpstreamFailure | None, ending: Ending) -> None:
        if ending.repairs:
            self.head = self.head.for_new_body(ending.data, b"X-Watchdog-Repaired", ending.repairs)
        self._send(ending.data)
        if failure and not ending.whole:
            self._owner.fail(failure)
        else:
            self._owner.end(self.head)

    # Repair works in slices, between which the other streams get a turn.

    def _run(self, work: Callable[[], _Result], then: Callable[[_Result], None]) -> None:
        job, context = Job(work, has_room=False), self._context
        if job.advance(context.timing.repair_slice):
            then(job.result)
            return

        async def take_slices() -> None:
            result = await _finish_in_slices(job, context)
            self._slices = None
            self.pause().events.insert(0, partial(then, result))
            self.resume()

        self.pause()
        self._slices = job, asyncio.get_running_loop().create_task(take_slices())


async def _finish_in_slices(job: Job[_Result], context: RelayContext) -> _Result:
    while not job.wants_room:
        await asyncio.sleep(0)
        if job.advance(context.timing.repair_slice):
            return job.result
    async with context.room_for_a_prompt:
        job.give_room()
        while not job.advance(context.timing.repair_slice):  # noqa: ASYNC110
            await asyncio.sleep(0)
    return job.result
