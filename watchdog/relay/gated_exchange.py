"""An exchange that passes a backend's gate, and becomes a suspect if the engine loses it."""

import asyncio
from abc import abstractmethod
from time import monotonic

from ..wire.fingerprint import fingerprint
from .backends.backend import Backend
from .backends.probation import RequestProgress, Trial
from .backends.suspects import Loss, label_of
from .exchange import Exchange
from .metrics import RequestOutcome

_SILENCE = 1.0
"""A client that hangs up after this much silence may have given up on a wedged engine."""
_ANSWERED = (RequestOutcome.OK, RequestOutcome.CLIENT_ERROR)


class GatedExchange(Exchange):
    fingerprint: str | None = None
    """Worked out only when it can matter."""
    hold_until: float | None = None
    trial: Trial | None = None
    _backend: Backend
    """The one at whose gate the request waits, or has been admitted."""
    _unreported: Loss | None = None
    """A loss that waits for the fingerprint."""
    _lost_sent_at = 0.0
    """When the attempt was sent whose loss was last noted."""

    @property
    def size(self) -> int:
        return self.request.size

    @abstractmethod
    def progress(self) -> RequestProgress | None: ...

    def _learn_fingerprint(self) -> None:
        """A body that is streamed through is known only by its length."""
        request = self.request
        if self.fingerprint is None and (request.body or request.length):
            body = request.body or b"%d" % (request.length or 0)
            self.fingerprint = fingerprint(request.path, body)

    def _end_stay(self, *, lost: bool) -> None:
        """The request is no longer at the engine. It is `lost` if it got no whole answer."""
        progress, now = self.progress(), monotonic()
        if lost and progress and progress.sent_at != self._lost_sent_at:
            self._lost_sent_at = sent_at = progress.sent_at
            streamed_for = (progress.streamed_for or 0.0) if progress.streamed else None
            self._unreported = Loss(self._backend.url, sent_at, now, streamed_for, progress.events)
        if trial := self.trial:
            probation, self.trial = self._backend.gate.probation, None
            probation.note(trial, progress)
            probation.end(trial, now, lost=lost)

    def _acquit_stay(self) -> None:
        """The attempt ends at an engine that serves, so no later failure is put down to it."""
        if progress := self.progress():
            self._lost_sent_at = progress.sent_at
        self._end_stay(lost=False)

    def _report_loss(self) -> None:
        loss, self._unreported = self._unreported, None
        if loss and self.fingerprint:
            self._context.suspects.note_loss(label_of(self.request, self.fingerprint), loss)

    def _settle_suspicion(self, outcome: RequestOutcome) -> None:
        """A request that ends without its answer may come again, as its client's retry."""
        if self.fingerprint or outcome not in _ANSWERED:
            if outcome is RequestOutcome.OK and self.fingerprint:
                self._context.suspects.acquit(self.fingerprint)
            heard_at = max(self.attempt.heard_at, self.attempt.sent_at) if self.attempt else 0.0
            flowing = outcome is RequestOutcome.CANCELLED and monotonic() - heard_at < _SILENCE
            self._end_stay(lost=not (outcome in _ANSWERED or flowing))
            if self.fingerprint:
                self._report_loss()
            elif self._unreported:
                self._context.bodies.count(self, len(self.request.body or b""))
                self._reporting = asyncio.get_running_loop().create_task(self._report_later())

    async def _report_later(self) -> None:
        await self._context.loss_work.run(self._learn_fingerprint)
        self._context.bodies.forget(self, monotonic())
        self._report_loss()
