"""The relay's part in continuing a stream: it asks the engine how, and joins the two streams."""

import asyncio

from msgspec.structs import replace

from ...common.slices import pause_point
from ...common.traffic import RequestMeta
from ...wire.decoding import OBJECT, Json, Unreadable, decode, encode
from ...wire.routes import RESPONSES_PATH, ApiFormat
from ..backends.backend import Backend
from ..continuation.cut import Cut
from ..continuation.joining import Spent, joiner_for, replayed
from ..continuation.obstacles import CannotContinue, Obstacle
from ..continuation.planning import ContinuationPlan, plan
from ..continuation.remainder import remainder_for
from ..http.messages import HttpRequest, ResponseHead
from ..http.upstream_connection import UpstreamFailure
from ..repair.actions import Ending
from ..repair.base import MayRetry
from .failure_policy import failure_in
from .filters import ResponseFilter
from .query import QueryFailed, query


async def plan_at(
    backend: Backend, own: Backend, cut: Cut, request: HttpRequest, timeout: float
) -> ContinuationPlan:
    """The questions carry the client's own headers. Raises `CannotContinue` or `QueryFailed`."""

    async def ask(api: ApiFormat, question: Json) -> Json:
        target = None if api is cut.api else RESPONSES_PATH
        marked = request.rewritten(without=(b"x-request-id",), target=target)
        status, body = await query(backend, api, marked, encode(question))
        if failure := failure_in(status, body, backend.kind, engine_out=own.is_out):
            raise QueryFailed(failure)
        if status != 200:
            raise CannotContinue(Obstacle.REFUSED)
        return decode(OBJECT, body)

    try:
        async with asyncio.timeout(timeout):
            return await plan(cut, ask)
    except TimeoutError:
        raise QueryFailed(UpstreamFailure("stopped answering")) from None
    except (Unreadable, LookupError, TypeError, AttributeError):
        raise CannotContinue(Obstacle.UNSUPPORTED) from None


class ContinuedFilter(ResponseFilter):
    """Shows `inner` the whole turn, and gives the client only what it lacks.

    `feed` raises `CannotContinue` if the engine's stream is no continuation.
    """

    def __init__(self, inner: ResponseFilter, api: ApiFormat, cut: Cut) -> None:
        self.head = inner.head
        self._inner, inner.may_pause = inner, False
        self._remainder = remainder_for(api, cut.turn)
        self._api, self._turn = cut.api, cut.turn
        self._replayed = replayed(cut.api, cut.turn)
        self._unsent = b""

    def begin(self, spent: Spent) -> None:
        """Call this before `feed`, once the request for the rest has been planned."""
        self._joiner = joiner_for(self._api, self._turn, spent)

    def replay(self) -> None:
        """Show `inner` what the client has. Otherwise that is done with the first frames."""
        frames, self._replayed = self._replayed, []
        for frame in frames:
            pause_point()
            try:
                self._unsent += self._remainder.feed(self._inner.feed(frame))
            except Unreadable:
                raise CannotContinue(Obstacle.UNSUPPORTED) from None

    @property
    def holds_finish(self) -> bool:
        return self._inner.holds_finish

    def feed(self, data: bytes) -> bytes:
        try:
            # Repair's retry is a whole new turn, so it is not joined to anything.
            return self._pass(data if self.retrying else self._joiner.feed(data))
        except (Unreadable, TypeError, AttributeError):
            raise CannotContinue(Obstacle.UNSUPPORTED) from None

    def end(self, *, complete: bool, may_retry: MayRetry) -> Ending:
        last = b""
        if complete and not self.retrying:
            try:
                last = self._pass(self._joiner.flush())
            except (Unreadable, TypeError, AttributeError, CannotContinue):
                complete = False
        ending = self._inner.end(complete=complete, may_retry=may_retry)
        return ending._replace(data=last + self._lacking(ending.data))

    def accept_retry(self, head: ResponseHead) -> bool:
        return self._inner.accept_retry(head)

    def retry_failed(self) -> Ending:
        ending = self._inner.retry_failed()
        return ending._replace(data=self._lacking(ending.data))

    def flush(self) -> bytes:
        return self._lacking(self._inner.flush())

    def close(self, meta: RequestMeta, *, complete: bool) -> None:
        self._inner.close(replace(meta, api=self._api), complete=complete)

    def discard(self) -> None:
        self._inner.discard()

    def _pass(self, frames: bytes) -> bytes:
        self.replay()
        released = self._inner.feed(frames) if frames else b""
        self._follow_inner()
        unsent, self._unsent = self._unsent, b""
        return unsent + self._remainder.feed(released)

    def _lacking(self, released: bytes) -> bytes:
        self._follow_inner()
        try:
            return self._remainder.feed(released)
        except Unreadable:
            return b""

    def _follow_inner(self) -> None:
        inner = self._inner
        self.runaway, self.retrying, self.crashed = inner.runaway, inner.retrying, inner.crashed
