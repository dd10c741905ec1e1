"""What the probes and the detectors know outlasts the watchdog's process."""

import pytest

from support.clients import CHAT, HELLO, WITH_TOOLS, http
from support.product import Product
from support.simulator import Simulator
from support.waiting import free_port, in_background, wait_for

pytestmark = pytest.mark.slow
FREQUENT = {"integrity": {"interval": 0.05, "token_floor": 10_000_000}}
SLOW_ANSWERS = '{"first_token_delay": 0.5}'


def open_kinds(product):
    return [each["kind"] for each in product.incidents() if not each["resolved_at"]]


def test_probes_stay_off_after_two_failures_that_each_ended_the_watchdog_too():
    engine = Simulator("--faults", SLOW_ANSWERS)
    with Product(engine.url, config=FREQUENT) as product:
        for _ in range(2):
            with engine:
                wait_for(lambda: any(not each["ended_at"] for each in engine.integrity_probes()))
            product.kill()
            product.start()
        with engine:
            product.wait_state("healthy")
            assert "failed twice" in product.status()["integrity"]["unavailable"]
            assert engine.integrity_probes() == []
            product.stop()
            product.config_file.write_text("integrity: {interval: 0.06}")
            product.start()
            wait_for(engine.integrity_probes)


@pytest.mark.parametrize("asked_for", [{}, {"enabled": True}])
def test_probes_must_be_asked_for_where_a_restart_deletes_the_pod(asked_for):
    pod = {"method": "delete_pod", "api_server": f"http://127.0.0.1:{free_port()}"}
    config = {"restart": {"kubernetes": pod}, "integrity": asked_for}
    with Simulator() as engine, Product(engine.url, config=config) as product:
        product.wait_state("healthy")
        assert (product.status()["integrity"]["unavailable"] is None) == bool(asked_for)


def test_calls_that_the_engine_refuses_do_not_keep_the_probes_out():
    config = FREQUENT | {"api_key": "a-key"}
    with Simulator("--api-key", "a-key") as engine, Product(engine.url, config=config) as product:

        def flush(stop):
            while not stop.wait(0.2):
                assert http.post(product.url + "/flush_cache", timeout=60).status_code == 401

        product.wait_metric("integrity_reads_total", 3)
        with in_background(flush):
            wait_for(lambda: len(engine.calls("/flush_cache")) > 3)
            product.wait_metric(
                "integrity_reads_total", product.metric("integrity_reads_total") + 1
            )


def test_a_spike_with_tools_outlasts_plain_chat_and_a_restart():
    config = {"spikes": {"window": 1, "resolve_after": 0}}
    with Simulator() as engine, Product(engine.url, config=config) as product:
        product.wait_state("healthy")
        for _ in range(10):
            http.post(product.url + CHAT, json=WITH_TOOLS | {"simulate": "leak"})
        wait_for(lambda: open_kinds(product))
        product.stop()
        product.start()
        for _ in range(80):
            http.post(product.url + CHAT, json=HELLO)
        wait_for(lambda: not product.status()["quality"]["spiking"])
        assert open_kinds(product) == ["leak_spike"]
        for _ in range(80):
            http.post(product.url + CHAT, json=WITH_TOOLS)
        wait_for(lambda: not open_kinds(product))
        assert len(product.incidents()) == 1


def test_a_violation_in_the_log_outlasts_a_restart(tmp_path):
    (log := tmp_path / "log").touch()
    config = FREQUENT | {"log_file": str(log)}
    with Simulator() as engine, Product(engine.url, config=config) as product:
        product.wait_metric("integrity_reads_total", 10)
        log.write_text("[2026-01-01 00:00:00 TP0] kv_canary violation: slot_idx=7\n")
        wait_for(lambda: open_kinds(product))
        product.stop()
        log.write_text("")
        product.start().wait_metric("integrity_reads_total", 80)
        assert open_kinds(product) == ["corruption"]


def test_an_engine_beside_a_pair_is_not_behind_its_router():
    with (
        Simulator("--disaggregation-mode", "prefill") as prefill,
        Simulator("--disaggregation-mode", "decode") as decode,
        Simulator() as other,
        Simulator() as router,
    ):
        listen = f"127.0.0.1:{free_port()}"
        servers = {"prefill": prefill, "decode": decode, "other": other}
        engines = [{"name": name, "upstream": each.url} for name, each in servers.items()]
        engines += [{"name": "router", "role": "router", "upstream": router.url, "listen": listen}]
        with Product(None, config=FREQUENT | {"engines": engines}) as product:
            for name in (*servers, "router"):
                product.wait_state("healthy", name=name)
            other.set(stale_share=1)
            wait_for(lambda: open_kinds(product))
            for _ in range(10):
                http.post(f"http://{listen}{CHAT}", json=WITH_TOOLS | {"simulate": "leak"})
            wait_for(lambda: "leak_spike" in open_kinds(product))
            assert [each["joined"] for each in product.incidents()] == [None, None]
            assert product.status("router")["engines_behind"] == ["prefill", "decode"]
