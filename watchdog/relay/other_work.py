"""A POST that is neither a generation nor maintenance, such as a request for embeddings.

It is passed through like any exchange, and is never sent again. But it can make an engine fail too,
so its client's retry is a suspect, and takes its turn at the gate.
"""

import asyncio
from time import monotonic

from ..wire.fingerprint import fingerprint
from .backends.probation import RequestProgress, Trial
from .backends.suspects import Loss, label_of
from .exchange import Exchange
from .metrics import RequestOutcome

_SILENCE = 1.0
_LOST = (RequestOutcome.FAILED, RequestOutcome.ENGINE_ERROR)


class OtherWork(Exchange):
    fingerprint: str | None = None
    hold_until: float | None = None
    trial: Trial | None = None
    belongs_to_sender = False
    _at_gate = False

    def start(self) -> None:
        if self._context.suspects.any:
            self._waiting = asyncio.get_running_loop().create_task(self._start_if_unknown())
        else:
            super().start()

    async def _start_if_unknown(self) -> None:
        suspects = self._context.suspects
        self.fingerprint = await self._context.arrival_work.run(self._fingerprint)
        self._waiting = None
        if suspects.suspect(self.fingerprint) or suspects.culprit(self.fingerprint):
            self._at_gate = True
            self._context.backend.enter(self)
        else:
            super().start()

    def _fingerprint(self) -> str:
        request = self.request
        return fingerprint(request.path, request.body or b"%d" % (request.length or 0))

    # What the gate asks.

    @property
    def size(self) -> int:
        return self.request.size

    def describe(self) -> None:
        """Only a generation is evidence for health."""

    def progress(self) -> RequestProgress | None:
        sent_at = self.attempt and self.attempt.sent_at
        return RequestProgress(sent_at, None, streamed=False) if sent_at else None

    def admit(self) -> None:
        self._start_attempt(self._context.backend, self.request.body, fresh=True)

    def _finish(self, outcome: RequestOutcome) -> None:
        backend, progress, now = self._context.backend, self.progress(), monotonic()
        waited = progress is not None and now - progress.sent_at >= _SILENCE
        lost = outcome in _LOST or (outcome is RequestOutcome.CANCELLED and waited)
        if self.trial:
            backend.gate.trials.note(self.trial, progress)
            backend.gate.trials.end(self.trial, now, lost=lost)
        if self._at_gate:
            backend.leave(self)
        if outcome is RequestOutcome.OK and self.fingerprint:
            self._context.suspects.acquit(self.fingerprint)
        super()._finish(outcome)
        if lost and progress:
            loss = Loss(backend.url, progress.sent_at, now, None)
            self._context.bodies.count(self, len(self.request.body or b""))
            self._waiting = asyncio.get_running_loop().create_task(self._report(loss))

    async def _report(self, loss: Loss) -> None:
        context = self._context
        known_as = self.fingerprint or await context.loss_work.run(self._fingerprint)
        context.bodies.forget(self, monotonic())
        context.suspects.note_loss(label_of(self.request, known_as), loss)
