"""One request and its response, as the client's connection sees them."""

import asyncio
from abc import ABC, abstractmethod

from ..wire.routes import ApiFormat
from .attempt import Attempt, Client
from .client_response import ClientHas, ClientResponse
from .context import RelayContext
from .http.messages import HttpRequest, RelayError, ResponseHead
from .http.upstream_connection import UpstreamFailure
from .metrics import OTHER_ROUTE, RequestOutcome


class Exchange(ABC):
    api: ApiFormat | None = None
    attempt: Attempt | None = None
    """The latest attempt. None while the request waits for one."""
    _waiting: asyncio.Task[None] | asyncio.TimerHandle | None = None

    def __init__(
        self, context: RelayContext, client: Client, request: HttpRequest, response: ClientResponse
    ) -> None:
        self.client = client
        self.request = request
        self.response = response
        self._context = context

    # From the client's connection.

    @abstractmethod
    def start(self) -> None: ...

    def refuse(self, error: RelayError) -> None:
        self._context.metrics.refused[error.code].inc()
        self.end_with(error, RequestOutcome.REFUSED)

    def client_left(self) -> None:
        self.response.writer.keep_alive = False
        self._finish(RequestOutcome.CANCELLED)

    def keep_waiting(self, now: float) -> None:  # noqa: B027
        """Called every second. Only a generation has a way to keep its client waiting."""

    # The end.

    def decide_keep_alive(self) -> None:
        """The connection closes after a request that was not read to its end, and at shutdown."""
        leaving = self._context.closing or self._context.handed_over
        self.response.writer.keep_alive &= self.request.complete and not leaving

    def end(self, head: ResponseHead) -> None:
        self.response.end(head)
        self._finish(RequestOutcome.of_status(head.status))

    def fail(self, failure: UpstreamFailure) -> None:
        error = RelayError(502, "engine_unreachable", f"The engine {failure.cause}.")
        self.end_with(error, RequestOutcome.FAILED)

    def end_with(self, error: RelayError, outcome: RequestOutcome) -> None:
        if self.response.has is ClientHas.NOTHING:
            self.decide_keep_alive()
        self.response.fail(error)
        self._finish(outcome)

    def _finish(self, outcome: RequestOutcome) -> None:
        if self._waiting:
            self._waiting.cancel()
        if self.attempt:
            self.attempt.cancel()
            self.attempt = None  # It refers to this object, and cycles are collected late.
        self._context.metrics.requests[self.api or OTHER_ROUTE, outcome].inc()
        self.client.exchange_done(self.response.writer.keep_alive)
