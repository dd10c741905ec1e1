"""A real HTTP server on loopback that takes pages, and fails on demand."""

import json
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .waiting import wait_for

HANG = "hang"
"""Read the request and never answer."""
CLOSE = "close"
"""Read the request and close the connection."""


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b"ok"


@dataclass
class Received:
    method: str
    path: str
    headers: dict
    """With names in lower case."""
    body: bytes
    accepted: bool
    at: float = field(default_factory=time.monotonic)

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    """Use it in a `with`. It answers with each of `script` in turn, and then with `default`.

    An answer is a status, a `Reply`, `HANG` or `CLOSE`.
    """

    def __init__(self, *script, default=200, port=0):
        self.script = deque(script)
        self.default = default
        self.requests = []
        self._closed = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._server.receiver = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.004,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def bodies(self):
        """The JSON of every accepted POST."""
        return [seen.json for seen in self.requests if seen.accepted and seen.method == "POST"]

    def pages(self, kind=None, status=None):
        """The accepted pages of the product's own webhook."""
        return [
            page
            for page in self.bodies()
            if kind in (None, page["kind"]) and status in (None, page["status"])
        ]

    def wait_for_page(self, kind, status="firing", timeout=60.0):
        return wait_for(lambda: self.pages(kind, status), timeout, f"a {status} {kind} page")[0]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server.receiver
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = receiver.script.popleft() if receiver.script else receiver.default
        if isinstance(reply, int):
            reply = Reply(reply)
        accepted = isinstance(reply, Reply) and reply.status < 300
        headers = {name.lower(): value for name, value in self.headers.items()}
        receiver.requests.append(Received(self.command, self.path, headers, body, accepted))
        if reply == HANG:
            receiver._closed.wait()
        elif reply != CLOSE:
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

    do_GET = do_POST

    def log_message(self, *_):
        pass
