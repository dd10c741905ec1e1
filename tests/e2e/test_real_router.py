"""What SGLang's real router lets through, and what the forensic commands make of that."""

import asyncio
import json
import re
from contextlib import ExitStack

import pytest

from sglang_watchdog.engine.client import EngineClient
from sglang_watchdog.engine.roles import Role
from sglang_watchdog.forensics.identity import identify
from sglang_watchdog.store.reader import Store
from sglang_watchdog.wire.cache_salt import SALT_HEADER
from sglang_watchdog.wire.marks import REPLAY_HEADER
from support.clients import CHAT, WITH_TOOLS, http
from support.product import Product, cli
from support.raw_engine import RawEngine, reply
from support.real_router import NEEDS_ROUTER, RealRouter
from support.simulator import Simulator
from support.waiting import free_port, wait_for

pytestmark = [pytest.mark.slow, NEEDS_ROUTER]

REQUESTS = {
    CHAT: {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/completions": {"prompt": "Hello"},
    "/generate": {"text": "Hello"},
    "/v1/responses": {"input": "Hello"},
}
KEPT = {SALT_HEADER.decode(), REPLAY_HEADER.decode()}


async def role_of(url):
    client = EngineClient(url, None)
    try:
        return (await identify(client, Role.REGULAR)).role
    finally:
        await client.close()


@pytest.mark.parametrize("paired", [False, True], ids=["regular", "prefill and decode"])
def test_the_router_keeps_our_headers_but_the_salt_only_on_completions(paired):
    def answer(seen):
        document = {"model_path": "m", "served_model_name": "m", "is_generation": True}
        document["disaggregation_mode"] = "prefill" if paired else "null"
        yield reply(json.dumps(document).encode(), b"Content-Type: application/json")

    with ExitStack() as stack:
        engines = [stack.enter_context(RawEngine()) for _ in range(1 + paired)]
        for engine in engines:
            engine.answer = answer
        before = RealRouter.before_pair if paired else RealRouter.before_replicas
        router = stack.enter_context(before(*(engine.url for engine in engines))).url
        assert asyncio.run(role_of(router)) == "router"
        headers = dict.fromkeys((*KEPT, "x-watchdog-replay"), "1")
        for path, request in REQUESTS.items():
            body = request | {"model": "m", "cache_salt": "mine"}
            status = http.post(router + path, json=body, headers=headers).status_code
            if paired and path == "/v1/responses":
                assert status == 501
                continue
            for engine in engines:
                [seen] = [each for each in engine.seen if path.encode() in each.line]
                arrived = {name for name in headers if name in str(seen.headers).lower()}
                assert arrived == KEPT
                assert ("cache_salt" in json.loads(seen.body)) == (path == "/v1/completions")


@pytest.fixture(scope="module")
def routed():
    with Simulator() as engine, RealRouter.before_replicas(engine.url, check_every=60) as router:
        yield engine, router.url


def test_replay_and_doctor_say_that_the_router_drops_the_salt(routed):
    _, router = routed
    replayed = cli("replay", "--upstream", router, "--concurrency", "1", "-n", "5").stdout
    # The order is shuffled, and whichever request comes first finds the cache empty.
    assert re.search("not bypassed: [45] of 5 salted requests", replayed)
    checks = json.loads(cli("doctor", "--upstream", router, "--json").stdout)["checks"]
    fixes = {check["name"]: check["fix"] for check in checks if check["level"] == "warning"}
    assert "relay" in fixes["cache_salt"] and "role: router" in fixes["engine"]


def test_a_flag_that_changes_behind_the_router_is_seen_through_it(routed):
    def latest():
        with Store.open(product.state_dir) as store:
            return store.epoch_at("router").behind["main"].arguments, store.counts()

    (engine, router), listen = routed, f"127.0.0.1:{free_port()}"
    engines = [{"name": "router", "role": "router", "upstream": router, "listen": listen}]
    engines.append({"name": "main", "upstream": engine.url})
    with Product(None, config={"engines": engines}) as product:
        wait_for(lambda: latest()[0])
        http.post(f"http://{listen}{CHAT}", json=WITH_TOOLS).raise_for_status()
        wait_for(lambda: latest()[1])
        doctor = cli("doctor", "--config", product.config_file, "--json").stdout
        assert "from main (version 0.5.23)" in doctor
        engine.stop()
        product.wait_state("down", name="main")
        engine.command += ["--server-info", '{"disable_overlap_schedule": true}']
        engine.start()
        wait_for(lambda: latest()[0]["disable_overlap_schedule"])
        change = json.loads(product.cli("compare", "--json").stdout)["epochs"][-1]["change"]
        assert change == "main.disable_overlap_schedule: false → true"
