"""Pauses, releases of memory and weight updates, as clients and trainers send them."""

import contextlib
import threading

import httpx
import pytest

from support.clients import CHAT, HELLO, http
from support.simulator import Simulator
from support.upgrading import Stream
from support.waiting import in_background, wait_for
from support.watching import KEY, WITH_KEY, hang_up_on, watching

pytestmark = pytest.mark.slow
RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"
UPDATE = "/update_weights_from_disk"


def call_and_wait(url):
    def call():
        with contextlib.suppress(httpx.HTTPError):
            http.post(url, json={})

    threading.Thread(target=call, daemon=True).start()


def test_calls_without_the_key_hide_no_wedge():
    def pester(stop):
        while not stop.wait(0.05):
            for path in "/begin_weight_update", RELEASE, "/flush_cache":
                hang_up_on(watched.url + path, {}, after=0.01)
                http.options(watched.url + path)

    with (
        Simulator("--api-key", KEY) as engine,
        watching(engine, api_key=KEY) as watched,
        in_background(pester),
    ):
        wait_for(lambda: engine.calls("/begin_weight_update"), what="the first call")
        http.post(watched.url + CHAT, json=HELLO, headers=WITH_KEY).raise_for_status()
        assert watched.status()["state"] == "healthy"
        engine.wedge()
        watched.pager.wait_for_page("wedge", timeout=20)
        watched.wait_for_restart()


def test_neither_a_refuted_call_nor_one_that_is_held_open_hides_a_wedge():
    with Simulator() as engine, watching(engine) as watched:
        http.post(watched.url + "/begin_weight_update", json={}).raise_for_status()
        assert watched.wait_state("busy")["reason_code"] == "weight_update"
        Stream(watched.url, HELLO | {"simulate": {"content": "word " * 40, "delay": 0.05}}).text()
        watched.wait_state("healthy", 5)
        engine.wedge()
        for path in UPDATE, RELEASE, UPDATE:
            call_and_wait(watched.url + path)
        watched.pager.wait_for_page("wedge", timeout=20)
        watched.wait_for_restart()


def test_a_call_is_refuted_by_one_answer_that_follows_at_once(engine):
    with watching(engine) as watched:
        http.post(watched.url + "/begin_weight_update", json={}).raise_for_status()
        http.post(watched.url + CHAT, json=HELLO).raise_for_status()
        engine.wedge()
        watched.pager.wait_for_page("wedge", timeout=20)
        watched.wait_for_restart()


def test_an_update_whose_caller_waits_is_not_restarted(engine):
    engine.set(maintenance_delay=7)
    with watching(engine) as watched:
        http.post(watched.url + UPDATE, json={}).raise_for_status()
        assert "no answer yet" in watched.pager.wait_for_page("wedge")["summary"]
        watched.pager.wait_for_page("wedge", "resolved")
        assert not watched.restarted


def test_a_pause_under_which_clients_wait_is_shown_and_pages_but_restarts_nothing(engine):
    with watching(engine, health={"busy_limits": {"paused": "6s"}}) as watched:
        http.post(watched.url + "/pause_generation").raise_for_status()
        assert watched.wait_state("busy")["ready"]
        stream = Stream(watched.url, HELLO)
        page = watched.pager.wait_for_page("paused", timeout=20)
        assert page["severity"] == "error" and "Clients wait" in page["summary"]
        assert watched.request("GET", "/readyz").status_code == 503
        shown = watched.cli("status")
        assert shown.returncode == 1 and "paused" in shown.stdout
        assert "paused engine" in watched.cli("report", page["id"]).stdout
        watched.wait_metric("seconds_without_progress", 5)
        assert not watched.restarted
        http.post(watched.url + "/continue_generation").raise_for_status()
        assert stream.text()
        watched.pager.wait_for_page("paused", "resolved")
        assert watched.request("GET", "/readyz").status_code == 200


def test_a_pause_that_comes_after_a_wedge_does_not_hide_it(engine):
    with watching(engine) as watched:
        engine.wedge()
        watched.wait_state("suspect")
        call_and_wait(watched.url + "/pause_generation")
        wait_for(lambda: engine.state()["paused"], what="the pause")
        watched.pager.wait_for_page("wedge", timeout=20)
        wait_for(lambda: "It is paused" in watched.status()["reason"], 10, "the pause to show")
        assert watched.status()["state"] == "wedged"


def flood(watched):
    for number in range(70):
        http.post(f"{watched.url}/v1/responses/{number}/cancel")
        http.post(f"{watched.url}{UPDATE}_{number}")
        http.post(watched.url + RESUME, json={"tags": [f"tag-{number}"]})


def kill_and_start(watched):
    watched.successors[-1].kill()
    watched.process.kill()
    watched.process.wait()
    wait_for(lambda: not watched.listens(), what="the watchdog's end")
    watched.start()


def test_released_memory_is_remembered_for_as_long_as_the_engine_lives():
    def stays_paused():
        assert watched.wait_state("busy", 10)["reason_code"] == "paused"
        polls = len(engine.calls("/v1/loads"))
        wait_for(lambda: len(engine.calls("/v1/loads")) >= polls + 2, what="two more looks")
        probes = engine.canaries() + engine.integrity_probes()
        assert not [probe for probe in probes if probe["memory_released"]]

    with Simulator() as engine, watching(engine) as watched:
        engine.set(maintenance_delay=1)
        hang_up_on(watched.url + RELEASE, {}, when=lambda: engine.calls(RELEASE))
        wait_for(lambda: engine.state()["released"], what="the release")
        engine.set(maintenance_delay=0)
        for step in flood, type(watched).upgrade, kill_and_start:
            step(watched)
            stays_paused()
        assert (watched.pager.pages(), watched.restarted) == ([], False)
        watched.stop()
        engine.restart()
        watched.start()
        watched.wait_state("healthy", 10)
