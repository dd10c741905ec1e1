"""An exchange on a route that generates nothing. Its response passes unread."""

import asyncio

from ..wire.marks import MOVED_HEADER
from .attempt import Attempt
from .backends.admin_calls import waits_for_probes
from .backends.backend import Backend
from .exchange import Exchange
from .http.messages import HttpRequest, RelayError, ResponseHead, own_head
from .http.upstream_connection import UpstreamFailure
from .metrics import RequestOutcome

_IDEMPOTENT = frozenset((b"GET", b"HEAD", b"OPTIONS"))
_MODELS_PATH = "/v1/models"
_HEALTH_PATHS = frozenset(("/health", "/health_generate"))


class PassThrough(Exchange):
    def start(self) -> None:
        is_probe, orders = self.request.path in _HEALTH_PATHS, self._context.backend.orders
        if is_probe and orders.passes_probes and not (orders.draining or self._context.closing):
            self.decide_keep_alive()
            self.end(own_head())
        elif is_probe and not self._context.in_service:
            message = "The watchdog has taken the engine out of service."
            self.end_with(RelayError(503, "engine_unavailable", message), RequestOutcome.REFUSED)
        elif waits_for_probes(self.request):
            self._waiting = asyncio.get_running_loop().create_task(self._start_after_probes())
        elif self.request.path == _MODELS_PATH and (fallback := self._standing_in()):
            self._send(fallback, self.request.rewritten((MOVED_HEADER, b"0")))
        else:
            self._send(self._context.backend, self.request)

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
        self._send(backend, self.request)

    def _send(self, backend: Backend, head: HttpRequest, *, fresh: bool = False) -> None:
        self._head = head
        self.attempt = Attempt(self, backend, head, self.request.body)
        self.attempt.start(fresh=fresh)

    # From the attempt.

    def on_interim(self, head: ResponseHead) -> None:
        self.response.send_interim(head)

    def on_head(self, head: ResponseHead) -> None:
        self.decide_keep_alive()
        self.response.start_body(head)

    def on_body(self, data: bytes) -> None:
        self.response.writer.send(data)

    def on_fast_path_batch(self, data: bytes) -> None:
        """Never called here, since only a generation enters the fast path."""

    def on_end(self) -> None:
        assert self.attempt and self.attempt.head
        self.end(self.attempt.head)

    def on_failure(self, attempt: Attempt, failure: UpstreamFailure) -> None:
        """Only a pooled connection that the engine had timed out gets a second try."""
        harmless = self.request.method in _IDEMPOTENT or not failure.delivered
        if failure.stale and harmless and attempt.body is not None:
            self._send(attempt.backend, self._head, fresh=True)
        else:
            self.fail(failure)
