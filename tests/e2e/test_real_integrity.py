"""Known-answer probes on real SGLang, alone and as a pair: `pytest -m engine -s`."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import httpx
import pytest

from support.product import Product
from support.real_engine import ENGINE_TEST, START_LIMIT, real_engine, real_pair
from support.receiver import Receiver

pytestmark = ENGINE_TEST
SMALL = "--tp", "1", "--sleep-on-idle"
OPENINGS = ["The capital of France is", "Once upon a time", "To make tea, first", "Dear friend,"]


@pytest.fixture
def fault(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_STALE_CACHE", str(tmp_path / "stale"))
    return tmp_path / "stale"


@contextlib.contextmanager
def traffic(url, clients, prompt, pause):
    stop = threading.Event()

    def client(seed):
        random, count = Random(seed), 0
        while not stop.wait(random.uniform(0, pause)):
            body = {"model": "smol", "prompt": prompt(random), "temperature": 0}
            body |= {"max_tokens": random.randint(2, 8), "stream": random.random() < 0.5}
            httpx.post(f"{url}/v1/completions", json=body, timeout=600).raise_for_status()
            count += 1
        return count

    with ThreadPoolExecutor(clients) as pool:
        counts = [pool.submit(client, seed) for seed in range(clients)]
        try:
            yield
        finally:
            stop.set()
        print("Clients' requests:", sum(count.result() for count in counts))


def pages_and_resolves(product, url, receiver, fault):
    """The clients' prompts are too short for the fault, so none of their responses is bad."""
    with traffic(url, 2, lambda random: random.choice(OPENINGS), pause=15):
        fault.write_text(json.dumps({"share": 0.15, "part": 0.5}))
        began = time.monotonic()
        page = receiver.wait_for_page("corruption", timeout=600)
        print(f"Paged after {time.monotonic() - began:.0f} s: {page['summary']}", flush=True)
        assert page["reason_code"] == "cache"
        fault.unlink()
        began = time.monotonic()
        resolve = receiver.wait_for_page("corruption", "resolved", timeout=3600)
        print(f"Resolved after {time.monotonic() - began:.0f} s: {resolve['summary']}")
    assert len(product.incidents()) == 1
    assert all(each["quality"]["bad"] == 0 for each in product.get("/api/status")["engines"])


def test_a_stale_cache_pages_and_resolves(fault):
    with (
        real_engine(*SMALL) as engine,
        Receiver() as receiver,
        Product(engine.url, "--webhook", receiver.url) as product,
    ):
        product.wait_state("healthy", START_LIMIT)
        pages_and_resolves(product, product.url, receiver, fault)


def test_a_stale_cache_of_a_pair_pages_and_resolves_through_its_router(fault, tmp_path):
    with (
        real_pair(tmp_path, *SMALL) as pair,
        Receiver() as receiver,
        Product(
            pair["router"].url, "--webhook", receiver.url, config={"role": "router"}
        ) as product,
    ):
        product.wait_state("healthy", START_LIMIT)
        pages_and_resolves(product, product.url, receiver, fault)


def test_a_watched_pair_has_one_incident_about_prefill(fault, tmp_path):
    with real_pair(tmp_path, *SMALL) as pair, Receiver() as receiver:
        engines = [{"name": name, "role": name, "upstream": pair[name].url} for name in pair]
        config = {"engines": engines, "integrity": {"interval": 2, "token_floor": 10_000}}
        with Product(None, "--webhook", receiver.url, config=config) as product:
            product.wait_metric("integrity_reads_total", 5, 600, engine="router", source="device")
            fault.write_text(json.dumps({"share": 0.3, "part": 0.5}))
            page = receiver.wait_for_page("corruption", timeout=600)
            time.sleep(60)
            print(page["summary"], product.status("router")["integrity"])
            assert page["reason_code"] == "cache"
            assert [incident["engine"] for incident in product.incidents()] == ["prefill"]
