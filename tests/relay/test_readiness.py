"""`/readyz` on the admin listener and `/health` through the relay give one answer."""

import pytest

from support.clients import CHAT, HELLO, http
from support.product import Product
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.slow

LONG_STREAM = HELLO | {"stream": True, "simulate": {"loop": " a1 b2", "loops": 200, "delay": 0.2}}


@pytest.mark.parametrize("control", ["restart", "drain"])
def test_both_routes_fail_while_a_healthy_engine_finishes_its_requests(control):
    def answers():
        ready = product.request("GET", "/readyz").status_code
        return ready, http.get(product.url + "/health").status_code, product.status()["ready"]

    with Simulator() as engine, Product(engine.url, "--restart-command", "true") as product:
        product.wait_state("healthy")
        with http.stream("POST", product.url + CHAT, json=LONG_STREAM):
            wait_for(lambda: product.status()["reason_code"] == "progress")
            assert answers() == (200, 200, True)
            product.post(f"/api/{control}").raise_for_status()
            wait_for(lambda: http.get(product.url + "/health").status_code == 503)
            assert answers() == (503, 503, False)
            assert product.status()["state"] == "healthy"


def test_a_drained_relay_closes_the_connection_so_that_the_retry_is_routed_anew():
    with Simulator() as engine, Product(engine.url) as product:
        product.wait_state("healthy")
        assert http.post(product.url + CHAT, json=HELLO).headers.get("connection") != "close"
        product.post("/api/drain").raise_for_status()
        refused = http.post(product.url + CHAT, json=HELLO)
    assert (refused.status_code, refused.headers.get("connection")) == (503, "close")
