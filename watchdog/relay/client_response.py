"""The response as the client sees it, however many attempts lie behind it."""

from enum import Enum, auto

from ..common.traffic import Opening
from ..wire.endings import has_final_frame
from ..wire.errors import error_body, error_event
from ..wire.preamble import PreambleFilter
from ..wire.responses import next_sequence_number
from ..wire.routes import ApiFormat
from ..wire.sse import KEEP_ALIVE, WholeLines
from .continuation.delivered import Delivered
from .http.messages import RelayError, ResponseHead, error_head
from .http.response_writer import ResponseWriter

_FRAME_ENDS = (b"\n\n", b"\r\n\r\n")
_STREAM_ENDS = (b"data: [DONE]", b'data: {"type":"message_stop"}')
_MAX_WITHHELD = 64 * 1024
_TAIL = 256
"""Enough of a stream's end to hold its last sequence number."""


class ClientHas(Enum):
    """NOTHING leads to BODY, or through STREAM_PREAMBLE to STREAM_OUTPUT. None leads back."""

    NOTHING = auto()
    STREAM_PREAMBLE = auto()
    """The head of an event stream, and at most its opening frames, such as the role."""
    STREAM_OUTPUT = auto()
    """Some of the answer, in an event stream to which the relay can add frames."""
    BODY = auto()
    """The head of any other response. The relay can only pass the rest on, or cut it."""

    @property
    def allows_resend(self) -> bool:
        return self in (ClientHas.NOTHING, ClientHas.STREAM_PREAMBLE)


# Looking a member up on an enum is slow, and these are read for every piece of a body.
_NOTHING, _STREAM_PREAMBLE, _STREAM_OUTPUT, _BODY = ClientHas


class ClientResponse:
    __slots__ = (
        "_api", "_lines", "_preamble", "_withheld", "delivered", "has", "last_sent", "opening",
        "writer",
    )  # fmt: skip

    def __init__(self, writer: ResponseWriter, api: ApiFormat | None) -> None:
        self.writer = writer
        self.has = _NOTHING
        self.last_sent = b""
        """The end of a stream so far, which shows whether it stops inside a frame."""
        self.delivered: Delivered | None = None
        """Set for a stream that may have to be continued."""
        self.opening: Opening | None = None
        """Set once the response to a generation request has begun."""
        self._api = api
        self._withheld: tuple[ResponseHead, bytearray] | None = None
        """A stream's head and opening frames, while they wait for its first output."""
        self._preamble: PreambleFilter | None = None
        self._lines: WholeLines | None = None
        """Made when a piece of a stream first ends inside a frame."""

    @property
    def is_stream(self) -> bool:
        return self._preamble is not None

    @property
    def withholds_head(self) -> bool:
        return self._withheld is not None

    @property
    def allows_status(self) -> bool:
        """Whether an error can still be reported by its HTTP status."""
        return self.has is _NOTHING or self.withholds_head

    @property
    def allows_fast_path(self) -> bool:
        return self.has is _STREAM_OUTPUT and self.writer.chunked and not self._unfinished

    @property
    def has_final_frame(self) -> bool:
        if self._unfinished:
            return self._unfinished.rstrip().endswith(_STREAM_ENDS)
        return has_final_frame(self.last_sent)

    @property
    def _unfinished(self) -> bytes | bytearray:
        return self._lines.rest if self._lines else b""

    def start_body(self, head: ResponseHead, first: bytes = b"") -> None:
        self.has = _BODY
        self.writer.start(head, first)
        if self._api:
            self.opening = Opening(head.fields, head.is_event_stream)
            self.opening.add(first)

    def start_stream(self, head: ResponseHead, api: ApiFormat, *, withhold: bool = False) -> None:
        """With `withhold`, a failure before the first output can still be a real status."""
        self.has, self._preamble = _STREAM_PREAMBLE, PreambleFilter(api)
        self.opening = Opening(head.fields, True)
        if withhold:
            self._withheld = head, bytearray()
        else:
            self.writer.start(head, unsized=True)

    def send_interim(self, head: ResponseHead) -> None:
        if self.has is _NOTHING:
            self.writer.send_interim(head)

    def expect_attempt(self, *, continues: bool) -> None:
        """Another attempt follows. Unless it `continues` the stream, it repeats its opening."""
        if self._preamble:
            self._end_frame()
            if not continues:
                self._preamble.restart()

    def keep_alive(self) -> None:
        """Send a comment, so that the client and the proxies before it go on waiting."""
        self._release_head()
        self.writer.send(KEEP_ALIVE)

    def note_fast_path(self, frames: bytes) -> None:
        """Record frames that the client has got without `send`."""
        last_frame = frames.rfind(b"\n\n", 0, -2) + 1
        self.last_sent = frames[max(min(last_frame, len(frames) - _TAIL), 0) :]
        if self.delivered:
            self.delivered.add(frames)

    def send(self, head: ResponseHead, data: bytes) -> None:
        """Send a piece of the body, after `head` if the client has none yet."""
        if self.has is _NOTHING:
            self.start_body(head, data)
            return
        if preamble := self._preamble:
            # If the engine dies inside a frame, the client must not have got half of its JSON.
            if self._lines or data[-2:] != b"\n\n":
                self._lines = self._lines or WholeLines()
                if not (data := self._lines.feed(data)):
                    return
            if self.has is _STREAM_PREAMBLE:
                data = preamble.admit(data)
                if preamble.has_output:
                    self.has = _STREAM_OUTPUT
            self._send_frames(data)
        else:
            self.writer.send(data)
            if self.opening:
                self.opening.add(data)

    def end(self, head: ResponseHead) -> None:
        if self.has is _NOTHING:
            self.start_body(head)
        elif self._preamble:
            self._release_head()
            self.writer.send(self._preamble.rest() + self._unfinished)
        self.writer.end()

    def close_final_frame(self) -> None:
        """Clients drop an event that lacks its blank line, so add it if the engine's was lost."""
        self._send_frames(bytes(self._unfinished))
        self._end_frame()

    def fail(self, error: RelayError) -> None:
        """Report an error in the best form that the client can still read."""
        details, writer = (error.status, error.code, str(error)), self.writer
        if self.allows_status:
            body = error_body(self._api, *details)
            self.start_body(error_head(error.status, body, to_head=writer.to_head), body)
        elif self._api and self.is_stream:
            number = next_sequence_number(self.last_sent)
            self._end_frame()
            writer.send(error_event(self._api, *details, number))
            writer.end()
        else:
            # A connection that closes before the end of the body tells the client that it is cut.
            writer.keep_alive = False

    def _send_frames(self, data: bytes) -> None:
        if not data:
            return
        self.last_sent = data
        if self.opening:
            self.opening.add(data)
        if self.delivered:
            self.delivered.add(data)
        if self._withheld is None:
            self.writer.send(data)
            return
        self._withheld[1].extend(data)
        if self.has is _STREAM_OUTPUT or len(self._withheld[1]) > _MAX_WITHHELD:
            self._release_head()

    def _release_head(self) -> None:
        if self._withheld:
            (head, frames), self._withheld = self._withheld, None
            self.writer.start(head, bytes(frames), unsized=True)

    def _end_frame(self) -> None:
        """Drop the engine's unfinished line, and close a frame whose lines the client has."""
        self._lines = None
        if (last := self.last_sent) and not last.endswith(_FRAME_ENDS):
            self._send_frames(b"\n\n")
            self.last_sent = last + b"\n\n"
