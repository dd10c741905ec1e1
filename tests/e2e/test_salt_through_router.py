"""With a relay on each side of SGLang's real router, a fresh salt reaches the engine."""

import json

import pytest

from support.clients import CHAT, WITH_TOOLS, http
from support.product import Product, cli
from support.real_router import NEEDS_ROUTER, RealRouter
from support.simulator import Simulator
from support.waiting import free_port

pytestmark = [pytest.mark.slow, NEEDS_ROUTER]


@pytest.fixture(scope="module")
def deployment():
    """The router's relay repairs. The engine's is a watchdog of its own, which only observes."""
    with Simulator() as engine, Product(engine.url) as inner:
        inner.wait_state("healthy")
        with RealRouter.before_replicas(inner.url, check_every=60) as started:
            router = started.url
            listen = f"127.0.0.1:{free_port()}"
            engines = [{"name": "router", "role": "router", "upstream": router, "listen": listen}]
            with Product(None, "--mode", "repair", config={"engines": engines}) as outer:
                outer.wait_state("healthy")
                yield engine, inner, router, outer, f"http://{listen}"


def test_a_retry_bypasses_the_cache_and_is_counted(deployment):
    engine, _, _, outer, url = deployment
    engine.reset()
    http.post(url + CHAT, json=WITH_TOOLS).raise_for_status()
    engine.script("broken_call", {"content": "Fine."})
    answer = http.post(url + CHAT, json=WITH_TOOLS).json()
    assert answer["choices"][0]["message"]["content"] == "Fine."
    *_, first, retry = engine.requests()
    assert first["cached_tokens"] and "cache_salt" not in first["body"]
    assert not retry["cached_tokens"] and retry["body"]["cache_salt"]
    assert outer.wait_metric("retry_cache_bypasses_total", 1, bypass="confirmed") == 1


def test_replay_finds_the_cache_and_opens_no_incident(deployment, own_state_home, monkeypatch):
    engine, inner, router, _, _ = deployment
    monkeypatch.setenv("XDG_STATE_HOME", own_state_home)  # As the user who runs the watchdogs.
    engine.reset()
    engine.set(bad_share=1, only_cached=True)
    done = cli("replay", "--upstream", router, "--concurrency", "1", "-n", "30", "--json")
    found = json.loads(done.stdout)
    assert (found["sentence"], found["warnings"]) == (
        "Only with the cache: suspect the KV cache.",
        [],
    )
    assert inner.status()["quality"]["bad"] < 5 and inner.incidents() == []


def test_doctor_sees_the_salt_arrive(deployment):
    engine, _, router, _, _ = deployment
    engine.reset()
    checks = json.loads(cli("doctor", "--upstream", router, "--json").stdout)["checks"]
    assert [check["level"] for check in checks if check["name"] == "cache_salt"] == ["ok"]
