"""What a client asks for, or fails to read, is neither evidence of a hang nor an excuse for one."""

import json
import socket

import pytest

from support.clients import CHAT, HELLO, http
from support.simulator import Simulator
from support.upgrading import Stream
from support.waiting import in_background, wait_for
from support.watching import KEY, WITH_KEY, watching

pytestmark = pytest.mark.slow
IN_ONE_PIECE = {"stream_interval": 100_000, "simulate": {"content": "word " * 130, "delay": 0.04}}


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        pytest.param(("--dp-size", "2"), {}, id="no key"),
        pytest.param(("--no-metrics",), {}, id="no key and no metrics"),
        pytest.param(("--max-running-requests", "3"), {"api_key": KEY}, id="full slots"),
    ],
)
def test_a_silent_stream_is_no_hang_while_the_engine_decodes(flags, config):
    def ask(_):
        request = {"text": "Hello", "stream": True, "routed_dp_rank": 0} | IN_ONE_PIECE
        headers = WITH_KEY | {"X-Data-Parallel-Rank": "1"}  # The engine ignores it on this route.
        http.post(watched.url + "/generate", json=request, headers=headers).raise_for_status()

    with Simulator("--api-key", KEY, *flags) as engine, watching(engine, **config) as watched:
        with in_background(ask, ask, ask):
            pass
        assert (watched.pager.pages(), watched.restarted) == ([], False)
        with http.stream(
            "POST",
            watched.url + CHAT,
            json=HELLO | IN_ONE_PIECE | {"stream": True},
            headers=WITH_KEY,
        ):
            engine.wedge()
            watched.pager.wait_for_page("wedge", timeout=20)
            watched.wait_for_restart()


def test_tokens_that_a_client_puts_down_to_a_wedged_rank_do_not_hide_it():
    def ask(stop):
        while not stop.wait(0.05):
            request = {"text": "Hello", "routed_dp_rank": 0}
            http.post(
                watched.url + "/generate", json=request, headers={"X-Data-Parallel-Rank": "1"}
            )

    with Simulator("--dp-size", "2") as engine, watching(engine, restart_after=600) as watched:
        with in_background(ask):
            wait_for(engine.requests, what="the first request")
            engine.wedge("rank", 1)
            page = watched.pager.wait_for_page("wedge", timeout=20)
            watched.wait_metric("seconds_without_progress", 4)
        assert page["figures"]["wedged_dp_ranks"] == "1"
        assert not watched.pager.pages(status="resolved")


def test_what_a_slow_client_takes_from_the_buffers_does_not_hide_a_wedge():
    def sip(stop):
        while not stop.wait(0.02):
            taken.append(connection.recv(50_000))

    taken, content = [], "word " * 5_000_000
    reply = {"content": content, "piece": 100_000}
    body = json.dumps(HELLO | {"stream": True, "stream_interval": 999, "simulate": reply}).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    with Simulator() as engine, watching(engine) as watched, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 100_000)
        connection.settimeout(20)
        connection.connect(("127.0.0.1", watched.port))
        connection.sendall(head + body)
        wait_for(lambda: connection.recv(1, socket.MSG_PEEK), what="the first piece")
        wait_for(lambda: engine.state()["open_requests"] == 0, what="the last piece")
        with in_background(sip):
            engine.wedge()
            Stream(watched.url, HELLO)
            watched.pager.wait_for_page("wedge", timeout=20)
        assert sum(map(len, taken)) < len(content)
