"""Known-answer probes of a running watchdog, on the simulator."""

import httpx
import pytest

from support.product import Product
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import wait_for
from support.watching import wait_for_polls

pytestmark = pytest.mark.slow

FREQUENT = {"integrity": {"interval": 0.05, "token_floor": 10_000_000}}
OFTEN_POLLED = FREQUENT | {"health": {"canary_interval": 0.5, "suspect_after": 1}}


def test_a_stale_rank_pages_once_and_resolves_and_no_response_is_counted():
    with (
        Simulator("--dp-size", "4") as engine,
        Receiver() as receiver,
        Product(engine.url, "--webhook", receiver.url, config=FREQUENT) as product,
    ):
        engine.set(logprob_noise=0.1)
        product.wait_metric("integrity_reads_total", 100, source="device")
        assert product.incidents() == []
        engine.set(stale_share=0.3, only_rank=2)
        page = receiver.wait_for_page("corruption")
        assert page["reason_code"] == "cache" and "device tier, on DP rank 2." in page["summary"]
        assert product.status()["integrity"]["uncached"] >= 20
        engine.set(stale_share=0)
        receiver.wait_for_page("corruption", "resolved")
        assert len(product.incidents()) == 1 and product.status()["quality"]["responses"] == 0
        assert all(not probe["body"]["log_metrics"] for probe in engine.integrity_probes())


def test_no_probe_is_sent_while_the_engine_is_paused():
    with Simulator() as engine, Product(engine.url, config=OFTEN_POLLED) as product:
        wait_for(engine.integrity_probes)
        httpx.post(f"{product.url}/pause_generation", json={}).raise_for_status()
        wait_for_polls(engine, 3)
        count = len(engine.integrity_probes())
        wait_for_polls(engine, 3)
        assert len(engine.integrity_probes()) == count
        httpx.post(f"{product.url}/continue_generation", json={}).raise_for_status()
        wait_for(lambda: len(engine.integrity_probes()) > count)


@pytest.mark.parametrize(
    "path", ["/release_memory_occupation", "/flush_cache", "/pause_generation"]
)
def test_the_open_probe_finishes_before_a_call_that_needs_an_idle_engine(path):
    with Simulator() as engine, Product(engine.url, config=FREQUENT) as product:
        engine.set(first_token_delay=1)
        wait_for(lambda: any(not probe["ended_at"] for probe in engine.integrity_probes()))
        httpx.post(product.url + path, json={}, timeout=30)
        [call], probes = engine.calls(path), engine.integrity_probes()
        assert all(p["status"] == 200 and p["ended_at"] < call["received_at"] for p in probes)


def test_probes_follow_the_canary_setting_and_say_when_they_are_off():
    config = FREQUENT | {"health": OFTEN_POLLED["health"] | {"canary": False}}
    with Simulator() as engine, Product(engine.url, config=config) as product:
        httpx.post(f"{product.url}/generate", json={"text": "Hello"}).raise_for_status()
        product.wait_state("healthy")
        wait_for_polls(engine, 3)
        assert "Probes are off" in product.status()["integrity"]["unavailable"]
        assert engine.integrity_probes() == [] and product.metric("integrity_probing") == 0


def test_probes_do_not_hide_a_wedge_and_go_on_after_it():
    with (
        Simulator() as engine,
        Product(engine.url, "--wedged-after", 3, config=FREQUENT) as product,
    ):
        product.wait_metric("integrity_reads_total", 30)
        engine.wedge("output")
        product.wait_state("wedged", 15)
        engine.heal()
        product.wait_metric("integrity_reads_total", product.metric("integrity_reads_total") + 30)
        assert [incident["kind"] for incident in product.incidents()] == ["wedge"]


def test_a_violation_in_the_log_pages(tmp_path):
    (log := tmp_path / "log").touch()
    with Simulator() as engine, Product(engine.url, config={"log_file": str(log)}) as product:
        product.wait_state("healthy")

        def logged_and_seen():
            with log.open("a") as file:  # What is there before the file is opened is not read.
                file.write("[2026-01-01 00:00:00 TP0] kv_canary violation: slot_idx=7 token=4242\n")
            return product.incidents()

        [incident] = wait_for(logged_and_seen)
        assert incident["reason_code"] == "kv_canary" and "4242" not in str(incident)


def test_a_probe_that_cannot_finish_is_cancelled_before_a_memory_release():
    with Simulator() as engine, Product(engine.url, config=FREQUENT) as product:
        product.wait_state("healthy")
        engine.set(first_token_delay=100)
        wait_for(lambda: any(not probe["ended_at"] for probe in engine.integrity_probes()))
        httpx.post(f"{product.url}/release_memory_occupation", json={}, timeout=60)
        [call] = engine.calls("/release_memory_occupation")
        assert engine.integrity_probes()[-1]["cancelled_at"] < call["received_at"]
