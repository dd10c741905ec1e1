"""Remedies for a stale cache and for a leak under load, as an operator sees them."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.clients import CHAT, WITH_TOOLS, http
from support.product import Product
from support.real_router import NEEDS_ROUTER, RealRouter
from support.simulator import Simulator
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow
PROBES = {"integrity": {"interval": 0.1, "token_floor": 1_000_000}}


def remedy(product, name, engine=None):
    applied = product.status(engine)["recovery"]["remedies"]
    return next((each for each in applied if each["remedy"] == name), {"outcome": None})


def wait_outcome(product, name, outcome, engine=None):
    wait_for(lambda: remedy(product, name, engine)["outcome"] == outcome, 60, outcome)


def go_stale(product, engine, name=None):
    wait_for(lambda: product.status(name)["integrity"]["cached"] >= 5, 60, "correct probes")
    engine.set(stale_share=0.3)


def test_a_flush_that_does_not_help_is_followed_by_a_bypass_that_does():
    config = PROBES | {"recovery": {"spike_remedies": ["flush_cache", "bypass_cache", "restart"]}}
    with Simulator() as engine, Product(engine.url, config=config) as product:
        go_stale(product, engine)
        wait_outcome(product, "bypass_cache", "helped")
        assert remedy(product, "flush_cache")["outcome"] == "not_helped"
        engine.set(bad_share=1, only_cached=True)
        for _ in range(10):
            http.post(product.url + CHAT, json=WITH_TOOLS).raise_for_status()
        assert [each["cached_tokens"] for each in engine.requests()] == [0] * 10
        wait_for(lambda: product.status()["quality"]["responses"] == 10)
        assert product.status()["quality"]["bad"] == 0
        shown = product.cli("status").stdout
        assert "sglang: corrupt." in shown and "The bypass of the cache helped" in shown
        assert product.metric("remedy_in_force", remedy="bypass_cache") == 1
        assert product.metric("remedy_outcome", remedy="bypass_cache", outcome="helped") == 1
        assert 3400 < product.metric("remedy_end_timestamp_seconds") - time.time() <= 3601

        engine.set(stale_share=0, bad_share=0)
        wait_for(lambda: not product.status()["relay"]["bypasses_cache"], 90, "the cache again")
        assert product.metric("remedy_in_force") == 0


def test_a_cap_that_cured_the_leak_says_that_production_is_capped():
    remedies = ["cap_concurrency", "flush_cache"]
    recovery = {"spike_remedies": remedies, "concurrency_cap": 2, "remedy_interval": "2s"}
    with Simulator() as engine, Product(engine.url, config={"recovery": recovery}) as product:
        product.wait_state("healthy")
        engine.set(bad_share=1, only_above_concurrency=4, first_token_delay=0.05)

        def cured():
            with ThreadPoolExecutor(12) as pool:
                list(pool.map(lambda _: http.post(product.url + CHAT, json=WITH_TOOLS), range(36)))
            return remedy(product, "cap_concurrency")["outcome"] == "helped"

        wait_for(cured, 60, "the cap to help")
        assert cured() and cured() and cured()
        status = product.status()
        assert status["quality"]["spiking"] and not engine.calls("/flush_cache")
        assert status["recovery"]["decision_code"] == "remedy_holds"
        for shown in product.incidents()[0]["action"], product.cli("status").stdout:
            assert "Production is capped at 2" in shown and "Every remedy" not in shown


@NEEDS_ROUTER
@pytest.mark.parametrize("inner_relay", [True, False])
def test_on_a_pair_the_bypass_reaches_prefill_or_says_that_it_does_not(inner_relay):
    """The corruption is on the prefill server, and clients come in at the router's relay."""
    outer, inner = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with (
        Simulator("--disaggregation-mode", "prefill") as prefill,
        Simulator("--disaggregation-mode", "decode") as decode,
    ):
        address = f"http://{inner}" if inner_relay else prefill.url
        router = RealRouter.before_pair(address, decode.url, check_every=60)
        engines = [
            {"name": "router", "role": "router", "upstream": router.url, "listen": outer},
            {"name": "prefill", "upstream": prefill.url, "listen": inner if inner_relay else None},
            {"name": "decode", "upstream": decode.url},
        ]
        config = PROBES | {"engines": engines, "recovery": {"spike_remedies": ["bypass_cache"]}}
        with Product(None, config=config) as product, router:
            product.wait_state("healthy", name="router")
            go_stale(product, prefill, "prefill")
            wait_outcome(product, "bypass_cache", "helped", "prefill")
            assert product.status("router")["relay"]["bypasses_cache"]
            for _ in range(8):
                http.post(f"http://{outer}{CHAT}", json=WITH_TOOLS).raise_for_status()
            salts = {each["body"].get("cache_salt") for each in prefill.requests()[-8:]}
            if inner_relay:
                assert len(salts) == 8
            else:
                wait_outcome(product, "bypass_cache", "not_helped", "prefill")
                summary = remedy(product, "bypass_cache", "prefill")["summary"]
                assert salts == {None} and "could still use the cache" in summary
