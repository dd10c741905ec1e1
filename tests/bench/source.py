"""A cheap engine for the relay benchmark: SGLang's events, real text, a steady pace.

A message `Pace 20 400 text` asks for 400 steps of that kind of stream, 20 ms apart. A message
`Large burst` asks for one of the large turns.
"""

import asyncio
import random
import re
import sys
import time

import httptools
import uvloop

from .events import KINDS, TOKENS
from .large_turns import LAST_CHUNK, STREAM_HEAD, answer, chunk, large_turn, whole

_FACTS = {
    "model_path": "bench",
    "served_model_name": "bench",
    "disaggregation_mode": "null",
    "data": [{"id": "bench"}],
}
_PATHS = (b"/v1/chat/completions", b"/v1/responses", b"/v1/messages")
_WHEEL = [[] for _ in range(1000)]
_ANSWERS = [answer("".join(TOKENS[start : start + 20])) for start in range(0, 20_000, 100)]


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parts = transport, []
        self.on_url = self.parts.append
        self.parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, data):
        self.parts.append(data)

    def on_message_complete(self):
        path, body = self.parts[0], b"".join(self.parts[1:])
        self.parts.clear()
        if path == b"/v1/loads":
            self.transport.write(whole({"loads": [{"timestamp": time.time(), "dp_rank": 0}]}))
        elif path not in _PATHS:
            self.transport.write(whole(_FACTS))
        elif large := re.search(rb"Large ([\w-]+)", body[:200]):
            self.transport.write(large_turn(large[1].decode()))
        elif b'"stream":true' not in body:
            self.transport.write(random.choice(_ANSWERS))
        else:
            gap, steps, kind = re.search(rb"Pace (\d+) (\d+) (\w+)", body).groups()
            self.gap, self.steps, self.count = int(gap), int(steps), 0
            self.stream, self.position = KINDS[kind.decode()](), random.randrange(len(TOKENS))
            self.transport.write(STREAM_HEAD + b"".join(map(chunk, self.stream.opening())))
            self.emit(time.monotonic_ns() // 1_000_000)

    def emit(self, millisecond):
        if self.transport.is_closing():
            return
        if self.count == self.steps:
            self.transport.write(b"".join(map(chunk, self.stream.closing(self.count))) + LAST_CHUNK)
            return
        self.count, self.position = self.count + 1, (self.position + 1) % len(TOKENS)
        # SGLang writes the events of one step one by one.
        for frame in self.stream.step(self.position, self.count, time.monotonic_ns() // 1000):
            self.transport.write(chunk(frame))
        _WHEEL[(millisecond + self.gap) % 1000].append(self)


async def main(port):
    await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    millisecond = time.monotonic_ns() // 1_000_000
    while True:
        await asyncio.sleep(0.001)
        now = time.monotonic_ns() // 1_000_000
        for slot in range(max(millisecond, now - 500) + 1, now + 1):
            due, _WHEEL[slot % 1000] = _WHEEL[slot % 1000], []
            for connection in due:
                connection.emit(now)
        millisecond = now


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
