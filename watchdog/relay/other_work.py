"""A POST that is neither a generation nor maintenance, such as a request for embeddings.

It is passed through like any exchange, and is never sent again. But it can make an engine fail too,
so its client's retry is a suspect, and takes its turn at the gate.
"""

import asyncio

from .backends.probation import RequestProgress
from .gated_exchange import GatedExchange
from .metrics import RequestOutcome
from .pass_through import PassThrough


class OtherWork(GatedExchange, PassThrough):
    belongs_to_sender = False

    def start(self) -> None:
        self._backend = self._context.backend
        if self._context.suspects.any:
            self._waiting = asyncio.get_running_loop().create_task(self._start_if_unknown())
        else:
            super().start()

    async def _start_if_unknown(self) -> None:
        suspects = self._context.suspects
        await self._context.arrival_work.run(self._learn_fingerprint)
        self._waiting = None
        if suspects.suspect(self.fingerprint) or suspects.culprit(self.fingerprint):
            self._backend.enter(self)
        else:
            super().start()

    def describe(self) -> None:
        """Only a generation is evidence for health."""

    def progress(self) -> RequestProgress | None:
        sent_at = self.attempt and self.attempt.sent_at
        return RequestProgress(sent_at, None, streamed=False) if sent_at else None

    def admit(self) -> None:
        self._send(self._backend, self.request, fresh=True)

    def _finish(self, outcome: RequestOutcome) -> None:
        self._settle_suspicion(outcome)
        self._backend.leave(self)
        super()._finish(outcome)
