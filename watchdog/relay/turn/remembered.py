"""The part of a generation that is remembered beyond its body and beyond its end.

That is its fingerprint and its losses, for `suspects.py`, and its abridged form, for a relay that
has no room to keep its body.
"""

import asyncio
from abc import ABC
from collections.abc import Callable
from functools import partial
from time import monotonic

from ...common.slices import pause_point
from ...inspection.judge.abridging import abridged
from ...wire.fingerprint import fingerprint
from ...wire.peek import peek
from ..attempt import Attempt
from ..backends.probation import RequestProgress, Trial
from ..backends.suspects import Loss, label_of
from ..metrics import RequestOutcome
from .answering import Answering

_SILENCE = 1.0
"""A client that hangs up after this much silence may have given up on a wedged engine."""
_LARGE = 256 << 10
_SENT_POLL = 0.01


class Remembered(Answering, ABC):
    fingerprint: str | None = None
    """Worked out only when it can matter."""
    trial: Trial | None = None
    _unreported: Loss | None = None
    """A loss that waits for the fingerprint."""
    _reported_for: Attempt | None = None
    """The attempt whose loss was last noted."""
    _shedding: asyncio.Task[None] | None = None

    # Before the gate.

    def _read_request(self, then: Callable[[], None]) -> None:
        context, body = self._context, self.request.body
        crowded = context.bodies.is_crowded_by(self.size) or context.bodies.has_turn(self.client)
        if body and crowded and not context.backend.is_out:
            self._shedding = asyncio.get_running_loop().create_task(self._shed_body(body, then))
        elif len(body or b"") > _LARGE:
            self._waiting = asyncio.get_running_loop().create_task(self._read_in_turn(then))
        else:
            if self._may_be_known:
                self._learn_fingerprint()
            then()

    @property
    def _may_be_known(self) -> bool:
        return self._context.suspects.any or self._context.backend.in_trouble

    async def _read_in_turn(self, then: Callable[[], None]) -> None:
        await self._context.arrival_work.run(partial(self._read, identify=self._may_be_known))
        self._waiting = None
        then()

    def _read(self, *, identify: bool) -> None:
        """Health asks about all open requests at once, which is no time to read large ones."""
        self._peeked = peek(self.request.body or b"")
        if identify:
            pause_point()
            self._learn_fingerprint()

    async def _shed_body(self, body: bytes, then: Callable[[], None]) -> None:
        """The whole body is kept until the engine has it, and then only what judging needs."""
        context = self._context
        await context.arrival_work.run(partial(self._read, identify=True))
        markers = context.inspection.judge.settings.markers
        short = await context.arrival_work.run(partial(abridged, self.api, body, markers))
        fits = short and context.bodies.has_room_for_abridged(len(short))
        self._abridged = short if short and fits else b""
        then()
        while not (self.attempt and self.attempt.connection and self.attempt.connection.writable):  # noqa: ASYNC110
            await asyncio.sleep(_SENT_POLL)
        self.request.body = None
        context.bodies.count(self.client, len(self._abridged))
        context.bodies.end_turn(self.client, monotonic())

    @property
    def size(self) -> int:
        return self.request.size

    def _learn_fingerprint(self) -> None:
        """A body that is streamed through is known only by its length."""
        request = self.request
        if self.fingerprint is None and (request.body or request.length):
            self.fingerprint = fingerprint(
                request.path, request.body or b"%d" % (request.length or 0)
            )

    # At the engine.

    def progress(self) -> RequestProgress | None:
        attempt = self.attempt
        if not (attempt and attempt.sent_at):
            return None
        heard_at, streamed = attempt.heard_at, self.response.is_stream or self._peek.stream
        return RequestProgress(
            attempt.sent_at,
            heard_at - self._first_output_at if heard_at else None,
            streamed,
            attempt.events,
            self._joining is not None,
        )

    def _loss(self) -> Loss | None:
        """The present attempt as one that is lost now."""
        if self.attempt is self._reported_for or not (progress := self.progress()):
            return None
        streamed_for = (progress.streamed_for or 0.0) if progress.streamed else None
        return Loss(self._backend.url, progress.sent_at, monotonic(), streamed_for, progress.events)

    def _end_stay(self, *, lost: bool) -> None:
        if lost and (loss := self._loss()):
            self._unreported, self._reported_for = loss, self.attempt
        if trial := self.trial:
            trials, self.trial = self._backend.gate.trials, None
            trials.note(trial, self.progress())
            trials.end(trial, monotonic(), lost=lost)

    def _report_loss(self) -> None:
        loss, self._unreported = self._unreported, None
        if loss and self.fingerprint:
            self._context.suspects.note_loss(label_of(self.request, self.fingerprint), loss)

    def _note_stall(self, loss: Loss | None) -> None:
        """A request that leaves a stalled engine is a suspect before health has decided."""
        backend = self._backend
        self._end_stay(lost=True)
        if loss:
            if not backend.has_failed:
                failure = backend.failure(partly=not backend.stall.whole)
                self._context.suspects.note_failure(backend.url, failure)
            self._unreported = loss
            self._report_loss()

    # The end.

    def _end_with_suspicion(self, outcome: RequestOutcome) -> None:
        """A request that ends without its answer may come again, as its client's retry."""
        if self._shedding:
            self._shedding.cancel()
        attempt, context = self.attempt, self._context
        answered = outcome in (RequestOutcome.OK, RequestOutcome.CLIENT_ERROR)
        if answered and not self.fingerprint:
            return
        if outcome is RequestOutcome.OK and self.fingerprint:
            context.suspects.acquit(self.fingerprint)
        heard_at = max(attempt.heard_at, attempt.sent_at) if attempt else 0.0
        flowing = outcome is RequestOutcome.CANCELLED and monotonic() - heard_at < _SILENCE
        self._end_stay(lost=not (answered or flowing))
        self._reported_for = None
        if self._unreported and self.fingerprint:
            self._report_loss()
        elif self._unreported:
            context.bodies.count(self, len(self.request.body or b""))
            self._shedding = asyncio.get_running_loop().create_task(self._report_later())

    async def _report_later(self) -> None:
        await self._context.loss_work.run(self._learn_fingerprint)
        self._context.bodies.forget(self, monotonic())
        self._report_loss()
