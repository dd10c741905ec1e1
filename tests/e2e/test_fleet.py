"""A router's watchdog and its engines' watchdogs: the real router before simulators."""

import json
import signal
import time

import psutil
import pytest

from support.clients import HELLO, http, tool
from support.fleet import TOKEN, Fleet
from support.real_router import NEEDS_ROUTER
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, NEEDS_ROUTER]

TOGETHER = {"groups": [["prefill", "decode"]], "down_grace": 0}
WITH_TOOLS = HELLO | {"tools": [tool("bash", command="string")]}
PAIR = {"p-0": "prefill", "d-0": "decode"}


def test_a_hang_of_decode_costs_no_request_pages_once_and_restarts_the_pair():
    with Fleet(recovery=TOGETHER) as fleet:
        fleet.start("--faults", '{"token_delay": 0.1}', **PAIR)
        judged = fleet.watchdogs["d-0"].metric("responses_total")
        begun = fleet.ask(HELLO | {"stream": True})
        wait_for(lambda: fleet.router.status()["relay"]["in_flight"])
        time.sleep(0.4)
        fleet.engines["d-0"].wedge()
        fleet.engines["p-0"].wedge("queue")  # A real one keeps a request until decode takes it.
        answers = [fleet.ask(HELLO | {"stream": stream}) for stream in (True, False) * 3]
        wait_for(lambda: fleet.members()["d-0"] == "wedged")
        answers += [fleet.ask() for _ in range(3)]
        assert [answer.result().status_code for answer in answers] == [200] * 9
        assert all("[DONE]" in answer.result().text for answer in answers[:6:2])
        assert '"finish_reason":"stop"' in begun.result().text.replace(" ", "")
        assert fleet.router.metric("stream_continuations_total", outcome="continued") == 1
        fleet.pager.wait_for_page("wedge", "resolved")
        fleet.wait_for_members(dict.fromkeys(PAIR, "healthy"))
        assert fleet.paged() == [("d-0", "wedge")]
        assert fleet.restarts() == {"p-0": 1, "d-0": 1}
        assert "Restarting p-0, together with d-0" in fleet.watchdogs["p-0"].log()
        # The router's watchdog has judged each answer, and decode's none of them again.
        assert fleet.router.metric("responses_total") >= 9
        assert fleet.watchdogs["d-0"].metric("responses_total") == judged


def test_a_restart_by_hand_pages_nobody_and_a_paused_partner_stays():
    with Fleet(recovery=TOGETHER) as fleet:
        fleet.start(**PAIR)
        fleet.control("d-0", "pause").raise_for_status()
        fleet.control("p-0", "restart").raise_for_status()
        answers = [fleet.ask() for _ in range(4)]
        assert [answer.result().status_code for answer in answers] == [200] * 4
        fleet.wait_for_members(dict.fromkeys(PAIR, "healthy"))
        assert (fleet.restarts(), fleet.paged()) == ({"p-0": 1}, [])


def test_an_added_replica_is_watched_and_covers_and_no_healthy_engine_restarts():
    with Fleet(recovery=TOGETHER) as fleet:
        fleet.start(**PAIR)
        added = fleet.add("d-1", "decode")
        fleet.register(added.url, "decode")
        fleet.wait_for_members(dict.fromkeys([*PAIR, "d-1"], "healthy"))
        assert fleet.router.metric("members", role="decode", state="healthy") == 2
        added.wedge()
        fleet.pager.wait_for_page("wedge")
        assert fleet.router.request("GET", "/readyz").status_code == 200
        answers = [fleet.ask() for _ in range(6)]
        assert [answer.result().status_code for answer in answers] == [200] * 6
        fleet.pager.wait_for_page("wedge", "resolved")
        assert (fleet.restarts(), fleet.paged()) == ({"d-1": 1}, [("d-1", "wedge")])
        fleet.unregister(added.url)
        fleet.wait_for_members(dict.fromkeys(PAIR, "healthy"))


@pytest.mark.parametrize("fate", ["frozen", "replaced"])
def test_a_watchdog_that_cannot_be_reached_is_paged_by_the_router_and_restarts_nothing(fate):
    with Fleet(recovery=TOGETHER) as fleet:
        fleet.start(**PAIR)
        serving = psutil.Process(fleet.watchdogs["d-0"].pid)
        if fate == "frozen":
            serving.send_signal(signal.SIGSTOP)
            fleet.callback(serving.send_signal, signal.SIGCONT)
        else:
            fleet.watchdogs["d-0"].kill()
            fleet.unregister(fleet.engines["d-0"].url)
        page = fleet.pager.wait_for_page("wedge")
        assert "d-0 is down: Its watchdog cannot be reached" in page["summary"]
        answers = [fleet.ask() for _ in range(3)]
        wait_for(lambda: fleet.held() == 3, 30, "the requests to be held")
        assert http.get(f"{fleet.router.url}/health").is_success  # No kubelet ends the wait.
        fleet.control("router", "upgrade").raise_for_status()
        time.sleep(5)
        assert fleet.members()["d-0"] == "down" and not any(each.done() for each in answers)
        if fate == "frozen":
            serving.send_signal(signal.SIGCONT)
        else:
            fleet.register(fleet.add("d-1", "decode").url, "decode")
        assert [answer.result().status_code for answer in answers] == [200] * 3
        fleet.pager.wait_for_page("wedge", "resolved")
        assert (fleet.restarts(), fleet.paged()) == ({}, [("router", "wedge")])
        fleet.wait_for_members({"p-0": "healthy", "d-0" if fate == "frozen" else "d-1": "healthy"})


def test_engines_without_a_watchdog_or_the_token_are_named_and_get_no_secret():
    with Fleet() as fleet, Simulator() as bare, Receiver() as stranger:
        fleet.start(a="regular")
        other = fleet.add("b", "regular", admin_token="another-token")
        for url in (bare.url, other.url, stranger.url):
            fleet.register(url, "regular")
        wait_for(lambda: fleet.router.metric("members_unwatched") >= 2)
        wait_for(lambda: "another admin_token" in " ".join(fleet.router.status()["notes"]))
        wait_for(lambda: "has no watchdog" in " ".join(fleet.router.status()["notes"]))
        assert fleet.watchdogs["b"].status()["routers"] == []
        asked = wait_for(lambda: [r for r in stranger.requests if r.path == "/watchdog/report"])
        assert TOKEN not in repr(asked)
        # What a stranger has overheard is answered, and changes nothing.
        assert http.post(f"{other.url}/watchdog/report", content=asked[0].body).status_code == 403


def test_a_stale_cache_of_a_pair_is_audited_and_found_at_the_router_which_names_prefill():
    integrity = {"interval": "100ms", "token_floor": 10_000_000}
    with Fleet(integrity=integrity) as fleet:
        fleet.start("--tokenize", **PAIR)

        def is_audited():
            content = f"At {time.time()}. " + "Some words to fill the cache. " * 30
            fleet.ask(HELLO | {"messages": [{"role": "user", "content": content}]}).result()
            return fleet.router.metric("audits_total")

        wait_for(is_audited)
        for name, watchdog in fleet.watchdogs.items():
            found = watchdog.cli("doctor", "--json", env={"SGLANG_WATCHDOG_ADMIN_TOKEN": TOKEN})
            levels = {each["name"]: each["level"] for each in json.loads(found.stdout)["checks"]}
            assert (levels["engine"], levels["fleet"], levels["cache_probes"]) == ("ok",) * 3, name
        for engine in fleet.engines.values():
            engine.set(stale_share=0.5)
        page = fleet.pager.wait_for_page("corruption")
        assert "Engine p-0, behind router, reads wrong data" in page["summary"]
        time.sleep(2)
        assert fleet.paged() == [("router", "corruption")]


def test_a_spike_of_one_replica_is_paged_by_its_own_watchdog_alone():
    with Fleet(integrity={"enabled": False}) as fleet:
        fleet.start(a="regular", b="regular")
        fleet.engines["b"].set(bad_share=1)
        for _ in range(30):
            fleet.ask(WITH_TOOLS).result()
        wait_for(lambda: fleet.router.status()["quality"]["spiking"])
        fleet.pager.wait_for_page("leak_spike")
        time.sleep(7)
        assert fleet.paged() == [("b", "leak_spike")]


def test_a_decode_server_that_fails_requests_is_paged_by_its_own_watchdog_alone():
    with Fleet(integrity={"enabled": False}) as fleet:
        fleet.start(**PAIR)
        fleet.engines["d-0"].set(abort_share=0.5)

        def both_see_it():
            fleet.ask(HELLO | {"stream": True}).result()
            return fleet.router.status()["degradation"] and fleet.pager.pages("degraded")

        wait_for(both_see_it, 90)
        time.sleep(7)
        assert fleet.paged() == [("d-0", "degraded")]


def test_a_replica_whose_host_dies_is_paged_and_its_requests_go_to_the_other():
    with Fleet(integrity={"enabled": False}) as fleet:
        fleet.start(a="regular", b="regular")
        serving = psutil.Process(fleet.watchdogs["b"].pid)
        serving.send_signal(signal.SIGSTOP)
        fleet.callback(serving.send_signal, signal.SIGCONT)
        answers = [fleet.ask(HELLO | {"stream": stream}) for stream in (True, True, False, False)]
        page = fleet.pager.wait_for_page("degraded")
        assert "The watchdog of b cannot be reached" in page["summary"]
        assert [answer.result().status_code for answer in answers] == [200] * 4
        assert fleet.router.metric("lost_requests_total") == 2
        serving.send_signal(signal.SIGCONT)
        fleet.pager.wait_for_page("degraded", "resolved")
        assert (fleet.restarts(), fleet.paged()) == ({}, [("router", "degraded")])


def test_a_rolling_update_of_the_only_decode_server_finishes_its_streams_and_holds_the_rest():
    with Fleet(integrity={"enabled": False}, health={"canary_interval": "1s"}) as fleet:
        fleet.start(**PAIR)
        old = fleet.engines["d-0"]
        old.script({"content": "abcdefghij" * 4, "piece": 1, "delay": 0.2}, match="slowly")
        slowly = {"stream": True, "messages": [{"role": "user", "content": "slowly"}]}
        begun = fleet.ask(HELLO | slowly)
        wait_for(lambda: fleet.router.status()["relay"]["in_flight"])
        time.sleep(0.5)
        fleet.unregister(old.url)  # As service discovery does once the pod is told to end.
        fleet.watchdogs["d-0"].process.terminate()
        later = [fleet.ask() for _ in range(3)]
        assert "[DONE]" in begun.result().text and "error" not in begun.result().text
        wait_for(lambda: fleet.held() == 3, 30, "the requests to be held")
        time.sleep(10)  # Without a known outage, they would have been given up by now.
        fleet.register(fleet.add("d-1", "decode").url, "decode")
        assert [answer.result().status_code for answer in later] == [200] * 3
        assert fleet.restarts() == {}
