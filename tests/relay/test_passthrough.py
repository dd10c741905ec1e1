"""The relay as a process, between raw sockets."""

import contextlib
import gzip
import json
import random
import select
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import trustme

from support.cases import each_case_with_a_verdict
from support.clients import CHAT, HELLO, http, openai_client
from support.judging import DONE, ROLE, chat_body, chat_stream, event, pieces
from support.product import Product
from support.raw_engine import (
    LAST_CHUNK,
    STREAM_HEAD,
    RawEngine,
    chunk,
    connect,
    exchange,
    read_until,
    reply,
)
from support.waiting import free_port

JSON = b"Content-Type: application/json"
STREAM_REQUEST = (
    b'POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 16\r\n\r\n{"stream": true}'
)


@pytest.fixture(scope="module")
def pair():
    with RawEngine() as engine, Product(engine.url) as product:
        yield engine, product
        assert product.metric("inspection_errors_total") == 0
        assert "Traceback" not in product.log() and "fault" not in product.log()


@pytest.fixture
def engine(pair):
    pair[0].seen.clear()
    pair[0].answer = lambda _: [reply()]
    return pair[0]


@pytest.fixture
def product(pair):
    return pair[1]


@pytest.mark.parametrize("method", [b"GET", b"POST", b"PUT", b"PATCH", b"DELETE", b"OPTIONS"])
def test_everything_but_hop_by_hop_headers_passes_both_ways(engine, product, method):
    kept = [
        b"Host: public",
        b"x-ODD: a",
        b"X-Odd: b",
        b"Authorization: Bearer k",
        b"Content-Length: 3",
    ]
    answer = reply(
        b"\xff\x00\xfe", b"Set-Cookie: a=1", b"set-cookie: b=2", status=b"418 Short and stout"
    )
    engine.answer = lambda _: [answer.replace(b"Set-", b"Keep-Alive: 5\r\nSet-")]
    line = method + b" /a%2Fb/../c?x=%20&x HTTP/1.1"
    request = b"\r\n".join(
        [line, *kept, b"Connection: X-Hop", b"X-Hop: 1", b"TE: trailers", b"", b"\x00\xff\n"]
    )
    assert exchange(product, request, b"\xfe") == answer
    assert [(seen.line, seen.headers, seen.body) for seen in engine.seen] == [
        (line, kept, b"\x00\xff\n")
    ]


def _encodings(upstream):
    calls = [
        {"index": n, "id": f"c{n}", "function": call}
        for n, call in enumerate(upstream.get("tool_calls") or ())
    ]
    usage = {name: upstream.get(name) for name in ("completion_tokens", "reasoning_tokens")}
    choice = {
        "message": upstream | {"tool_calls": calls},
        "finish_reason": upstream["finish_reason"],
    }
    frames = [
        event({field: piece})
        for field in ("reasoning_content", "content")
        for piece in pieces(upstream.get(field) or "", [3])
    ]
    frames += [
        event({"tool_calls": calls}),
        event(finish=upstream["finish_reason"], usage=usage),
        DONE,
    ]
    return json.dumps({"choices": [choice], "usage": usage}).encode(), b"".join(frames)


@pytest.mark.slow
@each_case_with_a_verdict()
def test_a_case_passes_byte_for_byte_and_gets_its_verdict(engine, product, case):
    whole, stream = _encodings(case["upstream"])
    verdict = case["expect"]["verdict"]
    before = product.metric("responses_total", verdict=verdict)
    engine.answer = lambda _: [reply(whole, JSON)]
    assert http.post(product.url + CHAT, json=case["request"]).content == whole
    engine.answer = lambda _: [STREAM_HEAD, *map(chunk, pieces(stream, [997])), LAST_CHUNK]
    assert http.post(product.url + CHAT, json=case["request"] | {"stream": True}).content == stream
    assert product.wait_metric("responses_total", before + 2, 5, verdict=verdict) == before + 2


def test_a_stream_survives_any_split_of_its_chunks(engine, product):
    """One frame holds what looks like a chunk, and each piece is read alone."""
    frames = [
        ROLE,
        event({"content": "a"}),
        event({"content": "b"}),
        b": " + chunk(b"x") + b"\n\n",
        DONE,
    ]
    for cut in range(1, len(chunk(frames[3]))):
        parts = [
            *map(chunk, frames[:3]),
            chunk(frames[3])[:cut],
            *pieces(chunk(frames[3])[cut:], [6]),
            chunk(DONE),
        ]
        engine.answer = lambda _, parts=parts: (
            time.sleep(0.003) or part for part in [STREAM_HEAD, *parts, LAST_CHUNK]
        )
        assert http.post(product.url + CHAT, json=HELLO).content == b"".join(frames)


def test_both_sides_are_kept_alive_and_pipelined_requests_keep_their_order(engine, product):
    engine.answer = lambda seen: [reply(seen.line)]
    answers = exchange(
        product, b"".join(b"GET /%d HTTP/1.1\r\nHost: a\r\n\r\n" % n for n in range(3)), b"/2"
    )
    assert answers == b"".join(reply(b"GET /%d HTTP/1.1" % n) for n in range(3))
    assert len({seen.connection for seen in engine.seen}) == 1


@pytest.mark.parametrize("size", [10, 3 << 20])
def test_a_chunked_upload_arrives_whole(engine, product, size):
    body = random.Random(0).randbytes(size)
    http.post(product.url + "/upload", content=pieces(body, [7, 70_000])).raise_for_status()
    assert engine.seen[0].body == body


def test_expect_continue_is_answered_before_the_body(engine, product):
    with connect(product) as client:
        client.sendall(
            b"POST /x HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
        )
        assert read_until(client, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"hi")
        assert read_until(client, b"ok") == reply()


def test_head_has_a_length_and_no_body(engine, product):
    engine.answer = lambda seen: [reply()[:-2] if seen.line.startswith(b"HEAD") else reply()]
    requests = b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n"
    assert exchange(product, requests, b"ok") == reply()[:-2] + reply()


def test_an_http_10_client_gets_a_stream_without_chunks(engine, product):
    engine.answer = lambda _: [STREAM_HEAD, chunk(chat_stream("Hi")), LAST_CHUNK]
    head, body = exchange(product, STREAM_REQUEST.replace(b"1.1", b"1.0")).split(b"\r\n\r\n", 1)
    assert b"chunked" not in head and body == chat_stream("Hi")


def test_a_websocket_is_tunnelled(engine, product):
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"

    def answer(seen):
        yield b"HTTP/1.1 101 Switching Protocols\r\n" + upgrade
        yield seen.connection.recv(100).upper()
        yield None

    engine.answer = answer
    with connect(product) as client:
        client.sendall(b"GET /v1/realtime HTTP/1.1\r\nHost: a\r\n" + upgrade)
        assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 101")
        client.sendall(b"ping")
        assert read_until(client) == b"PING"


def test_each_event_is_forwarded_before_the_next_exists_and_a_hang_up_reaches_the_engine(
    engine, product
):
    closed = threading.Event()

    def answer(seen):
        yield STREAM_HEAD + chunk(ROLE) + chunk(event({"content": "first"}))
        if not seen.connection.recv(1):
            closed.set()

    engine.answer = answer
    assert b"first" in exchange(product, STREAM_REQUEST, b"first")
    assert closed.wait(10)


@pytest.mark.parametrize(
    "begun",
    [b"", STREAM_HEAD + chunk(ROLE) + chunk(event({"content": "a"}))],
    ids=["before output", "in a stream"],
)
def test_a_half_close_is_a_hang_up_even_while_the_engine_is_silent(engine, product, begun):
    """TCP shows both in the same way, and SGLang's own server treats them alike too."""
    asked, closed = threading.Event(), threading.Event()

    def answer(seen):
        yield begun
        asked.set()
        if not seen.connection.recv(1):
            closed.set()

    engine.answer, before = answer, product.metric("cancellations_total")
    with connect(product) as client:
        client.sendall(STREAM_REQUEST)
        assert asked.wait(30)
        client.shutdown(socket.SHUT_WR)
        assert closed.wait(30)
        assert not client.makefile("rb").read().endswith(LAST_CHUNK)
    assert product.wait_metric("cancellations_total", before + 1) == before + 1


def test_a_pooled_connection_that_the_engine_closed_costs_no_request(engine, product):
    engine.answer = lambda _: [reply(chat_body("Hi"), JSON), None]
    assert {http.post(product.url + CHAT, json=HELLO).status_code for _ in range(50)} == {200}
    assert len(engine.seen) == 50


def test_a_client_that_does_not_read_holds_the_engine_back(engine, product):
    sent, blocked = [], threading.Event()

    def answer(seen):
        yield STREAM_HEAD
        while select.select([], [seen.connection], [], 1.0)[1]:
            sent.append(seen.connection.send(chunk(b": " + b"x" * 1000 + b"\n\n")))
            assert sum(sent) < 64 << 20
        blocked.set()

    engine.answer = answer
    with connect(product) as client:
        client.sendall(STREAM_REQUEST)
        assert blocked.wait(30)


def test_a_compressed_answer_passes_compressed_and_is_inspected(engine, product):
    packed, before = (
        gzip.compress(chat_body("<tool_call>")),
        product.metric("responses_total", verdict="leak"),
    )
    engine.answer = lambda _: [reply(packed, JSON, b"Content-Encoding: gzip")]
    with http.stream("POST", product.url + CHAT, json=HELLO) as response:
        assert b"".join(response.iter_raw()) == packed
    product.wait_metric("responses_total", before + 1, verdict="leak")


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", b"400"),
        (b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", b"400"),
        (b"Transfer-Encoding: chunked\r\n\r\nzz\r\nab\r\n0\r\n\r\n", b"400"),
        (b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", b"400"),
        (b"Content-Length: -1\r\n\r\n", b"400"),
        (b"Content-Length: 2147483648\r\n\r\n", b"413"),
        (b"X-Long: " + b"a" * 200_000 + b"\r\n\r\n", b"431"),
    ],
    ids=range(7),
)
def test_ambiguous_or_oversized_requests_are_refused_and_never_forwarded(
    engine, product, rest, status
):
    answer = exchange(product, b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\n" + rest)
    assert answer.startswith(b"HTTP/1.1 " + status) and b'"error"' in answer
    assert engine.seen == []


def test_no_client_gets_anothers_bytes_whatever_is_cancelled(engine, product):
    def answer(seen):
        frames = [chunk(event({"content": seen.body.decode()}))] * 20
        return [STREAM_HEAD, *frames, LAST_CHUNK]

    def ask(number):
        with http.stream("POST", product.url + CHAT, content=f"client {number};") as response:
            data = next(response.iter_bytes()) if number % 3 else response.read()
        return data.count(b"client "), data.count(b"client %d;" % number)

    engine.answer = answer
    with ThreadPoolExecutor(16) as pool:
        counts = list(pool.map(ask, range(300)))
    assert all(own == every for every, own in counts) and counts[0] == (20, 20)


def test_an_engine_that_misbehaves_never_takes_the_relay_down(engine, product):
    dice, sound = random.Random(7), STREAM_HEAD + chunk(chat_stream("Hello")) + LAST_CHUNK
    for _ in range(150):
        at = dice.randrange(len(sound))
        broken = dice.choice(
            [sound[:at], sound[:at] + dice.randbytes(3) + sound[at + 1 :], sound + sound]
        )
        engine.answer = lambda _, broken=broken: [broken, None]
        with contextlib.suppress(httpx.RemoteProtocolError):  # A cut body is told by cutting it.
            assert http.post(product.url + CHAT, json=HELLO, timeout=20).status_code in (200, 502)
    engine.answer = lambda _: [reply()]
    assert http.get(product.url + "/after").text == "ok"


def test_a_stream_that_breaks_raises_in_the_sdk(engine, product):
    engine.answer = lambda _: [STREAM_HEAD, chunk(ROLE + event({"content": "Hi"})), None]
    with pytest.raises(openai.APIError, match="in the middle of its answer"):
        list(openai_client(product.url).chat.completions.create(**HELLO, stream=True))


@pytest.mark.slow
def test_an_unreachable_engine_gives_an_error_that_the_sdk_reads():
    with Product(f"http://127.0.0.1:{free_port()}") as product:
        with pytest.raises(openai.InternalServerError) as raised:
            openai_client(product.url).chat.completions.create(**HELLO)
        assert (raised.value.status_code, raised.value.code) == (502, "engine_unreachable")
        assert product.status()["state"] == "starting"
        assert product.request("GET", "/readyz").status_code == 503


@pytest.mark.slow
@pytest.mark.parametrize("trusted", [True, False])
def test_an_https_upstream_is_verified(tmp_path, trusted):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    with (
        RawEngine(tls) as engine,
        Product(engine.url, env={"SSL_CERT_FILE": str(tmp_path / "ca.pem")}) as product,
    ):
        response = http.get(product.url + "/x")
    assert response.text == "ok" if trusted else "TLS failed" in response.text
