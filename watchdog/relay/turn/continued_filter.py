"""Joins the engine's continuation to the stream that the client has."""

from msgspec.structs import replace

from ...common.slices import pause_point
from ...common.traffic import RequestMeta
from ...wire.decoding import Unreadable
from ..continuation.cut import Cut
from ..continuation.joining import Joiner, Spent, joiner_for, replayed
from ..continuation.obstacles import CannotContinue, Obstacle
from ..continuation.remainder import Remainder, remainder_for
from ..inspection_queue import Judged
from ..steps import Ending, FastPath, NotContinued, Step
from .filters import ResponseFilter

_UNKNOWN_SHAPE = (Unreadable, TypeError, AttributeError)


class ContinuedFilter(ResponseFilter):
    """Shows `inner` the whole turn, and gives the client only what it lacks."""

    def __init__(self, inner: ResponseFilter, cut: Cut, remainder: Remainder | None = None) -> None:
        self.repairer = inner.repairer
        self._inner, self._cut = inner, cut
        self._remainder = remainder or remainder_for(cut.client_api, cut.turn)
        self._joiner: Joiner | None = None
        """None for a retry, which is a whole new turn, and so is joined to nothing."""
        self._unsent = b""

    def replay(self, spent: Spent) -> None:
        """Show `inner` what the client has. Call this before `feed`. Raises `CannotContinue`."""
        cut = self._cut
        self._joiner = joiner_for(cut.api, cut.turn, spent)
        try:
            for frame in replayed(cut.api, cut.turn):
                pause_point()
                self._unsent += self._remainder.feed(self._inner.feed(frame).data)
        except Unreadable:
            raise CannotContinue(Obstacle.UNSUPPORTED) from None

    def feed(self, data: bytes) -> Step:
        try:
            return self._pass(self._joiner.feed(data) if self._joiner else data)
        except CannotContinue as error:
            return Step(then=NotContinued(error.obstacle))
        except _UNKNOWN_SHAPE:
            return Step(then=NotContinued(Obstacle.UNSUPPORTED))

    def end(self, *, complete: bool) -> Step:
        last = b""
        try:
            if complete and self._joiner:
                last = self._pass(self._joiner.flush()).data
        except (CannotContinue, *_UNKNOWN_SHAPE):
            complete = False
        step = self._inner.end(complete=complete)
        return replace(step, data=last + self._lacking(step.data))

    def ending(self) -> Ending:
        ending = self._inner.ending()
        return replace(ending, data=self._lacking(ending.data))

    def for_retry(self) -> ResponseFilter:
        return ContinuedFilter(self._inner.for_retry(), self._cut, self._remainder)

    def close(self, meta: RequestMeta, then: Judged, *, complete: bool) -> None:
        self._inner.close(replace(meta, api=self._cut.api), then, complete=complete)

    def _pass(self, frames: bytes) -> Step:
        step = self._inner.feed(frames)
        data, self._unsent = self._unsent + self._remainder.feed(step.data), b""
        # Every event is rewritten, so none can take the fast path.
        then = None if isinstance(step.then, FastPath) else step.then
        return Step(data, then, step.holding, step.finished)

    def _lacking(self, released: bytes) -> bytes:
        try:
            return self._remainder.feed(released)
        except Unreadable:
            return b""
