"""An outage is one incident, until what had failed is seen to work."""

import pytest

from support.clients import CHAT, HELLO, http
from support.simulator import Simulator
from support.waiting import in_background, wait_for
from support.watching import KEY, WITH_KEY, hang_up_on, watching

pytestmark = pytest.mark.slow


def test_a_wedged_rank_is_one_incident_through_a_restart_and_an_upgrade_of_the_watchdog():
    def stall():
        return watched.wait_state("wedged", 20)["stalled_for"]

    with Simulator("--dp-size", "4") as engine, watching(engine, restart_after=600) as watched:
        engine.wedge("rank", 2)
        watched.pager.wait_for_page("wedge")
        for replace in lambda: (watched.stop(), watched.start()), watched.upgrade:
            before = stall()
            wait_for(lambda: stall() > before + 3, what="a longer stall")  # noqa: B023
            replace()
            http.post(watched.url + CHAT, json=HELLO | {"routed_dp_rank": 0}).raise_for_status()
            assert stall() > before + 2
        assert [page["status"] for page in watched.pager.pages()] == ["firing"]
        engine.heal()
        watched.pager.wait_for_page("wedge", "resolved")
        assert len(watched.incidents()) == 1


def test_a_wedge_that_only_requests_can_show_does_not_end_when_their_clients_leave():
    """Without the key and without metrics, the watchdog has no way to ask."""
    request = HELLO | {"stream": True, "simulate": {"content": "word " * 900, "delay": 0.02}}
    with (
        Simulator("--api-key", KEY, "--no-metrics") as engine,
        watching(engine, restart_after=600) as watched,
    ):
        with http.stream("POST", watched.url + CHAT, json=request, headers=WITH_KEY):
            engine.wedge()
            watched.pager.wait_for_page("wedge")
        watched.wait_state("healthy")
        assert watched.get("/api/status")["open_incidents"] == 1
        engine.heal()
        http.post(watched.url + CHAT, json=HELLO, headers=WITH_KEY).raise_for_status()
        watched.pager.wait_for_page("wedge", "resolved")


@pytest.mark.parametrize("wedge", ["queue", "output"])
def test_a_steady_wedge_is_one_incident_while_clients_come_and_go(engine, wedge):
    def come_and_go(stop):
        while not stop.wait(0.7):
            hang_up_on(watched.url + CHAT, HELLO | {"stream": True}, after=0.5)
            hang_up_on(watched.url + "/update_weights_from_disk", {}, after=0.1)

    with watching(engine, restart_after=600) as watched, in_background(come_and_go):
        engine.wedge(wedge)
        watched.wait_metric("seconds_without_progress", 7)
        assert [page["status"] for page in watched.pager.pages()] == ["firing"]
