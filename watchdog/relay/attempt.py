"""One try at one backend: it connects, sends the request, and reports what comes back."""

import asyncio
import math
import os
import ssl
from http import HTTPStatus
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from ..common.traffic import AdminCall
from ..wire.cache_salt import SALT_HEADER, outgoing, own_salt
from ..wire.carried_fields import pack, unpack
from ..wire.marks import CONTINUED_HEADER
from ..wire.routes import ApiFormat
from .backends.admin_calls import call_of
from .backends.backend import Backend
from .http.messages import LAST_CHUNK, HttpRequest, ResponseHead, chunk
from .http.upstream_connection import UpstreamConnection, UpstreamFailure

_MAX_UNATTENDED = 64
_UNATTENDED_WAIT = 1800.0
_BY_A_PROXY = (HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT)
"""These do not say what the engine has made of a call."""
_BACKLOG_TIME = 1.0
"""What arrives this soon after a client has begun to read again was waiting in buffers."""


class Client(Protocol):
    """The client's connection, as exchanges and attempts see it."""

    blocked: bool

    def resume_upload(self) -> None: ...
    def exchange_done(self, keep_alive: bool) -> None: ...


class AttemptOwner(Protocol):
    """The exchange that an attempt belongs to. It gets `on_end` or `on_failure` at most once."""

    @property
    def client(self) -> Client: ...
    @property
    def api(self) -> ApiFormat | None: ...
    def on_interim(self, head: ResponseHead) -> None: ...
    def on_head(self, head: ResponseHead) -> None: ...
    def on_body(self, data: bytes) -> None: ...
    def on_fast_path_batch(self, data: bytes) -> None: ...
    def on_end(self) -> None: ...
    def on_failure(self, attempt: "Attempt", failure: UpstreamFailure) -> None: ...


class Attempt:
    salt: bytes | None = None
    """The watchdog's own, if the request was sent under one."""

    def __init__(
        self, owner: AttemptOwner, backend: Backend, request: HttpRequest, body: bytes | None
    ) -> None:
        """`body` is None when the request is too large to keep, and is streamed through."""
        self.backend = backend
        self.body = body
        self.connection: UpstreamConnection | None = None
        """Set from when the request is sent until the attempt ends."""
        self.head: ResponseHead | None = None
        self.sent_at = 0.0
        self.uploaded = body is not None
        self.last_output: float | None = None
        """When the engine last sent some of a successful generation."""
        self._owner, self._request = owner, request
        self._connecting: asyncio.Task[None] | None = None
        self._call: AdminCall | None = None
        """Set while it is a maintenance call that the engine has not answered."""
        self._giving_up: asyncio.TimerHandle | None = None
        """Set once the caller of such a call has left."""
        self._heard_at = self._wrote_at = 0.0
        self._events = 0
        self._backlog_until = -math.inf

    def start(self, *, fresh: bool) -> None:
        if self._owner.api is None and (call := call_of(self._request, self.body, monotonic())):
            self._call = call
            self.backend.admin_calls.note(self, call)
        # A streamed body cannot be sent twice, so it never risks a stale connection.
        connection = None if fresh or self.body is None else self.backend.pool.take()
        if connection:
            self._send(connection)
        else:
            self._connecting = asyncio.get_running_loop().create_task(self._connect())

    def cancel(self) -> None:
        """End the attempt, if it has not ended. The owner hears nothing more of it."""
        calls = self.backend.admin_calls
        if self._giving_up:
            return
        if self._call and self.connection and self.uploaded and calls.unattended < _MAX_UNATTENDED:
            # The engine carries such a call out regardless, and only its answer says so.
            calls.note(self, replace(self._call, ended_at=monotonic()))
            calls.unattended += 1
            self._giving_up = asyncio.get_running_loop().call_later(_UNATTENDED_WAIT, self._close)
            self.connection.reading.set(True)
        else:
            self._close()

    def _close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
            self._connecting = None
        if connection := self._detach():
            self.backend.cancel(connection, paced=self._owner.api is not None)

    def interrupt(self, cause: str) -> None:
        """End the attempt as if its connection had broken."""
        self._close()
        if not self._giving_up:
            self._owner.on_failure(self, UpstreamFailure(cause))

    @property
    def heard_at(self) -> float:
        """When its output last showed that the engine works, or 0 for never.

        What a slow client takes from the buffers may have been generated long before.
        """
        at = max(self.connection.last_event_at if self.connection else 0.0, self.last_output or 0)
        if at > self._backlog_until:
            self._heard_at = at
        return self._heard_at

    @property
    def quiet_since(self) -> float:
        """Since when it has waited for the engine alone. Infinite while it waits for the client."""
        if not (self.uploaded and self.connection and self.connection.writable):
            return math.inf
        blocked_until = math.inf if self._owner.client.blocked else self._backlog_until
        return max(self.sent_at, self._wrote_at, self.heard_at, blocked_until)

    @property
    def events(self) -> int:
        """How many events with output the engine has sent."""
        return self._events + (self.connection.fast_events if self.connection else 0)

    def note_output(self, at: float, events: int, *, shows_work: bool = True) -> None:
        self.last_output = at
        self._events += events
        if not shows_work:
            self._backlog_until = at
        if at > self._backlog_until:
            self.backend.last_output = max(self.backend.last_output or 0, at)
            self.backend.served_sent_at = max(self.backend.served_sent_at, self.sent_at)

    def set_blocked(self, blocked: bool) -> None:
        """Stop reading from the engine while the client does not read."""
        self._heard_at = self.heard_at
        self._backlog_until = math.inf if blocked else monotonic() + _BACKLOG_TIME
        if self.connection:
            self.connection.reading.set(not blocked)

    def leave_fast_path(self) -> None:
        if self.connection:
            self.connection.leave_fast_path()

    # A body that is streamed through, or the client's side of a WebSocket.

    @property
    def wants_upload(self) -> bool:
        """False while more of the body would only pile up in memory."""
        return self.connection is not None and self.connection.writable and self._may_upload

    @property
    def _may_upload(self) -> bool:
        return not self._request.websocket or bool(self.head and self.head.status == 101)

    def upload(self) -> None:
        request, connection = self._request, self.connection
        if connection is None or self.uploaded or not self._may_upload:
            return
        if data := b"".join(request.parts):
            connection.write(chunk(data) if request.chunked else data)
        request.parts.clear()
        if request.complete:
            self.uploaded, self._wrote_at = True, monotonic()
            if request.chunked:
                connection.write(LAST_CHUNK)

    # The connection's callbacks.

    def on_head(self, head: ResponseHead) -> None:
        owner = self._owner
        if head.status >= 200:
            self._end_call(None if head.status in _BY_A_PROXY else head.status)
        if self._giving_up:
            if self._call is None:
                self._close()
        elif head.status >= 200 or (head.status == 101 and self._request.websocket):
            self.head = head
            owner.on_head(head)
            if head.status == 101:
                owner.client.resume_upload()
        elif head.status == 101:
            self.interrupt("switched protocols unasked")
        elif head.status != 100:
            # A 100 is dropped, since the relay has already told the client to continue.
            owner.on_interim(head)

    def on_body(self, data: bytes) -> None:
        self._owner.on_body(data)

    def on_fast_path_batch(self, data: bytes, last_at: float) -> None:
        self.note_output(last_at, 0)
        self._owner.on_fast_path_batch(data)

    def on_end(self) -> None:
        if connection := self._detach():
            connection.reusable &= self.uploaded
            self.backend.pool.give_back(connection)
        self._owner.on_end()

    def on_failure(self, failure: UpstreamFailure) -> None:
        self._detach()
        if not self._giving_up:
            self._owner.on_failure(self, failure)

    def on_writable(self) -> None:
        self._wrote_at = monotonic()
        self._owner.client.resume_upload()

    async def _connect(self) -> None:
        try:
            connection = await self.backend.pool.connect()
        except OSError as error:
            self._connecting = None
            cause = f"cannot be reached: {_why_unreachable(error)}"
            self.on_failure(UpstreamFailure(cause, delivered=False))
        else:
            self._connecting = None
            self._send(connection)

    def _send(self, connection: UpstreamConnection) -> None:
        backend, request, client = self.backend, self._request, self._owner.client
        self.connection, self.sent_at = connection, monotonic()
        backend.attempts.add(self)
        body, salt, bypass = self.body, None, backend.cache_bypass
        if self._owner.api and (bypass.on or bypass.conversations):
            body = bypass.apply(request, body)
        if body and self._owner.api:
            if CONTINUED_HEADER in request.fields:
                body = pack(body) if backend.orders.is_router else unpack(body)
            body, salt = outgoing(body, request.fields.get(SALT_HEADER))
            self.salt = salt or (None if body is self.body else own_salt(body))
        head = request.to_engine(body, backend.pool.authority, backend.settings.rewrite_host, salt)
        connection.begin(self, head, body or b"", to_head=request.method == b"HEAD")
        if client.blocked:
            connection.reading.set(False)
        if self.body is None:
            client.resume_upload()
        elif self._owner.api and not connection.idle_since:
            self.body = b""  # Only a request on a pooled connection is sent again from here.

    def _detach(self) -> UpstreamConnection | None:
        self._heard_at, self._events = self.heard_at, self.events
        connection, self.connection = self.connection, None
        # A call that never reached the engine is as good as refused.
        self._end_call(None if connection else HTTPStatus.SERVICE_UNAVAILABLE)
        if connection:
            self.backend.attempts.discard(self)
        return connection

    def _end_call(self, status: int | None) -> None:
        call, self._call = self._call, None
        if call:
            self.backend.admin_calls.end(self, replace(call, ended_at=monotonic(), status=status))
            if self._giving_up:
                self._giving_up.cancel()
                self.backend.admin_calls.unattended -= 1


def _why_unreachable(error: OSError) -> str:
    """The cause without the engine's address, which is not the client's business."""
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return "timed out" if isinstance(error, TimeoutError) else error.strerror or "connection failed"
