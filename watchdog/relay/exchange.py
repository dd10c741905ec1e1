"""One request and its response. This class serves every route that generates nothing."""

import asyncio

from ..wire.marks import MOVED_HEADER
from ..wire.routes import ApiFormat
from .attempt import Attempt, Client
from .backends.admin_calls import waits_for_probes
from .backends.backend import Backend
from .client_response import ClientHas, ClientResponse
from .context import RelayContext
from .http.messages import HttpRequest, RelayError, ResponseHead
from .http.upstream_connection import UpstreamFailure
from .metrics import OTHER_ROUTE, RequestOutcome
from .turn.failure_policy import NextStep, RequestState, after_failure

_IDEMPOTENT = frozenset((b"GET", b"HEAD", b"OPTIONS"))
_MODELS_PATH = "/v1/models"
_HEALTH_PATHS = frozenset(("/health", "/health_generate"))


class Exchange:
    api: ApiFormat | None = None
    _waiting: asyncio.Task[None] | None = None

    def __init__(
        self, context: RelayContext, client: Client, request: HttpRequest, response: ClientResponse
    ) -> None:
        self.client = client
        self.request = request
        self.response = response
        self.attempt: Attempt | None = None
        """The latest attempt. None while the request waits for one."""
        self._context = context
        self._outgoing = request
        """The head with which the next attempt is sent."""

    # From the client's connection.

    def start(self) -> None:
        if self.request.path in _HEALTH_PATHS and not self._context.in_service:
            message = "The watchdog has taken the engine out of service."
            self._end_with(RelayError(503, "engine_unavailable", message), RequestOutcome.REFUSED)
        elif waits_for_probes(self.request):
            self._waiting = asyncio.get_running_loop().create_task(self._start_after_probes())
        elif self.request.path == _MODELS_PATH and (fallback := self._standing_in()):
            self._outgoing = self.request.rewritten((MOVED_HEADER, b"0"))
            self._start_attempt(fallback, self.request.body)
        else:
            self._start_attempt(self._context.backend, self.request.body)

    def _standing_in(self) -> Backend | None:
        """The fallback, while the engine is out. Many clients list the models before they ask."""
        fallback, moved = self._context.fallback, MOVED_HEADER in self.request.fields
        if fallback and fallback.usable and self._context.backend.is_out and not moved:
            return fallback.backend
        return None

    async def _start_after_probes(self) -> None:
        backend = self._context.backend
        if backend.finish_probes:
            await backend.finish_probes()
        self._waiting = None
        self._start_attempt(backend, self.request.body)

    def refuse(self, error: RelayError) -> None:
        self._context.metrics.refused[error.code].inc()
        self._end_with(error, RequestOutcome.REFUSED)

    def client_left(self) -> None:
        self.response.writer.keep_alive = False
        self._finish(RequestOutcome.CANCELLED)

    def keep_waiting(self, now: float) -> None:
        """Called every second. Only a generation has a way to keep its client waiting."""

    # From the attempt.

    def on_interim(self, head: ResponseHead) -> None:
        if self.response.has is ClientHas.NOTHING:
            self.response.writer.send_interim(head)

    def on_head(self, head: ResponseHead) -> None:
        self._decide_keep_alive()
        self.response.start_body(head)

    def on_body(self, data: bytes) -> None:
        self.response.writer.send(data)

    def on_fast_path_batch(self, data: bytes) -> None:
        """Never called here, since only a generation enters the fast path."""

    def on_end(self) -> None:
        assert self.attempt and self.attempt.head
        self._end(self.attempt.head)

    def on_failure(self, attempt: Attempt, failure: UpstreamFailure) -> None:
        idempotent = self.request.method in _IDEMPOTENT
        state = RequestState(self.response.has, attempt.body is not None, idempotent)
        if after_failure(failure, state) is NextStep.RESEND:
            self._start_attempt(attempt.backend, attempt.body, fresh=True)
        else:
            self._fail(failure)

    # Steps that a generation shares.

    def _start_attempt(self, backend: Backend, body: bytes | None, *, fresh: bool = False) -> None:
        self.attempt = Attempt(self, backend, self._outgoing, body)
        self.attempt.start(fresh=fresh)

    def _decide_keep_alive(self) -> None:
        """The connection closes after a request that was not read to its end, and at shutdown."""
        leaving = self._context.closing or self._context.handed_over
        self.response.writer.keep_alive &= self.request.complete and not leaving

    def _end(self, head: ResponseHead) -> None:
        self.response.end(head)
        self._finish(RequestOutcome.of_status(head.status))

    def _fail(self, failure: UpstreamFailure) -> None:
        error = RelayError(502, "engine_unreachable", f"The engine {failure.cause}.")
        self._end_with(error, RequestOutcome.FAILED)

    def _end_with(self, error: RelayError, outcome: RequestOutcome) -> None:
        if self.response.has is ClientHas.NOTHING:
            self._decide_keep_alive()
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
