"""An engine that writes whatever bytes a test tells it to, and a client that does the same."""

import contextlib
import socket
import socketserver
import threading
from dataclasses import dataclass

from .waiting import free_port


@dataclass
class Seen:
    line: bytes
    headers: list
    body: bytes
    connection: socket.socket


def reply(body=b"ok", *headers, status=b"200 OK"):
    return b"\r\n".join(
        [b"HTTP/1.1 " + status, b"Content-Length: %d" % len(body), *headers, b"", body]
    )


STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
LAST_CHUNK = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class RawEngine:
    """Set `answer` to a function that takes a `Seen` request and yields the bytes to send, or None
    to close the connection. The watchdog's own probes are answered without calling it.
    """

    def __init__(self, tls=None):
        self.seen = []
        self.answer = lambda _: [reply()]
        self.tls = tls
        self._server = _Server(("127.0.0.1", free_port()), _Handler)
        self._server.engine = self
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.004,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 512


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        engine = self.server.engine
        with contextlib.suppress(OSError, ValueError):
            connection = (
                engine.tls.wrap_socket(self.request, server_side=True)
                if engine.tls
                else self.request
            )
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with connection, connection.makefile("rb") as file:
                while seen := _read(file, connection):
                    if b"X-Watchdog-Probe: 1" in seen.headers:
                        connection.sendall(reply(b'{"choices": [{}]}'))
                        continue
                    engine.seen.append(seen)
                    for data in engine.answer(seen):
                        if data is None:
                            return
                        connection.sendall(data)


def _read(file, connection):
    line = file.readline().strip()
    if not line:
        return None
    headers = list(iter(lambda: file.readline().strip(), b""))
    fields = dict(header.lower().split(b": ", 1) for header in headers if b": " in header)
    body = file.read(int(fields.get(b"content-length", 0)))
    while b"transfer-encoding" in fields:
        size = int(file.readline(), 16)
        body += file.read(size + 2)[:size]
        if not size:
            break
    return Seen(line, headers, body, connection)


def connect(product):
    return socket.create_connection(("127.0.0.1", product.port), timeout=30)


def read_until(connection, end=None):
    """Read until `end` has arrived or the connection closes."""
    data = b""
    while (end is None or end not in data) and (more := connection.recv(1 << 16)):
        data += more
    return data


def exchange(product, request, end=None):
    with connect(product) as connection:
        connection.sendall(request)
        return read_until(connection, end)
