"""An engine that serves but fails or crawls, at default settings, on the simulator."""

import contextlib
import time
from functools import partial

import pytest

from support.clients import CHAT, http
from support.product import Product
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import in_background, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
QUESTION = {"messages": [{"role": "user", "content": "Tell a story."}], "stream": True}


def traffic(product, *requests):
    def keep_asking(request, stop):
        while not stop.wait(0.2):
            http.post(product.url + CHAT, json=QUESTION | request, timeout=120)

    return in_background(*(partial(keep_asking, request) for request in requests))


@contextlib.contextmanager
def watched(*flags, config=None):
    engine = Simulator(*flags)
    with (
        Receiver() as receiver,
        Product(None, "--webhook", receiver.url, command=engine.command, config=config) as product,
    ):
        pid = engine.wait_ready().state()["pid"]
        product.wait_state("healthy")
        yield engine, product, receiver
        assert engine.state()["pid"] == pid


def wait_for_record(product):
    """The ratio is exactly 1 until a step has been compared with a record."""
    wait_for(lambda: product.metric("slowdown_ratio") != 1, 60, "a record of the pace")


def page_after(receiver):
    began = time.monotonic()
    page = receiver.wait_for_page("degraded", timeout=90)
    print(f"Paged after {time.monotonic() - began:.0f} s: {page['summary']}")
    return page


def test_errors_and_aborts_page_and_neither_4xx_nor_a_full_queue_does():
    refused = {"simulate": {"status": 400, "content": "Too long."}}
    shed = {"simulate": {"status": 503, "content": "The request queue is full."}}
    with watched() as (engine, product, receiver), traffic(product, {}, {}, refused, shed):
        engine.set(token_delay=0.002)
        wait_for_record(product)  # By then it has sampled the failures three times too.
        assert product.metric("failed_ratio") == 0
        engine.set(error_share=0.1, abort_share=0.11)
        page = page_after(receiver)
        assert page["reason_code"] == "errors" and product.status()["degradation"]
        assert 0.12 < page["figures"]["failed"] / page["figures"]["requests"] < 0.35


def test_a_tenfold_slowdown_pages_and_resolves():
    with watched("--no-loads") as (engine, product, receiver), traffic(product, *[{}] * 4):
        engine.set(token_delay=0.02)
        wait_for_record(product)
        engine.set(slowdown=10)
        assert page_after(receiver)["reason_code"] == "slow"
        engine.set(slowdown=1)
        receiver.wait_for_page("degraded", "resolved")


def test_a_slow_rank_is_named_although_no_response_is_streamed():
    whole = [{"stream": False, "routed_dp_rank": rank} for rank in (0, 1, 0, 1)]
    config = {"health": {"canary_interval": 2}, "degraded": {"slow_for": 6}}
    with watched("--dp-size", 2, config=config) as (engine, product, receiver):
        engine.set(token_delay=0.02)
        with traffic(product, *whole):
            wait_for_record(product)
            engine.set(slowdown=10, slow_rank=1)
            assert "DP rank 1 is slow" in page_after(receiver)["summary"]
