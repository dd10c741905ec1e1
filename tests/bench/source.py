"""A cheap engine for the relay benchmark: SGLang's event shape, real text, a steady pace.

A message `Pace 20 400` asks for 400 events, 20 ms apart.
Each event's `created` is the monotonic time of its writing, in microseconds.
"""

import asyncio
import json
import random
import re
import sys
import time
from pydoc_data.topics import topics

import httptools
import uvloop

_TOKENS = re.findall(r" ?[A-Za-z]{1,7}| ?\d|\s+|.", "\n".join(topics.values()))
_FRAME = (
    b'data: {"id":"9f57efebe3ba48d3982a1032839b6196","object":"chat.completion.chunk",'
    b'"created":%%d,"model":"bench","choices":[{"index":0,"delta":{"reasoning_content":null%b},'
    b'"logprobs":null,"finish_reason":%b,"matched_stop":null}]}\n\n'
)
_CONTENT = [
    _FRAME
    % (b',"content":' + json.dumps(t, ensure_ascii=False).encode().replace(b"%", b"%%"), b"null")
    for t in _TOKENS
]
_ROLE, _FINISH = (
    _FRAME % (b',"role":"assistant","content":""', b"null"),
    _FRAME % (b"", b'"length"'),
)
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_FACTS = {
    "model_path": "bench",
    "served_model_name": "bench",
    "disaggregation_mode": "null",
    "data": [{"id": "bench"}],
}
_WHEEL = [[] for _ in range(1000)]


def _whole(document):
    body = json.dumps(document).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


def _answer(start):
    message = {
        "role": "assistant",
        "content": "".join(_TOKENS[start : start + 20]),
        "reasoning_content": None,
    }
    usage = {"prompt_tokens": 20, "completion_tokens": 20, "total_tokens": 40}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return _whole(
        {
            "id": "x",
            "object": "chat.completion",
            "created": 1,
            "model": "bench",
            "choices": [choice],
            "usage": usage,
        }
    )


_ANSWERS = [_answer(start) for start in range(0, 20_000, 100)]


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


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
            self.transport.write(_whole({"loads": [{"timestamp": time.time(), "dp_rank": 0}]}))
        elif path != b"/v1/chat/completions":
            self.transport.write(_whole(_FACTS))
        elif b'"stream":true' not in body:
            self.transport.write(random.choice(_ANSWERS))
        else:
            self.gap, self.left = map(int, re.search(rb"Pace (\d+) (\d+)", body).groups())
            self.position = random.randrange(len(_CONTENT))
            self.transport.write(_HEAD + _chunk(_ROLE % 0))
            self.emit(time.monotonic_ns() // 1_000_000)

    def emit(self, millisecond):
        if self.transport.is_closing():
            return
        if not self.left:
            self.transport.write(_chunk(_FINISH % 0) + _chunk(b"data: [DONE]\n\n") + b"0\r\n\r\n")
            return
        self.left, self.position = self.left - 1, (self.position + 1) % len(_CONTENT)
        self.transport.write(_chunk(_CONTENT[self.position] % (time.monotonic_ns() // 1000)))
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
