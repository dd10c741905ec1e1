"""One connection to the engine: sends a request, and tells a handler what comes back."""

import asyncio
import fcntl
import sys
import termios
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, Protocol, cast

import httptools

from ...wire.text_batching import Batcher
from .backpressure import LARGE_READ, ReadSwitch
from .fast_path import SIZE_LINES, Destination, WriteBatch, take_chunks
from .messages import Headers, ResponseHead

_MAX_JOINED_BODY = 64 * 1024
"""A body up to this size goes with its head, since the copy costs less than a second write."""


class UpstreamFailure(NamedTuple):
    """A request that the engine did not answer to its end."""

    cause: str
    """Completes the sentence "The engine ..."."""
    delivered: bool = True
    """The engine may have read the request."""
    stale: bool = False
    """A pooled connection closed before any answer, as happens when the engine times it out."""
    refused: bool = False
    """A router or a fallback answered that it has no engine for the request."""


class ResponseHandler(Protocol):
    def on_head(self, head: ResponseHead) -> None: ...
    def on_body(self, data: bytes) -> None: ...
    def on_fast_path_batch(self, data: bytes, last_at: float) -> None: ...
    def on_end(self) -> None: ...
    def on_failure(self, failure: UpstreamFailure) -> None: ...
    def on_writable(self) -> None: ...


class UpstreamConnection(asyncio.Protocol):
    # Slots are for the attributes that are read on every token, where they are faster.
    __slots__ = (
        "__dict__", "_batcher", "_destination", "_left_in_batch", "_write_batch",
        "last_event_at",
    )  # fmt: skip

    def __init__(self, max_head: int, write_batch: WriteBatch) -> None:
        self._write_batch = write_batch
        self._batcher: Batcher | None = None
        """Set while the connection is on the fast path."""
        self._batch_size = self._left_in_batch = 0
        self.last_event_at = 0.0
        """When the last event passed on the fast path."""
        self.opened_at = monotonic()
        self.open = False
        self.writable = True
        self.reusable = False
        self.idle_since = 0.0
        self._max_head = max_head
        self._handler: ResponseHandler | None = None
        self._discarding = False
        self._parts: list[bytes] = []
        # The parser calls this for each piece of a body. A built-in method needs no Python frame.
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._reset(to_head=False)

    def _reset(self, to_head: bool) -> None:
        self.last_event_at = 0.0
        self._fast_events = self._batch_size = self._left_in_batch = 0
        self._between_chunks = False
        self._to_head = to_head
        self._new_heads: list[ResponseHead] = []
        self._head: ResponseHead | None = None
        self._headers: Headers = []
        self._phrase = b""
        self._head_bytes = 0
        self._in_body = False
        self._tunnel = False
        self._done = False
        self._unread = False

    @property
    def fast_events(self) -> int:
        """How many events of this response have passed on the fast path."""
        return self._fast_events + self._batch_size - self._left_in_batch

    def begin(self, handler: ResponseHandler, head: bytes, body: bytes, *, to_head: bool) -> None:
        self._reset(to_head)
        self._handler = handler
        self.reusable = False
        if len(body) <= _MAX_JOINED_BODY:
            self.write(head + body)
        else:
            self.write(head)
            self.write(body)

    def write(self, data: bytes) -> None:
        try:  # noqa: SIM105 (a context manager costs more than the write)
            self._transport.write(data)
        except RuntimeError:
            pass  # The socket has failed, and `connection_lost` follows.

    def enter_fast_path(
        self, destination: Destination, batcher: Batcher, last_at: float, batch_size: int
    ) -> None:
        """Write each event that `batcher` accepts straight to `destination`, bypassing the handler.

        This ends at anything else. The handler gets the batch after each `batch_size` events.
        """
        if self._between_chunks and not self._done:
            self._destination, self._batcher, self.last_event_at = destination, batcher, last_at
            self._fast_events = self.fast_events
            self._batch_size = self._left_in_batch = batch_size

    def leave_fast_path(self) -> None:
        """Leave the fast path, and tell the handler what has passed on it."""
        self._report_batch()
        self._batcher = None

    def _report_batch(self) -> None:
        if self._batcher is not None and self._left_in_batch != self._batch_size:
            self._write_batch.flush()  # Whatever the handler writes next must follow these.
            self._fast_events, self._left_in_batch = self.fast_events, self._batch_size
            if self._handler:
                self._handler.on_fast_path_batch(self._batcher.drain(), self.last_event_at)

    def discard_response(self) -> None:
        """Read and drop the response until `close`, so that the engine is not blocked."""
        self.leave_fast_path()
        self._handler = None
        self._discarding = True
        self.reading.set(True)

    def close(self) -> None:
        self.leave_fast_path()
        self._handler = None
        self.open = self.reusable = False
        self._transport.abort()

    # The event loop's callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.reading = ReadSwitch(self._transport)
        self.open = True

    def data_received(self, data: bytes) -> None:
        if (batcher := self._batcher) is not None:
            # The HTTP parser can be skipped, since whole chunks do not change its state.
            line = SIZE_LINES.get(taken := len(data))
            if line and data.startswith(line) and data.endswith(b"\r\n"):
                count = 1 if batcher.try_append(data, len(line), taken - 2) else 0
            else:
                # No more than a batch may pass unread, or a loop would be noticed too late.
                count, taken = take_chunks(data, batcher, self._left_in_batch)
            if count:
                write_batch = self._write_batch
                if not write_batch.writes:
                    write_batch.begin()
                write_batch.writes.append((self._destination, data[:taken]))
                write_batch.gaps.append(write_batch.began_at - self.last_event_at)
                self.last_event_at = write_batch.began_at
                self._left_in_batch -= count
                if self._left_in_batch <= 0:
                    asyncio.get_running_loop().call_soon(self._report_batch)
                if not (data := data[taken:]):
                    return
            self.leave_fast_path()
        if len(data) >= LARGE_READ:
            self.reading.yield_turn()
        self._parse(data)

    def _parse(self, data: bytes) -> None:
        handler = self._handler
        if handler is None:
            if not self._discarding:
                self.close()  # Bytes that nobody asked for must never reach the next client.
            return
        if self._tunnel:
            handler.on_body(data)
            return
        parts = self._parts
        fault = None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._tunnel, self._done = True, False
            parts.append(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            fault = f"sent an answer that is not valid HTTP ({error.__context__ or error})"
        self._between_chunks &= data[-1] == 10  # Otherwise the next size line has begun.
        if self._in_body and len(parts) == 1 and not fault:
            handler.on_body(parts.pop())
        else:
            self._report(handler, len(data), fault)

    def _report(self, handler: ResponseHandler, received: int, fault: str | None) -> None:
        """Tell the handler about a read that is more than one further piece of the body."""
        body = b"".join(self._parts)
        self._parts.clear()
        if self._head is None:
            self._head_bytes += received
            if self._head_bytes > self._max_head:
                fault = "sent headers that exceed relay.max_head"
        heads, self._new_heads = self._new_heads, []
        for head in heads:
            if self._handler is handler:
                handler.on_head(head)
        if body and not self._to_head and self._handler is handler:
            handler.on_body(body)
        if self._handler is not handler:
            return
        if self._done:
            self._handler = None
            self.reusable &= not fault
            handler.on_end()
        elif fault:
            self.close()
            handler.on_failure(UpstreamFailure(fault))
        else:
            self._in_body = self._head is not None

    def eof_received(self) -> None:
        self.open = False
        if self._handler and not self._head_bytes and self._head is None:
            self._unread = self._has_unacknowledged_bytes()

    def _has_unacknowledged_bytes(self) -> bool:
        """True if the engine had closed the connection before the request reached it."""
        with suppress(OSError, ValueError, AttributeError):
            descriptor = self._transport.get_extra_info("socket").fileno()
            queued = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(queued, sys.byteorder) > 0
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self.open = self.reusable = False
        del self._parser  # It refers to this object, and cycles are collected late.
        self.leave_fast_path()
        handler, self._handler = self._handler, None
        head = self._head
        if handler is None:
            return
        if head and exc is None and head.length is None and not head.chunked:
            handler.on_end()  # Such a body ends where the connection does.
        elif head or self._head_bytes:
            handler.on_failure(UpstreamFailure("closed the connection in the middle of its answer"))
        else:
            stale = self.idle_since > 0
            unread = self._unread or isinstance(exc, ConnectionResetError | BrokenPipeError)
            cause = "closed the connection without an answer"
            handler.on_failure(
                UpstreamFailure(cause, delivered=not (stale and unread), stale=stale)
            )

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        if self._handler:
            self._handler.on_writable()

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        if self._done:
            raise ValueError("a second response to one request")
        self._headers = []
        self._phrase = b""

    def on_status(self, piece: bytes) -> None:
        self._phrase += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._head is None:  # Otherwise it is a trailer, and those end at this hop.
            self._headers.append((name.lower(), name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        head = ResponseHead(status, self._phrase, self._headers, self._to_head)
        if head.has_unknown_coding():
            raise ValueError("a transfer coding other than chunked")
        self._new_heads.append(head)
        if status >= 200 or status == 101:
            self._head = head
            # The parser cannot be told that an answer to HEAD has no body, so it is not used again.
            self._done = self._to_head

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_message_complete(self) -> None:
        if self._head:
            self._done = True
            self._in_body = False
            self.reusable = self._parser.should_keep_alive() and not self._to_head
