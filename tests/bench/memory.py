"""How far the process grows under twenty clients that never read and one answer of 150 MiB."""

import itertools
import threading
import time

import psutil

from support.clients import CHAT, HELLO, http
from support.judging import event
from support.product import Product
from support.raw_engine import STREAM_HEAD, RawEngine, chunk, connect, reply

SIZE = 150 << 20
FRAMES = chunk(b"".join(event({"content": f" {number * 7919 % 10007}"}) for number in range(4000)))


def answer(seen):
    if seen.body == b"{}":
        return itertools.chain([STREAM_HEAD], itertools.repeat(FRAMES))
    if b"huge" not in seen.body:
        return [reply()]
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % SIZE
    return itertools.chain([head], itertools.repeat(b"x" * (1 << 20), SIZE >> 20))


def growth(mode):
    with RawEngine() as engine, Product(engine.url, "--mode", mode) as product:
        engine.answer, process, done = (
            answer,
            psutil.Process(product.pid),
            threading.Event(),
        )
        product.wait_state("healthy")
        sizes = [process.memory_info().rss]

        def watch():
            while not done.wait(0.02):
                sizes.append(process.memory_info().rss)

        threading.Thread(target=watch).start()
        never_reading = [connect(product) for _ in range(20)]
        for client in never_reading:
            client.sendall(
                b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}"
            )
        with http.stream("POST", product.url + CHAT, json=HELLO | {"user": "huge"}) as response:
            assert sum(map(len, response.iter_raw())) == SIZE
        time.sleep(5)
        assert http.post(product.url + CHAT, json=HELLO).text == "ok"
        done.set()
        for client in never_reading:
            client.close()
    return (max(sizes) - sizes[0]) / 2**20


if __name__ == "__main__":
    for mode in ("observe", "repair"):
        print(f"{mode}: grew by {growth(mode):.0f} MiB at most, and served another client")
