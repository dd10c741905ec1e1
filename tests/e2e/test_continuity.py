"""Watchdogs as processes, each the other's fallback, and one behind a real nginx."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.clients import CHAT, FORMATS, HELLO, WITH_TOOLS, ask_chat, block, dsml, http
from support.product import Product
from support.simulator import Simulator
from support.tools import program, server
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow
TEXT = "One engine stops in the middle of this answer, and another one says the rest of it. " * 2
SLOW = HELLO | {"simulate": {"reasoning_content": "A thought.", "content": TEXT, "delay": 0.05}}
NGINX = """daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}
http {{ access_log off; proxy_temp_path {folder}; client_body_temp_path {folder};
  server {{ listen 127.0.0.1:{port};
    location / {{ proxy_pass {upstream}; proxy_read_timeout 4s; }} }}
}}"""


@contextlib.contextmanager
def replicas(*second_engines_flags, mode="observe"):
    ports = free_port(), free_port()
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Simulator(*flags)) for flags in ((), second_engines_flags)]
        products = []
        for engine, own, other in zip(engines, ports, ports[::-1], strict=True):
            entry = {
                "upstream": engine.url,
                "listen": f"127.0.0.1:{own}",
                "fallback": f"http://127.0.0.1:{other}",
            }
            relay = {"continue_streams": True, "move_after": "1s", "return_over": "1s"}
            config = {"engines": [entry], "relay": relay, "health": {"suspect_after": "1s"}}
            products.append(stack.enter_context(Product(None, "--mode", mode, config=config)))
        yield engines, products, f"http://127.0.0.1:{ports[0]}"


def fallback_of(product):
    return product.status()["relay"]["fallback"]


def wait_usable(products):
    wait_for(lambda: not any(fallback_of(product)["problem"] for product in products))


def test_streams_in_every_format_move_from_a_wedged_engine_and_end_whole():
    with replicas() as ((first, second), products, url), ThreadPoolExecutor() as pool:
        wait_usable(products)
        for engine in first, second:
            engine.script(SLOW["simulate"], repeat=True)
        turns = [pool.submit(ask, url, HELLO, True) for ask in FORMATS.values()]
        wait_for(lambda: sum(entry["pieces"] > 6 for entry in first.requests()) == len(turns))
        first.wedge()
        assert [(t.result().reasoning, t.result().content) for t in turns] == [
            ("A thought.", TEXT)
        ] * len(turns)
        assert products[0].metric("stream_continuations_total", outcome="continued") == len(turns)
        assert len(first.cancellations()) == len(turns)
        assert "It is usable" in products[0].cli("status").stdout


def test_requests_do_not_circle_when_both_engines_are_out():
    with replicas() as (engines, products, url), ThreadPoolExecutor() as pool:
        wait_usable(products)
        for engine in engines:
            engine.stop()
        for product in products:
            product.wait_state("down")
        turn = pool.submit(ask_chat, url, HELLO, False)
        wait_for(lambda: products[0].metric("held_requests") == 1)
        assert (
            products[1].metric("moved_requests_total") == products[1].metric("held_requests") == 0
        )
        engines[1].start()
        assert turn.result().content


def test_a_fallback_with_another_model_is_not_used():
    with replicas("--served-model-name", "other") as ((first, second), products, url):
        wait_for(lambda: "'other'" in fallback_of(products[0])["problem"])
        assert products[0].metric("fallback_usable") == 0
        first.stop()
        products[0].wait_state("down")
        with ThreadPoolExecutor() as pool:
            turn = pool.submit(ask_chat, url, HELLO, False)
            wait_for(lambda: products[0].metric("held_requests") == 1)
            first.start()
            assert turn.result().content and not second.requests()


def test_a_quotation_that_is_cut_stays_text_through_the_other_watchdog():
    text = "Here is the markup, which I will not run:\n```\n" + block(dsml("read", path="a")) + "\n"
    with replicas(mode="repair") as ((first, second), products, url):
        wait_usable(products)
        first.script({"content": text, "piece": 46, "delay": 1})
        second.script({"content": text})
        with ThreadPoolExecutor() as pool:
            turn = pool.submit(ask_chat, url, WITH_TOOLS, True)
            wait_for(lambda: any(entry["pieces"] for entry in first.requests()))
            first.stop()
            assert (turn.result().content, turn.result().calls) == (text, [])
        assert products[0].metric("stream_continuations_total", outcome="continued") == 1
        assert products[1].metric("responses_total", verdict="leak") == 0


def test_requests_come_back_from_a_fallback_that_passes_health_and_gives_no_token():
    with (
        Simulator() as own,
        Simulator() as other,
        Product(own.url, "--fallback", other.url) as product,
        ThreadPoolExecutor() as pool,
    ):
        wait_usable([product])
        other.wedge("output")
        own.stop()
        product.wait_state("down")
        turn = pool.submit(ask_chat, product.url, HELLO, False)
        wait_for(other.requests)
        own.start()
        assert turn.result().content
        assert "no token" in fallback_of(product)["problem"]


def test_a_fallback_without_the_engines_key_is_not_used():
    with (
        Simulator("--api-key", "secret") as own,
        Simulator() as other,
        Product(own.url, config={"fallback": other.url, "api_key": "secret"}) as product,
    ):
        wait_for(lambda: "needs no API key" in fallback_of(product)["problem"])


@pytest.mark.tools
def test_a_held_stream_outlasts_the_read_timeout_of_nginx(tmp_path):
    port, relay = free_port(), {"hold_requests": True, "keep_alive_after": "1s"}
    url = f"http://127.0.0.1:{port}"
    with Simulator() as engine, Product(engine.url, config={"relay": relay}) as product:
        (tmp_path / "conf").write_text(
            NGINX.format(folder=tmp_path, port=port, upstream=product.url)
        )
        product.wait_state("healthy")
        with server(program("nginx"), "-c", tmp_path / "conf"), ThreadPoolExecutor() as pool:
            engine.process.send_signal(signal.SIGKILL)
            product.wait_state("down")
            turns = [pool.submit(ask, url, HELLO, True) for ask in FORMATS.values()]
            wait_for(lambda: product.metric("held_requests") == len(turns))
            assert http.post(url + CHAT, json=HELLO).status_code == 504  # A whole request.
            engine.restart()
            assert all(turn.result().content for turn in turns)


@pytest.mark.parametrize("stream", [True, False], ids=["asking how to continue", "sent anew"])
def test_a_request_leaves_a_fallback_that_was_wedged_already(stream):
    relay = {"continue_streams": True, "move_after": "1s"}
    config = {"relay": relay, "health": {"suspect_after": "1s"}}
    with (
        Simulator() as own,
        Simulator() as other,
        Product(own.url, "--fallback", other.url, config=config) as product,
        ThreadPoolExecutor() as pool,
    ):
        wait_usable([product])
        own.script(SLOW["simulate"], repeat=True)
        turn = pool.submit(ask_chat, product.url, HELLO, stream)
        wait_for(lambda: any(entry["pieces"] > 6 or not stream for entry in own.requests()))
        other.wedge()
        own.wedge()
        product.wait_metric("moved_requests_total", 1, request="open")
        own.heal()
        assert turn.result(90).content == TEXT
