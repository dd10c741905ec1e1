"""One client's connection: its requests in order, back-pressure, and time limits."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import cast

from ..wire.routes import api_for
from .backends.admin_calls import is_maintenance
from .client_response import ClientResponse
from .context import RelayContext
from .exchange import Exchange
from .http.backpressure import LARGE_READ, ReadSwitch
from .http.messages import HttpRequest, RelayError
from .http.request_parser import RequestParser
from .http.response_writer import ResponseWriter
from .kept_bodies import KEEP_ALWAYS
from .other_work import OtherWork
from .own_route import OwnRouteExchange
from .pass_through import PassThrough
from .turn.generation import Generation

KEEP_OTHER = 1024 * 1024
"""Bodies on other routes are streamed through above this size."""
_MAX_PIPELINED = 16
LINGER = 5.0
_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class ClientConnection(asyncio.Protocol):
    def __init__(self, context: RelayContext, connections: set["ClientConnection"]) -> None:
        self.exchange: Exchange | None = None
        self.blocked = False
        self._context = context
        self._connections = connections
        self._parser = RequestParser(context.settings)
        self._closed_at: float | None = None
        self._continued = False
        self._waits_for_room = False
        self._active_at = self._blocked_at = monotonic()

    # The event loop's callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._reading = ReadSwitch(self._transport)
        self._connections.add(self)
        if len(self._connections) > self._context.settings.max_connections:
            message = "The relay has too many connections (relay.max_connections)."
            self._refuse(RelayError(503, "too_many_connections", message))

    def data_received(self, data: bytes) -> None:
        if self._closed_at is not None:
            return
        if not self._parser.in_head:  # A head has one deadline, however slowly it trickles in.
            self._active_at = monotonic()
        self._parser.feed(data)
        if len(data) >= LARGE_READ:
            self._reading.yield_turn()
        self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed_at = monotonic()
        self._connections.discard(self)
        if self.exchange:
            self.exchange.client_left()
        self._forget_requests()

    def eof_received(self) -> None:
        # A half-close looks the same as a hang-up, so it counts as one, as in uvicorn and nginx.
        # `connection_lost` comes only once unsent bytes have drained. The engine should stop now.
        if self.exchange:
            self.exchange.client_left()

    def pause_writing(self) -> None:
        self._blocked_at = monotonic()
        self._set_blocked(True)

    def resume_writing(self) -> None:
        self._set_blocked(False)
        if self.exchange is None:
            self._advance_soon()

    # From the exchange.

    def resume_upload(self) -> None:
        self._active_at = monotonic()
        self._advance_soon()

    def exchange_done(self, keep_alive: bool) -> None:
        self.exchange = None
        self._active_at = monotonic()
        self._continued = False
        self._context.bodies.forget(self, self._active_at)
        if self._closed_at is not None:
            return
        request = self._parser.requests.popleft()
        if not (keep_alive and request.complete) or self._context.closing:
            self._close(linger=not (request.complete or request.websocket))
        elif self._parser.requests or self._parser.error or not self._reading.open:
            self._advance_soon()

    # From the listener.

    def close_if_idle(self) -> None:
        if not (self._parser.requests or self._parser.in_head or self._closed_at):
            self._close(linger=False)

    def give_away_if_idle(self, give: Callable[[int], bool]) -> None:
        """Closing it would fail a request that is on its way, so `give` gets the open socket."""
        busy = self._parser.requests or self._parser.in_head or self._closed_at
        if busy or self._transport.is_closing() or self._transport.get_write_buffer_size():
            return
        if give(self._transport.get_extra_info("socket").fileno()):
            self._close(linger=False)

    def end(self, error: RelayError) -> None:
        """Fail the open request, if there is one, and close."""
        if self.exchange:
            self.exchange.refuse(error)
        if self._closed_at is None:
            self._close(linger=False)

    def check_time(self, now: float) -> None:
        settings, parser = self._context.settings, self._parser
        quiet = now - self._active_at
        if self._closed_at is not None:
            unsent = self._transport.get_write_buffer_size()
            if now - self._closed_at > (settings.send_timeout if unsent else LINGER):
                self._transport.abort()
        elif self.blocked:
            if now - self._blocked_at > settings.send_timeout:
                self._transport.abort()
        elif not (parser.requests or parser.in_head):
            if quiet > settings.idle_timeout:
                self._close(linger=False)
        elif self._waits_for_room:
            self._advance()
        elif self._awaits_client() and quiet > settings.read_timeout:
            self._refuse(RelayError(408, "request_timeout", "The request did not arrive in time."))
        elif self.exchange:
            self.exchange.keep_waiting(now)

    def _awaits_client(self) -> bool:
        if not self._parser.requests:
            return True
        request = self._parser.requests[0]
        return self._reading.open and not (request.complete or request.websocket)

    # Requests.

    def _advance_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        if self._closed_at is not None:
            return
        parser = self._parser
        request = parser.requests[0] if parser.requests else None
        if parser.error and not (request and request.complete):
            self._refuse(parser.error)
            return
        if self.exchange:
            if self.exchange.attempt:
                self.exchange.attempt.upload()
        elif request and not self.blocked:
            self._start_if_ready(request)
        if self._closed_at is None:
            self._reading.set(self._wants_more())

    def _wants_more(self) -> bool:
        """Reading goes on during a response, since that is how a hang-up is noticed."""
        requests = self._parser.requests
        if self._waits_for_room or len(requests) > _MAX_PIPELINED:
            return False
        if len(requests) > 1 and any(each.size > KEEP_ALWAYS for each in list(requests)[1:]):
            return False
        if requests and self.blocked and not self.exchange:
            return False
        if not self.exchange or requests[0].complete:
            return True
        return self.exchange.attempt is not None and self.exchange.attempt.wants_upload

    def _start_if_ready(self, request: HttpRequest) -> None:
        """Start the request once its body is whole, or as soon as it is too large to keep."""
        context = self._context
        api = api_for(request.method.decode(), request.path)
        context.bodies.count(self, request.size)
        self._waits_for_room = False
        if request.complete:
            request.body = b"".join(request.parts)
            request.parts.clear()
        else:
            if not self._continued and request.http11 and request.text(b"expect") == "100-continue":
                self._continued = True
                self._transport.write(_CONTINUE)
            if not request.websocket and self._keeps(request, generation=api is not None):
                return
            context.bodies.forget(self, monotonic())
        response = ClientResponse(ResponseWriter(self._transport, request), api)
        if api is None and request.path in context.own_routes:
            self.exchange = OwnRouteExchange(context, self, request, response)
        elif api is None and request.method == b"POST" and not is_maintenance(request):
            self.exchange = OtherWork(context, self, request, response)
        elif api is None:
            self.exchange = PassThrough(context, self, request, response)
        else:
            self.exchange = Generation(context, self, request, response, api)
        self.exchange.start()

    def _keeps(self, request: HttpRequest, *, generation: bool) -> bool:
        """Whether a body that is still arriving is gathered, and not streamed through."""
        bodies, now = self._context.bodies, monotonic()
        size = request.length or request.size
        if not generation:
            return size <= KEEP_OTHER and not bodies.is_crowded_by(size)
        if size > self._context.settings.keep_body or bodies.has_waited_too_long(self, now):
            return False
        most = request.length or (size if size <= KEEP_ALWAYS else self._context.settings.keep_body)
        self._waits_for_room = not bodies.may_read(self, most, self.resume_upload, now)
        return True

    def _refuse(self, error: RelayError) -> None:
        if self.exchange:
            self.exchange.refuse(error)
        else:
            self._context.metrics.refused[error.code].inc()
            ClientResponse(ResponseWriter(self._transport, None), None).fail(error)
        if self._closed_at is None:
            self._close(linger=True)

    def _forget_requests(self) -> None:
        self._context.bodies.forget(self, monotonic())
        self._parser.close()

    # The socket.

    def _set_blocked(self, blocked: bool) -> None:
        self.blocked = blocked
        if self.exchange and self.exchange.attempt:
            self.exchange.attempt.set_blocked(blocked)

    def _close(self, *, linger: bool) -> None:
        """With `linger`, drop input for a while. Unread input would reset the connection."""
        self._closed_at = monotonic()
        self._forget_requests()
        if linger:
            self._reading.set(True)
            with suppress(RuntimeError):
                self._transport.write_eof()
        else:
            self._transport.close()
