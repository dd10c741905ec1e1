"""A spike is made of the engine's own faults, and names the cause of most of them."""

import pytest

from support.clients import CHAT, WITH_TOOLS, block, dsml, http
from support.product import Product
from support.receiver import Receiver
from support.waiting import wait_for

pytestmark = pytest.mark.slow
LEAK = block(dsml("read", path="a"))


def send(product, count, **fields):
    for _ in range(count):
        http.post(product.url + CHAT, json=WITH_TOOLS | fields).raise_for_status()


def hang_up_inside_a_leak(product):
    request = WITH_TOOLS | {"stream": True, "simulate": {"content": LEAK, "delay": 0.02}}
    with http.stream("POST", product.url + CHAT, json=request) as response:
        next(line for line in response.iter_lines() if "invoke" in line)


def test_what_clients_bring_on_themselves_is_counted_and_sets_off_nothing(engine):
    config = {"recovery": {"spike_remedies": ["flush_cache"]}}
    with Receiver() as pager, Product(engine.url, "--webhook", pager.url, config=config) as product:
        product.wait_state("healthy")
        send(product, 30)
        send(product, 10, max_tokens=9)
        send(product, 10, simulate={"content": f'It says "{LEAK}" there.'})
        for _ in range(10):
            hang_up_inside_a_leak(product)
        wait_for(lambda: product.status()["quality"]["bad"] == 30, what="the verdicts")
        assert product.metric("findings_total", cause="markup_interrupted") == 10
        assert (product.incidents(), pager.pages(), engine.calls("/flush_cache")) == ([], [], [])
        send(product, 10, simulate="leak")
        page = pager.wait_for_page("leak_spike")
        assert page["reason_code"] == "unparsed_call" and page["figures"]["bad"] <= 10
        assert page["figures"]["responses"] >= 65
        wait_for(lambda: engine.calls("/flush_cache"), what="the remedy")


def test_the_cause_follows_most_of_the_spikes_responses(engine):
    with Receiver() as pager, Product(engine.url, "--webhook", pager.url) as product:
        product.wait_state("healthy")
        send(product, 10, simulate="loop")
        first = pager.wait_for_page("leak_spike")
        assert first["reason_code"] == "loop"
        send(product, 100, simulate="leak")
        wait_for(lambda: pager.pages()[-1]["reason_code"] == "unparsed_call", what="an update")
        [incident] = product.incidents()
        assert "are leak (unparsed_call)" in incident["summary"]
        assert "sampling" not in incident["summary"].partition("Suspect")[0]
        wait_for(lambda: "DSML" in product.cli("report", first["id"]).stdout, what="the report")
