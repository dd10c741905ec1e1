"""Many or huge requests through the product, and how far its memory grows under them."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sglang_watchdog.simulator.prompt import read_prompt
from sglang_watchdog.simulator.reply import Piece, ScriptedReply
from sglang_watchdog.simulator.shapes_messages import Messages

from .cases import PARSER
from .clients import CHAT, HELLO, READ, block, dsml
from .continuing import Model
from .judging import chat_stream
from .product import Product
from .raw_engine import LAST_CHUNK, STREAM_HEAD, RawEngine, chunk, connect, read_until
from .waiting import wait_for

PROSE = (Path(__file__).parents[2] / "docs" / "health.md").read_text()
LEAK = "I will read it.\n\n" + block(dsml("read", path="notes.txt"))
REST = " And that is the end."


def prose(size):
    return (PROSE * (size // len(PROSE) + 1))[:size]


@contextlib.contextmanager
def serving(answer, mode="repair", **relay):
    """The product before an engine that forgets each request once it has begun to answer."""

    def forgetting(seen):
        pieces = answer(seen)
        seen.body = b""
        return pieces

    config = {"relay": relay, "repair": {"parser": PARSER}, "health": {"wedged_after": "10m"}}
    with RawEngine() as engine, Product(engine.url, "--mode", mode, config=config) as product:
        engine.answer = forgetting
        product.wait_state("healthy")
        product.engine, product.idle_size = engine, _status(product, "VmRSS")
        yield product


def growth(product):
    """The most bytes by which the process has grown."""
    return _status(product, "VmHWM") - product.idle_size


def _status(product, name):
    lines = Path(f"/proc/{product.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) << 10


def send(product, path, body):
    """Returns the whole HTTP response."""
    with connect(product) as connection:
        connection.settimeout(600)
        head = b"POST %b HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        connection.sendall(head % (path.encode(), len(body)))
        connection.sendall(body)
        return read_until(connection)


def cut_streams(count, size, said, mode="repair", around_the_cut=contextlib.nullcontext):
    """Cuts Messages streams at once, and has them continued. Returns the growth and the answers."""
    crash, model = threading.Event(), Model(ScriptedReply("any"))
    request = {"model": "simulated", "max_tokens": 100_000, "stream": True}

    def first_part():
        shape = Messages(read_prompt("messages", json.dumps(request | HELLO), None), "m", 0, None)
        yield STREAM_HEAD + chunk(shape.begin())
        text = prose(said)
        for start in range(0, said, 200):
            yield chunk(shape.piece(0, Piece("content", text[start : start + 200]), None))
        for _ in range(20):  # These take the fast path.
            time.sleep(0.02)
            yield chunk(shape.piece(0, Piece("content", f" {time.monotonic_ns():x}"), None))
        begun.append(1)
        crash.wait()
        yield None

    def answer(seen):
        if b"/v1/messages" in seen.line:
            return first_part()
        if b'"stream":true' in seen.body:
            return [STREAM_HEAD, chunk(chat_stream(REST, size=100)), LAST_CHUNK]
        time.sleep(1)  # The questions about continuing wait in a queue.
        return model.answer(seen)

    def ask(number):
        messages = [{"role": "user", "content": f"{number} 🙂 {prose(size)}"}]
        body = json.dumps(request | {"messages": messages}, ensure_ascii=False).encode()
        return send(product, "/v1/messages", body)

    begun = []
    with (
        serving(answer, mode, hold_requests=True, continue_streams=True) as product,
        ThreadPoolExecutor(count) as pool,
    ):
        answers = pool.map(ask, range(count))
        try:
            wait_for(lambda: len(begun) == count, 300)
            time.sleep(1 + count / 100)
            with around_the_cut(product):
                crash.set()
                answers = list(answers)
        finally:
            crash.set()
        return growth(product), answers


def crowd(requests, keep_total, around=contextlib.nullcontext):
    """Has all the requests open at once, and leaks in each answer. Returns the same two things."""
    all_there = threading.Event()

    def leak(_):
        yield STREAM_HEAD
        all_there.wait(120)
        yield from (chunk(chat_stream(LEAK, size=1000)), LAST_CHUNK)

    with serving(leak, keep_total=keep_total) as product, ThreadPoolExecutor(len(requests)) as pool:
        with around(product):
            answers = pool.map(lambda body: send(product, CHAT, body), requests)
            try:
                wait_for(lambda: len(product.engine.seen) >= len(requests), 120)
            finally:
                all_there.set()
            answers = list(answers)
        return growth(product), answers


def agent_request(prompt):
    """Its tools come after its messages, as the SDKs write them."""
    messages = [{"role": "user", "content": prompt}]
    return json.dumps(HELLO | {"messages": messages, "stream": True, "tools": [READ]}).encode()


def with_bulk(field, size, item=b"{}"):
    """An agent's request with a list of many small values. `field` has a %b where that goes."""
    bulk = b"[%b]" % b",".join([item] * (size // (len(item) + 1)))
    return b"%b, %b}" % (agent_request("Hello")[:-1], field % bulk)


def is_salvaged(answer):
    return b'"tool_calls"' in answer and b"DSML" not in answer
