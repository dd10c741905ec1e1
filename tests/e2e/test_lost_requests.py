"""An engine that drops some requests and serves others, at default settings, on the simulator."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.clients import CHAT, HELLO, http
from support.product import Product
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import in_background, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
STORY = " ".join(f"word{number}" for number in range(40))


def text_of(response):
    if response.headers["content-type"].startswith("application/json"):
        return response.json()["choices"][0]["message"]["content"]
    events = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {"))
    return "".join(choice["delta"].get("content") or "" for e in events for choice in e["choices"])


@pytest.mark.parametrize(
    ("stream", "busy"),
    [
        pytest.param(False, False, id="dropped at an idle engine"),
        pytest.param(True, True, id="streams that fall silent among other traffic"),
    ],
)
def test_twenty_lost_requests_are_answered_and_page(stream, busy):
    def ask(**fields):
        request = HELLO | {"simulate": {"content": STORY, "delay": 0.02}} | fields
        return text_of(http.post(product.url + CHAT, json=request, timeout=150))

    def others(streamed):
        def keep_asking(stop):
            while busy and not stop.is_set():
                assert ask(stream=streamed) == STORY

        return keep_asking

    config = {"relay": {"continue_streams": True}}
    with (
        Simulator("--dp-size", 2) as engine,
        Receiver() as receiver,
        Product(engine.url, "--webhook", receiver.url, config=config) as product,
        ThreadPoolExecutor(21) as pool,
    ):
        product.wait_state("healthy")
        engine.set(lose_requests=20, lose_after=5 if stream else 0)
        began, answers = time.monotonic(), [pool.submit(ask, stream=stream) for _ in range(20)]
        wait_for(lambda: not engine.state()["faults"]["lose_requests"], what="the losses")
        quiet = pool.submit(ask, simulate={"content": "Slow but alive", "piece": 1, "delay": 3})
        with in_background(others(True), others(False), others(False)):
            assert [answer.result() for answer in answers] == [STORY] * 20
        print(f"Answered after {time.monotonic() - began:.0f} s")
        assert quiet.result() == "Slow but alive"
        page = receiver.wait_for_page("degraded")
        assert page["reason_code"] == "lost" and "loses requests" in page["summary"]
        assert product.metric("lost_requests_total") == 20
        assert [incident["kind"] for incident in product.incidents()] == ["degraded"]
