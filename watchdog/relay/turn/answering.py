"""The half of a generation that passes an attempt's response on to the client.

The response goes through a `ResponseFilter`, which observes or repairs it, into the one
`ClientResponse`. An answer that stands for a lost engine is kept from the client if the request can
be tried again, which `Generation` decides.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from time import monotonic

from ...common.traffic import Opening, OpenRequest, RequestMeta
from ...wire.endings import (
    NO_PROGRESS,
    error_message,
    has_final_frame,
    reports_failure,
    server_error_at,
    sheds_load,
)
from ...wire.marks import marks_of
from ...wire.peek import Peek, peek
from ...wire.preamble import carries_output
from ...wire.routes import ApiFormat
from ..attempt import Attempt, Client
from ..client_response import ClientResponse
from ..context import RelayContext
from ..continuation.delivered import Delivered
from ..continuation.obstacles import CannotContinue, Obstacle
from ..exchange import Exchange
from ..http.fast_path import Nowhere
from ..http.messages import HttpRequest, RelayError, ResponseHead
from ..http.upstream_connection import UpstreamFailure
from ..metrics import RequestOutcome, SkipReason
from ..repair.actions import Ending
from .continuing import ContinuedFilter
from .failure_policy import Upstream, failure_in
from .filter_selection import filter_for
from .filters import ErrorFilter, ResponseFilter
from .repair_filter import RepairFilter
from .sound_words import SecondPartFilter, SoundWords

_TAIL = 256
_ENGINES_OWN = (RequestOutcome.OK, RequestOutcome.ENGINE_ERROR, RequestOutcome.FAILED)
"""The outcomes that neither the client nor the relay has decided."""
_ENGINE, _FALLBACK = Upstream.ENGINE, Upstream.FALLBACK


class Answering(Exchange, ABC):
    api: ApiFormat

    def __init__(
        self,
        context: RelayContext,
        client: Client,
        request: HttpRequest,
        response: ClientResponse,
        api: ApiFormat,
    ) -> None:
        super().__init__(context, client, request, response)
        self.api = api
        self.hold_until: float | None = None
        self._arrived_at = self._heard_at = monotonic()
        self._backend = context.backend
        """The backend at whose gate the request waits, or has been admitted."""
        self._filter: ResponseFilter | None = None
        """Set once an attempt has a response head."""
        self._opening: Opening | None = None
        """Of the response that is judged, whose id the client may never see."""
        self._joining: ContinuedFilter | None = None
        """Set while the attempt continues a stream that was cut."""
        self._abridged: bytes | None = None
        """What is judged in the place of a body that has no room. Empty if this has none either."""
        self._postponed: list[Callable[[], None]] | None = None
        """What the attempt has reported since it was lost, while that waits for its turn."""
        self._last_batch = b""
        """What had passed on the fast path when the connection was lost."""
        self._sound_words: SoundWords | None = None
        """Set if repair may ask to continue the stream, should it go bad."""
        self._next_slice: tuple[Attempt | None, Callable[[], None]] | None = None
        """What goes on with the filter's work in the loop's next turn, and for which attempt."""
        self._slicing: asyncio.Task[None] | None = None
        self._model = ""
        """The model that began the client's stream."""
        self._concurrency = 0
        self._admitted_at = self._first_output_at = 0.0
        self._had_output = False
        self._passed_error = False
        """The engine's own error event has gone to the client."""
        self._aborted = self._shed = False
        """The engine gave up on it after status 200; the engine turned it away for its load."""
        self._last_piece = b""
        """Of a stream that came through a proxy."""
        self._peeked: Peek | None = None
        self._marks = marks_of(request.fields, context.proofs)
        rank = request.text(b"x-data-parallel-rank")
        self._header_rank = int(rank) if rank and rank.isdecimal() and len(rank) < 6 else None
        self._repair = context.repair if context.inspects and not self._marks.unrepaired else None
        if self._repair:
            context.retry_budget.note_request(self._arrived_at)

    @abstractmethod
    def _try_again(self, failure: UpstreamFailure) -> bool:
        """Replace the attempt by another. If that is not allowed, the attempt is left as it is."""

    @abstractmethod
    def _postpone(self, step: Callable[[], None]) -> bool:
        """Have `step` taken in its turn, before `_try_again`. False if its turn is now."""

    @abstractmethod
    def _cannot_continue(self, obstacle: Obstacle) -> None: ...

    @abstractmethod
    def _continue_bad_turn(self, second_part: SecondPartFilter) -> None: ...

    # The request.

    @property
    def paired(self) -> bool:
        """A router sent it to both a prefill and a decode server, so only that may resend it."""
        fields = self.request.fields
        # A compressed request cannot be read, so it is assumed to be paired.
        hidden = b"x-override-bootstrap-room" in fields or b"content-encoding" in fields
        return hidden or self._peek.has_bootstrap_room

    def describe(self) -> OpenRequest | None:
        attempt = self.attempt
        if not (attempt and attempt.connection):
            return None
        return OpenRequest(
            attempt.sent_at,
            attempt.heard_at or None,
            self.response.is_stream or self._peek.stream,
            self._peek.has_tools,
            self._dp_rank,
            self.request.size,
            self.client.blocked or not attempt.uploaded,
        )

    @property
    def _peek(self) -> Peek:
        """The few fields of the body that the relay needs, read when they are first asked for."""
        self._peeked = self._peeked or peek(self.request.body or b"")
        return self._peeked

    @property
    def _dp_rank(self) -> int | None:
        """The rank as far as it is known. A large body is not read only to learn it."""
        if self._header_rank is None and self._peeked:
            return self._peeked.dp_rank
        return self._header_rank

    @property
    def _at_fallback(self) -> bool:
        return self._backend.kind is _FALLBACK

    @property
    def _sender_retries(self) -> bool:
        """Whether a router or a watchdog in front tries elsewhere if it gets an error status."""
        return self._marks.moved or self._context.settings.hold_requests is False

    # The response.

    def on_head(self, head: ResponseHead) -> None:
        assert self.attempt
        if head.status >= 500:
            self._backend.last_failure = monotonic()
        if self._filter:  # Only repair's retry keeps the filter of the attempt before it.
            if not self._filter.accept_retry(head):
                self._give_up_retry(UpstreamFailure("refused a retry"))
            return
        response, self._last_piece = self.response, b""
        self._aborted = self._shed = False
        # A stream that declares its length can take added frames only if repair may change it.
        extensible = head.length is None or self._repair is not None or response.is_stream
        stream = head.status == 200 and head.is_event_stream and extensible and not head.encoding
        if not response.is_stream:
            self._decide_keep_alive()
        if head.status >= 400 and (response.is_stream or self._may_stand_for_an_outage):
            self._filter = ErrorFilter(head, may_pass=not response.is_stream)
            return
        if response.is_stream and not stream:
            self._fail(UpstreamFailure(f"answered the resent request with HTTP {head.status}"))
            return
        if stream and not response.is_stream:
            self._start_stream(head)
        elif head.status != 200:
            response.start_body(head)
        # Any other head waits for its body, so that until then a resend leaves no trace.
        self._filter = self._filter_for(head)
        self._opening = Opening(head.fields, head.is_event_stream)

    def _start_stream(self, head: ResponseHead) -> None:
        self.response.start_stream(head, self.api, withhold=self._sender_retries)
        others_continue = self._marks.moved or self._marks.continued
        if self._context.continues_streams and not others_continue:
            self.response.delivered = Delivered(self.api)

    def _filter_for(self, head: ResponseHead) -> ResponseFilter:
        context = self._context
        if self._marks.judged_by_sender:
            if head.status == 200 and context.inspects:
                context.inspection.skip(SkipReason.CONTINUATION)
            return ResponseFilter(head)
        if self._joining is None:
            self._model = context.backend.model
            return self._first_filter(head)
        return self._joining

    def _first_filter(self, head: ResponseHead) -> ResponseFilter:
        """The filter for a response that begins the turn."""
        context, body, delivered = self._context, self.request.body, self.response.delivered
        repair = None if self._engine_keeps_the_turn else self._repair
        judged = body if self._abridged is None else self._abridged or None
        filter_ = filter_for(context, self.api, judged, head, self.response, repair)
        if delivered and body and isinstance(filter_, RepairFilter) and not self._abridged:
            self._sound_words = SoundWords(context, self.api, body, delivered)
            filter_.repairer.allow_continuation(self._sound_words.can_continue)
        return filter_

    @property
    def _engine_keeps_the_turn(self) -> bool:
        """The next request may build on the engine's copy, which repair cannot change."""
        stores = self.api is ApiFormat.RESPONSES and self._context.backend.stores_responses
        return stores and self._peek.may_be_stored

    @property
    def _may_stand_for_an_outage(self) -> bool:
        """Whether an error may say that an engine is lost, and not that the request is at fault."""
        return self._backend.kind is not _ENGINE or self._backend.gate.engine_unavailable

    def on_body(self, data: bytes) -> None:
        attempt = self.attempt
        assert attempt and self._filter
        if self._postponed is not None:
            self._postponed.append(partial(self.on_body, data))
            return
        if self._may_stand_for_an_outage and self._filter.head.is_event_stream:
            if (start := server_error_at(data)) is not None:
                if start:
                    self._pass_on(attempt, data[:start])
                    if not attempt.connection:
                        return
                data, lost = data[start:], UpstreamFailure("gave up in the middle of its answer")
                if self._postpone(partial(self.on_body, data)) or self._try_again(lost):
                    return
                self._passed_error = True
            self._last_piece = data
        self._pass_on(attempt, data)

    def _pass_on(self, attempt: Attempt, data: bytes) -> None:
        filter_, response = self._filter, self.response
        assert filter_
        self._note_failure(filter_.head, data)
        if self._opening and not filter_.retrying:
            self._opening.add(data)
        try:
            released = filter_.feed(data)
        except CannotContinue as error:
            if isinstance(filter_, SecondPartFilter):
                self._give_up_retry(UpstreamFailure("did not continue the turn"))
            else:
                self._cannot_continue(error.obstacle)
            return
        if released:
            response.send(filter_.head, released)
        if filter_.head.status == 200:
            self._note_output(attempt, data)
        self._follow_filter(attempt, filter_)

    def _follow_filter(self, attempt: Attempt, filter_: ResponseFilter) -> None:
        if filter_.runaway:
            attempt.cancel()
            self._end_filter(UpstreamFailure("was stopped because its output had degenerated"))
        elif filter_.busy:
            self._go_on_soon(partial(self._feed_rest, attempt, filter_))
        elif (batcher := filter_.batcher) and attempt.last_output and attempt.connection:
            enter, response = attempt.connection.enter_fast_path, self.response
            if not batcher.passes:
                enter(Nowhere(), batcher, attempt.last_output, filter_.batch_size)
            elif response.allows_fast_path:
                enter(response.writer.transport, batcher, attempt.last_output, filter_.batch_size)

    def _feed_rest(self, attempt: Attempt, filter_: ResponseFilter) -> None:
        self._send(filter_.feed(b""))
        self._follow_filter(attempt, filter_)

    def _end_filter(self, failure: UpstreamFailure | None) -> None:
        assert self._filter
        ending = self._filter.end(complete=failure is None, may_retry=self._may_retry)
        if self._filter.busy:
            self._send(ending.data)
            self._go_on_soon(partial(self._end_filter, failure))
        else:
            self._conclude(ending, failure)

    def _go_on_soon(self, step: Callable[[], None]) -> None:
        """Lets the other streams have a turn. The engine is not read until the filter is done."""
        self._next_slice = self.attempt, step
        if self._slicing is None:
            self._slicing = asyncio.get_running_loop().create_task(self._take_slices())
            if connection := self.attempt and self.attempt.connection:
                connection.reading.pause()
                self._slicing.add_done_callback(lambda _: connection.reading.resume())

    async def _take_slices(self) -> None:
        while self._next_slice and not (self._filter and self._filter.wants_room):
            self._take_next_slice()
            await asyncio.sleep(0)
        if self._next_slice:
            async with self._context.room_for_a_prompt:
                while self._next_slice and self._filter:
                    self._filter.give_room()
                    self._take_next_slice()
                    await asyncio.sleep(0)
        self._slicing = self._next_slice = None

    def _take_next_slice(self) -> None:
        assert self._next_slice
        (attempt, step), self._next_slice = self._next_slice, None
        if attempt is self.attempt and self._filter and self._filter.busy:
            step()

    def on_fast_path_batch(self, data: bytes) -> None:
        if self.attempt and self.attempt.connection and self.attempt.connection.open:
            self._take_batch(data)
        else:
            self._last_batch = data  # Every stream may have been lost in this turn of the loop.

    def _take_last_batch(self) -> None:
        data, self._last_batch = self._last_batch, b""
        if data and self.attempt and self._filter:
            self._take_batch(data)

    def _take_batch(self, data: bytes) -> None:
        assert self.attempt and self._filter
        self._note_failure(self._filter.head, data)
        if self._filter.batcher and self._filter.batcher.passes:
            self.response.note_fast_path(data)
        if self._backend.kind is not _ENGINE:
            self._last_piece = data[-_TAIL:]
        self._send(self._filter.catch_up(data))
        if self._filter.batcher is None:
            self.attempt.leave_fast_path()

    def on_end(self) -> None:
        filter_ = self._filter
        assert filter_
        if self._postponed is not None:
            self._postponed.append(self.on_end)
            return
        if isinstance(filter_, ErrorFilter) and not filter_.released:
            self._on_error_answer(filter_.head, filter_.body)
            return
        # A proxy may end its response in good order although the engine behind it was lost.
        cut_short = self._backend.kind is not _ENGINE and self.response.is_stream
        if cut_short and not self._has_finished and self._postpone(self.on_end):
            return
        if not (cut_short and self._try_again(UpstreamFailure("ended its stream too early"))):
            self._end_filter(None)

    def _on_error_answer(self, head: ResponseHead, body: bytes) -> None:
        backend, status = self._backend, head.status
        failure = failure_in(status, body, backend.kind, engine_out=self._context.backend.is_out)
        if failure and (self._postpone(self.on_end) or self._try_again(failure)):
            return
        if not self.response.is_stream:
            self._send(body)
            self._end(head)
        elif failure:
            self._fail(failure)
        elif self._joining:
            self._cannot_continue(Obstacle.REFUSED)
        else:
            message = error_message(body) or f"The engine answered with HTTP {status}."
            error = RelayError(status, "engine_refused", message)
            self._end_with(error, RequestOutcome.of_status(status))

    @property
    def _has_finished(self) -> bool:
        """Whether the engine has said all that it had to say."""
        ended = self.response.has_final_frame or has_final_frame(self._last_piece)
        return ended or self._passed_error or bool(self._filter and self._filter.holds_finish)

    def _send(self, data: bytes) -> None:
        if data and self._filter:
            self.response.send(self._filter.head, data)

    def _note_failure(self, head: ResponseHead, data: bytes) -> None:
        if head.status >= 500 or reports_failure(data):
            self._aborted, self._shed = head.status == 200, self._shed or sheds_load(data)

    def _note_output(self, attempt: Attempt, data: bytes) -> None:
        """Record progress. A role frame, or a proxy's keep-alive comment, proves none."""
        last, stream = attempt.last_output, self.response.is_stream
        goes_on = last is not None and not data.startswith(NO_PROGRESS)
        if goes_on or not stream or carries_output(self.api, data):
            # The HTTP server answers a background request by itself, before any token.
            at_once = self.api is ApiFormat.RESPONSES and not stream and self._peek.needs_state
            attempt.note_output(now := monotonic(), data.count(b"data:"), shows_work=not at_once)
            if last is None:
                self._first_output_at = now
                if stream and not self._had_output:
                    self._context.metrics.first_token.observe(now - self._arrived_at)
                self._had_output, self.hold_until = True, None
            elif stream and goes_on:
                self._context.metrics.gaps.observe(now - last)

    def _conclude(self, ending: Ending, failure: UpstreamFailure | None) -> None:
        """Act on the filter's ending. `failure` says why the engine's response is not whole."""
        assert self._filter
        self._send(ending.data)
        if ending.continues:
            first, words = self._filter, self._sound_words
            assert isinstance(first, RepairFilter) and words
            second = SecondPartFilter(first, words, self._context, self.response)
            self._filter = second
            self._continue_bad_turn(second)
        elif ending.retry_body is not None:
            self._start_attempt(self._backend, ending.retry_body)
        elif failure and self._filter.crashed:
            self._fail(failure)
        else:
            self._end(self._filter.head)

    def _give_up_retry(self, failure: UpstreamFailure) -> None:
        assert self._filter
        if self.attempt:
            self.attempt.cancel()
        self._conclude(self._filter.retry_failed(), failure)

    def _may_retry(self) -> bool:
        context, repair = self._context, self._repair
        if repair is None or self.paired or self._abridged or self._backend.gate.engine_unavailable:
            return False
        spend = context.retry_budget.spend
        return not context.closing and spend(monotonic(), repair.retry_share, repair.retry_floor)

    # The end.

    def _flush(self) -> None:
        """Give a stream that will not be finished whatever the filter still holds."""
        if self.attempt:
            self.attempt.leave_fast_path()
        self._take_last_batch()
        held = self._filter.flush() if self._filter else b""
        # The watchdog that moved a stream here can continue it only if it has no part of a call.
        if self.response.is_stream and not self._marks.moved:
            self._send(held)

    def _end_with(self, error: RelayError, outcome: RequestOutcome) -> None:
        self._flush()
        if self._filter and self.response.has_final_frame:
            self._end(self._filter.head)  # Only the last bytes of the HTTP framing were lost.
        else:
            super()._end_with(error, outcome)

    def _finish(self, outcome: RequestOutcome) -> None:
        self._flush()
        if self._filter and self._at_fallback:
            # Its verdict would be counted, and could page, against an engine that did not give it.
            self._filter.discard()
            self._context.inspection.skip(SkipReason.FALLBACK)
        elif self._filter:
            self._filter.close(self._meta(), complete=outcome is RequestOutcome.OK)
        elif self._joining:
            self._joining.discard()
        if outcome in _ENGINES_OWN and not (self._shed or self._marks.replayed):
            self._backend.note_outcome(
                failed=outcome is not RequestOutcome.OK, aborted=self._aborted
            )
        if self.attempt and self.attempt.heard_at:
            self._backend.note_rank_output(self._dp_rank, self.attempt.heard_at)
        super()._finish(outcome)

    def _meta(self) -> RequestMeta:
        fields = self.request.fields
        key = fields.get(b"authorization") or fields.get(b"x-api-key", b"")
        replayed = self._marks.replayed
        rank, openings = self._header_rank, (self.response.opening, self._opening)
        return RequestMeta(
            self.api,
            self._concurrency,
            rank,
            replayed,
            key,
            self._admitted_at,
            fields,
            openings,
            bool(self._abridged),
        )
