"""Who may use an admin listener that is not on loopback. The requests are made in this process."""

import re

import httpx
import pytest

from sglang_watchdog.service.app import App
from sglang_watchdog.service.config.sources import load_config

FAR, NEAR = ("192.0.2.7", "http://gpu-1:30081"), ("127.0.0.1", "http://127.0.0.1:30081")
OPEN = {"/metrics", "/livez", "/livez/engine", "/livez/engine/x", "/readyz", "/readyz/x"}
STATIC = {"/", "/runbook", "/static/x"}


class Listener:
    def __init__(self, state_dir, token):
        flags = {"upstream": "http://127.0.0.1:1", "admin": ":30081", "admin_token": token}
        self.app = App(load_config(None, flags), state_dir, ())
        self.admin, self.key = self.app.admin(None), self.app.incidents.held_requests.key
        self.admin.get("/added/later")(lambda: "secret")
        self.admin.mount("/mounted", self.admin.router)

    async def ask(self, path, token=None, method="GET", caller=FAR, **headers):
        transport = httpx.ASGITransport(self.admin, client=(caller[0], 50000))
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        async with httpx.AsyncClient(transport=transport, base_url=caller[1]) as client:
            return await client.request(method, path, headers=headers)


@pytest.fixture
async def listener(tmp_path, request):
    made = Listener(tmp_path, request.param)
    yield made
    for engine in made.app.engines.values():
        await engine.monitor.client.close()


def routes_of(router):
    for route in router.routes:
        if included := getattr(route, "original_router", None):
            prefix = route.include_context.prefix
            yield from ((method, prefix + path) for method, path in routes_of(included))
        else:
            path = re.sub(r"\{\w+\}", "x", route.path)
            yield from ((method, path) for method in getattr(route, "methods", ["GET"]))


@pytest.mark.parametrize(
    ("listener", "given", "status"),
    [("the-token", None, 401), ("the-token", "wrong", 401), (None, None, 403), (None, "any", 403)],
    indirect=["listener"],
)
async def test_only_metrics_probes_and_static_files_are_open(listener, given, status):
    routes = {*routes_of(listener.admin), ("GET", "/mounted/api/status"), ("GET", "/livezx")}
    assert {("POST", "/api/restart"), ("GET", "/api/incidents/x/affected")} < routes
    answers = [(path, await listener.ask(path, given, method)) for method, path in routes]
    assert {path for path, answer in answers if answer.status_code != status} == OPEN | STATIC


@pytest.mark.parametrize("listener", ["the-token"], indirect=True)
async def test_a_token_is_needed_on_its_own_host_too_and_the_key_is_no_token(listener):
    assert (await listener.ask("/api/status", "the-token")).is_success
    assert (await listener.ask("/api/status", caller=NEAR)).status_code == 401
    assert "it is missing" in (await listener.ask("/api/status", listener.key)).text
    assert "not in memory" in (await listener.ask("/api/captures/x/request", listener.key)).text


@pytest.mark.parametrize("listener", [None], indirect=True)
async def test_without_a_token_its_own_host_reads_and_the_key_steers(listener):
    assert "set admin_token" in (await listener.ask("/api/status")).text
    assert (await listener.ask("/api/status", caller=NEAR)).is_success
    assert (await listener.ask("/api/status", caller=NEAR, host="rebound.test")).status_code == 403
    assert (await listener.ask("/api/status", host="localhost")).status_code == 403
    assert (await listener.ask("/api/pause", None, "POST", NEAR)).status_code == 403
    assert (await listener.ask("/api/pause", listener.key, "POST", NEAR)).is_success
