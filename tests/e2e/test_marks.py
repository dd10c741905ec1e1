"""The headers with which the watchdog marks its own requests, from clients and from itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.clients import CHAT, HELLO, WITH_TOOLS, ask_chat, http
from support.product import Product
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.slow
FORGED = {
    "X-Watchdog-Replay": "1",
    "X-Watchdog-Probe": "1",
    "X-Request-Id-Watchdog-Replay": "1",
    "X-Request-Id-Watchdog-Continued": "0" * 64,
    "X-Request-Id-Watchdog-Moved": "1",
    "X-Request-Id-Watchdog-Salt": "watchdog-" + "0" * 32,
}


def test_a_client_cannot_hide_its_bad_responses():
    with (
        Simulator() as engine,
        Receiver() as pager,
        Product(engine.url, "--webhook", pager.url) as product,
    ):
        product.wait_state("healthy")
        for name, value in FORGED.items():
            for _ in range(5):
                request = WITH_TOOLS | {"simulate": "leak"}
                http.post(product.url + CHAT, json=request, headers={name: value})
        pager.wait_for_page("leak_spike")
        product.wait_metric("responses_total", 5 * len(FORGED), verdict="leak")
        assert product.status()["quality"]["bad"] == 5 * len(FORGED)


def test_a_replay_through_the_relay_counts_for_no_incident():
    with Simulator() as engine, Product(engine.url) as product:
        product.wait_state("healthy")
        engine.set(bad_share=1, mix={"leak": 1})
        product.cli("replay", "--upstream", product.url, "--times", 10, "--concurrency", 2, "--yes")
        product.wait_metric("responses_total", 10, verdict="leak")
        assert product.status()["quality"]["responses"] == 0


@pytest.mark.parametrize("shared", ["a token", "a user", "nothing"])
def test_a_stream_is_continued_through_another_watchdog(shared, tmp_path):
    text = "One engine is lost in the middle of this answer, and the other says the rest of it."
    config = {"admin_token": "a-token-that-both-have"} if shared == "a token" else {}
    home = {} if shared == "a user" else {"XDG_STATE_HOME": str(tmp_path)}
    with (
        Simulator() as first,
        Simulator() as second,
        Product(second.url, "--mode", "repair", config=config, env=home) as other,
        Product(first.url, "--mode", "repair", "--fallback", other.url, config=config) as own,
    ):
        wait_for(lambda: own.status()["relay"]["fallback"]["problem"] is None)
        second.script({"content": text}, repeat=True)
        first.script({"content": text, "delay": 0.2})
        with ThreadPoolExecutor() as pool:
            turn = pool.submit(ask_chat, own.url, HELLO, True)
            wait_for(lambda: any(entry["pieces"] > 3 for entry in first.requests()))
            first.stop()
            assert turn.result().content == text
        skipped = other.metric("responses_not_inspected_total", reason="continuation")
        assert (skipped > 0) is (shared != "nothing")
