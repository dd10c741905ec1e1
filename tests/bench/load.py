"""A cheap client for the relay benchmark."""

import asyncio
import json
import random
import re
import time
from dataclasses import dataclass, field

import httptools

_STAMP = re.compile(rb'"created":([1-9]\d+)')
_PATHS = {"responses": b"/v1/responses", "messages": b"/v1/messages"}


def request(gap=0, max_tokens=20, kind="text", large=None, history=(), **fields):
    order = f"Large {large}" if large else f"Pace {gap} {max_tokens} {kind}"
    messages = [{"role": "user", "content": order}, *history, {"role": "user", "content": "Go on."}]
    document = {"model": "bench", "input" if kind == "responses" else "messages": messages}
    body = json.dumps(document | fields, separators=(",", ":")).encode()
    head = b"POST %b HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"
    head %= _PATHS.get(kind, b"/v1/chat/completions")
    return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


@dataclass
class Totals:
    events: int = 0
    requests: int = 0
    failures: int = 0
    delays: list = field(default_factory=list)
    first_tokens: list = field(default_factory=list)


class Client(asyncio.Protocol):
    """Sends the request `first` once, and then the request `again` after every response."""

    def __init__(self, load, first, again, timed):
        self.load, self.first, self.again, self.timed = load, first, again, timed
        self.parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport):
        self.transport = transport
        self.send(self.first)

    def connection_lost(self, _):
        self.load.totals.failures += 1

    def send(self, data):
        if not self.transport.is_closing():
            self.sent_at = time.monotonic_ns() // 1000
            self.transport.write(data)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, data):
        totals = self.load.totals
        totals.events += data.count(b"\n\n")
        if self.timed:
            now = time.monotonic_ns() // 1000
            for stamp in _STAMP.findall(data):
                totals.delays.append(now - int(stamp))
                if self.sent_at:
                    totals.first_tokens.append(now - self.sent_at)
                    self.sent_at = 0

    def on_message_complete(self):
        self.load.totals.requests += 1
        self.load.totals.failures += self.parser.get_status_code() != 200
        if self.load.pause:
            asyncio.get_running_loop().call_later(self.load.pause, self.send, self.again)
        else:
            self.send(self.again)


class Load:
    def __init__(self, port, clients, pause=0.0, **fields):
        self.totals, self.pause = Totals(), pause
        self._port, self._clients, self._fields = port, clients, fields
        self._transports = []

    async def __aenter__(self):
        loop, again, rng = asyncio.get_running_loop(), request(**self._fields), random.Random(0)
        for number in range(self._clients):
            # First answers of every length, so that streams end evenly through the measurement.
            length = (
                {"max_tokens": rng.randint(1, self._fields["max_tokens"])}
                if self._fields.get("stream")
                else {}
            )
            client = Client(self, request(**self._fields | length), again, timed=number % 8 == 0)
            transport, _ = await loop.create_connection(
                lambda client=client: client, "127.0.0.1", self._port
            )
            self._transports.append(transport)
            await asyncio.sleep(0.001)
        return self

    async def __aexit__(self, *_):
        self.totals = Totals()
        for transport in self._transports:
            transport.abort()
