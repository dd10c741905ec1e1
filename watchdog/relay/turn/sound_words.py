"""Continues a stream that went bad after sound words, as if the engine had lost it after them.

To the rest of the relay this is repair's retry: it is made once, at the same engine, and is neither
held nor moved.
"""

from ...common.traffic import RequestMeta
from ...inspection.judge.judgement import Judgement
from ...wire.decoding import MAX_DOCUMENT
from ...wire.errors import error_event
from ...wire.preamble import carries_output
from ...wire.responses import next_sequence_number
from ...wire.routes import ApiFormat
from ..client_response import ClientResponse
from ..context import RelayContext
from ..continuation.cut import Cut, examine
from ..continuation.delivered import Delivered
from ..continuation.joining import Spent
from ..continuation.obstacles import CannotContinue
from ..http.messages import ResponseHead
from ..repair.actions import Action, Ending, RepairOutcome
from ..repair.base import MayRetry
from .continuing import ContinuedFilter
from .filter_selection import filter_for
from .filters import ResponseFilter
from .repair_filter import RepairFilter


class SoundWords:
    """Tells repair whether the client's text can be continued, and keeps the `cut` if it can."""

    __slots__ = ("_api", "_body", "_context", "_delivered", "after_loop", "cut")

    def __init__(
        self, context: RelayContext, api: ApiFormat, body: bytes, delivered: Delivered
    ) -> None:
        self._context, self._api, self._body, self._delivered = context, api, body, delivered
        self.cut: Cut | None = None
        self.after_loop = False

    def can_continue(self, period: int) -> bool:
        judge, parser = self._context.inspection.judge, self._context.backend.tool_parser
        try:
            self.cut = examine(self._api, self._body, self._delivered, judge, parser, period)
        except CannotContinue:
            return False
        except Exception as error:
            self._context.inspection.fault(error)
            return False
        self.after_loop = period > 0
        return True


class SecondPartFilter(ResponseFilter):
    """Passes on the rest of the turn, while `first` keeps the verdict and the engine's own ending.

    `feed` raises `CannotContinue` if the engine's stream is no continuation.
    """

    retrying = True

    def __init__(
        self,
        first: RepairFilter,
        words: SoundWords,
        context: RelayContext,
        response: ClientResponse,
    ) -> None:
        assert words.cut
        self.head = first.head
        self.cut = words.cut
        self._on_trial = bytearray() if words.after_loop else None
        """After a loop, the rest waits here for its verdict. If it loops too, the model may mean
        to, and the client must not get the same copies again."""
        self.spent = Spent()
        """Set once the request for the rest has been planned."""
        self._first = first
        self._context = context
        self._response = response
        self._second: tuple[RepairFilter, ContinuedFilter] | None = None
        """What repairs the joined turn, and what takes from it the part that the client lacks."""
        self._has_added = False
        """The client has some of the rest, so the first ending no longer fits."""
        self._ended = False

    def accept_retry(self, head: ResponseHead) -> bool:
        if head.status != 200 or not head.is_event_stream or head.encoding:
            return False
        context, cut = self._context, self.cut
        inner = filter_for(context, cut.api, cut.request, head, self._response, context.repair)
        if not isinstance(inner, RepairFilter):
            return False
        self._second = inner, ContinuedFilter(inner, cut.client_api, cut)
        self._second[1].begin(self.spent)
        return True

    def feed(self, data: bytes) -> bytes:
        assert self._second
        _, joined = self._second
        released = joined.feed(data)
        self.runaway, self.crashed = joined.runaway, joined.crashed
        if self._on_trial is not None and len(self._on_trial) < MAX_DOCUMENT and not self.crashed:
            self._on_trial += released
            return b""
        released = self._take_trial() + released
        if released and not self._has_added:
            self._has_added = carries_output(self.cut.client_api, released)
        return released

    def _take_trial(self) -> bytes:
        held, self._on_trial = self._on_trial, None
        return bytes(held or b"")

    def end(self, *, complete: bool, may_retry: MayRetry) -> Ending:
        assert self._second
        (inner, joined), first = self._second, self._first.repairer
        rest = joined.end(complete=complete, may_retry=lambda: False).data
        self._ended, self.runaway = True, False
        whole = inner.repairer.judgement
        empty = whole is not None and _adds_nothing(whole, self.cut.turn.answer)
        outcome = first.note_second_answer(Action.CONTINUE, whole, empty=empty)
        if outcome is not RepairOutcome.SUCCEEDED and not self._has_added:
            return self._first_ending()
        first.actions += [each for each in inner.repairer.actions if each[0] is not Action.RETRY]
        return Ending(self._take_trial() + rest)

    def retry_failed(self) -> Ending:
        self._ended = True
        self._first.repairer.note_second_answer(Action.CONTINUE, None)
        if not self._has_added:
            return self._first_ending()
        message = "The engine was lost while it continued this turn."
        number = next_sequence_number(self._response.last_sent)
        return Ending(error_event(self.cut.client_api, 502, "engine_unreachable", message, number))

    def flush(self) -> bytes:
        if self._ended:
            return b""
        ending = self.retry_failed()
        return b"" if self._has_added else ending.data  # The relay adds its own error.

    def close(self, meta: RequestMeta, *, complete: bool) -> None:
        self.discard()
        self._first.close(meta, complete=complete)

    def discard(self) -> None:
        self._first.discard()
        if self._second:
            self._second[0].discard()

    def _first_ending(self) -> Ending:
        try:
            return Ending(self._first.repairer.first_ending())
        except Exception as error:
            self._context.inspection.fault(error)
            self.crashed = True
            return Ending(self._first.repairer.abandon())


def _adds_nothing(whole: Judgement, begun: str) -> bool:
    """Whether the joined turn has neither a call nor any words after its beginning."""
    return not any(
        choice.truncated or choice.output.calls or choice.output.content[len(begun) :].strip()
        for choice in whole.choices
    )
