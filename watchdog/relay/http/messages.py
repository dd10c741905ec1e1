"""HTTP/1 message heads as the relay passes them on. No I/O."""

from http import HTTPStatus
from operator import itemgetter

from ...wire.cache_salt import SALT_HEADER

Headers = list[tuple[bytes, bytes, bytes]]
"""Each header as its lower-case name, its name as sent, and its value."""
_FIELD, _AS_SENT = itemgetter(0, 2), itemgetter(1, 2)

LAST_CHUNK = b"0\r\n\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
WEBSOCKET = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection "
    b"te trailer transfer-encoding upgrade".split()
)
# `Connection` cannot strip these: without them the next hop would misread the message.
_ESSENTIAL = frozenset((b"content-length", b"host"))
_ABOUT_THE_BODY = (b"content-length", b"content-encoding", b"etag")


class RelayError(Exception):
    """An error that the relay itself gives to a client."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class Head:
    """What requests and responses share: headers, and how the body is framed."""

    __slots__ = ("chunked", "fields", "headers", "length")

    def __init__(self, headers: Headers) -> None:
        self.headers = headers
        self.fields = fields = dict(map(_FIELD, headers))
        self.length = int(fields[b"content-length"]) if b"content-length" in fields else None
        self.chunked = b"transfer-encoding" in fields

    def text(self, name: bytes) -> str:
        """A header's value in lower case, or "" if it is absent."""
        return self.fields[name].strip().lower().decode("latin-1") if name in self.fields else ""

    def has_unknown_coding(self) -> bool:
        return self.chunked and [
            value.strip().lower().decode("latin-1")
            for lower, _, value in self.headers
            if lower == b"transfer-encoding"
        ] != ["chunked"]

    def lines(self, without: tuple[bytes, ...] = ()) -> bytes:
        """The end-to-end headers, in their order and spelling."""
        kept = self.headers
        if without or not _HOP_BY_HOP.isdisjoint(self.fields):
            dropped = _HOP_BY_HOP.union(without) if without else _HOP_BY_HOP
            if b"connection" in self.fields:
                dropped = dropped | self._named_by_connection()
            kept = [header for header in kept if header[0] not in dropped]
        return b"\r\n".join(map(b": ".join, map(_AS_SENT, kept))) + b"\r\n" if kept else b""

    def _named_by_connection(self) -> set[bytes]:
        values = b",".join([value for low, _, value in self.headers if low == b"connection"])
        return {name.strip() for name in values.lower().split(b",")} - _ESSENTIAL


class HttpRequest(Head):
    """A request, from the moment its head is read. Its body may still be arriving."""

    __slots__ = (
        "body", "complete", "http11", "keep_alive", "method", "parts", "path", "size", "target",
        "websocket",
    )  # fmt: skip

    def __init__(
        self, method: bytes, target: bytes, headers: Headers, http11: bool, keep_alive: bool
    ) -> None:
        Head.__init__(self, headers)
        self.method = method
        self.target = target
        self.path = target.partition(b"?")[0].decode("latin-1")
        self.http11 = http11
        self.keep_alive = keep_alive
        self.websocket = False
        self.parts: list[bytes] = []
        """Body bytes that are read and not yet passed on."""
        self.size = 0
        self.complete = False
        self.body: bytes | None = None
        """The whole body, unless it is too large to keep and is streamed through."""

    @property
    def client_key(self) -> bytes:
        key: bytes = self.fields.get(b"authorization") or self.fields.get(b"x-api-key", b"")
        return key

    def rewritten(
        self,
        *added: tuple[bytes, bytes],
        without: tuple[bytes, ...] = (),
        target: bytes | None = None,
    ) -> "HttpRequest":
        """The same head with other headers, or as a POST to another `target`."""
        kept = [header for header in self.headers if header[0] not in without]
        method = b"POST" if target else self.method
        return HttpRequest(
            method, target or self.target, kept + _headers(*added), self.http11, self.keep_alive
        )

    def to_engine(
        self, body: bytes | None, host: bytes, rewrite_host: bool, salt: bytes | None = None
    ) -> bytes:
        """The head to send before `body`, or before a streamed body if that is None."""
        without: tuple[bytes, ...] = ()
        added = WEBSOCKET if self.websocket else b""
        if rewrite_host or b"host" not in self.fields:
            without += (b"host",)
            added += b"Host: %b\r\n" % host
        if salt:
            without += (SALT_HEADER,)
            added += b"%b: %b\r\n" % (SALT_HEADER, salt)
        if body is None:
            added += CHUNKED if self.chunked else b""
        elif self.chunked or len(body) != (self.length or 0):
            without += (b"content-length",)
            added += b"Content-Length: %d\r\n" % len(body)
        return b"%b %b HTTP/1.1\r\n%b%b\r\n" % (
            self.method,
            self.target,
            self.lines(without),
            added,
        )


class ResponseHead(Head):
    __slots__ = ("bodiless", "content_type", "encoding", "is_event_stream", "phrase", "status")

    def __init__(self, status: int, phrase: bytes, headers: Headers, to_head: bool) -> None:
        Head.__init__(self, headers)
        self.status = status
        self.phrase = phrase
        self.bodiless = to_head or status < 200 or status in (204, 304)
        self.content_type = self.text(b"content-type")
        self.is_event_stream = self.content_type[:17] == "text/event-stream"
        coding = self.text(b"content-encoding")
        self.encoding = "" if coding == "identity" else coding

    def for_new_body(self, body: bytes, name: bytes, value: str) -> "ResponseHead":
        """The head for an uncompressed body that replaces the engine's, with one header added."""
        kept = [header for header in self.headers if header[0] not in _ABOUT_THE_BODY]
        added = _headers((name, value.encode()), (b"Content-Length", b"%d" % len(body)))
        return ResponseHead(self.status, self.phrase, kept + added, to_head=False)

    def to_client(self, added: bytes = b"", without: tuple[bytes, ...] = ()) -> bytes:
        return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (
            self.status,
            self.phrase,
            self.lines(without),
            added,
        )


def error_head(status: int, body: bytes, *, to_head: bool = False) -> ResponseHead:
    """The head of a JSON error that the relay itself gives."""
    named = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        named.append((b"Retry-After", b"10"))
    return ResponseHead(status, HTTPStatus(status).phrase.encode(), _headers(*named), to_head)


def stream_head() -> ResponseHead:
    """The head of a stream that the relay opens before the engine has answered."""
    named = (b"Content-Type", b"text/event-stream; charset=utf-8"), (b"X-Accel-Buffering", b"no")
    return ResponseHead(200, b"OK", _headers(*named), to_head=False)


def own_head(status: int = 200, length: int = 0, *, to_head: bool = False) -> ResponseHead:
    headers = _headers((b"Content-Length", b"%d" % length))
    return ResponseHead(status, HTTPStatus(status).phrase.encode(), headers, to_head)


def _headers(*named: tuple[bytes, bytes]) -> Headers:
    return [(name.lower(), name, value) for name, value in named]
