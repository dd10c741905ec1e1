"""`doctor` on a watchdog that is running."""

import json

import pytest

from support.product import Product, cli
from support.real_router import NEEDS_ROUTER, RealRouter
from support.simulator import Simulator
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow


def test_a_watchdog_under_run_is_examined_with_its_own_settings():
    engine, hook = Simulator(), f"http://127.0.0.1:{free_port()}/secret-path"
    config = {"admin_token": "secret-token"}
    with Product(None, "--webhook", hook, config=config, command=engine.command) as product:
        product.wait_state("healthy")
        command = ("doctor", "--admin", f"127.0.0.1:{product.admin_port}")
        assert "set SGLANG_WATCHDOG_ADMIN_TOKEN" in cli(*command).stderr
        done = cli(*command, env={"SGLANG_WATCHDOG_ADMIN_TOKEN": "secret-token"})
        lines = done.stdout.splitlines()
        assert done.returncode == 0 and len(lines) == len(set(lines))
        assert "Restart: the engine is the watchdog's own child." in done.stdout
        assert "Pages go to webhook" in done.stdout and "The cache is probed" in done.stdout
        assert "secret" not in done.stdout and "`run`" not in done.stdout
        assert "is no watchdog's admin" in cli("doctor", "--admin", engine.url).stderr
        assert wait_for(lambda: product.status()["evidence"]["versions"])["Kernel"]


def test_a_finding_of_several_engines_is_printed_once():
    with Simulator() as first, Simulator() as second:
        engines = [{"name": "a", "upstream": first.url}, {"name": "b", "upstream": second.url}]
        with Product(None, config={"engines": engines, "integrity": {"enabled": False}}) as product:
            text = product.cli("doctor").stdout
            checks = json.loads(product.cli("doctor", "--json").stdout)["checks"]
    assert text.count("A real tool call arrived") == text.count("The cache is not probed") == 1
    assert "a, b: A real tool call arrived" in text
    assert [check["engine"] for check in checks if check["name"] == "restart"] == ["a", "b"]


@NEEDS_ROUTER
def test_a_pair_behind_its_router_gets_no_warning():
    """Unlike SGLang's, a simulated decode server has its own prefix cache, so it needs a relay."""
    outer, inner, third = (f"127.0.0.1:{free_port()}" for _ in range(3))
    prefill, decode = (Simulator("--disaggregation-mode", role) for role in ("prefill", "decode"))
    router = RealRouter.before_pair(f"http://{inner}", f"http://{third}", check_every=60)
    engines = [
        {"name": "router", "role": "router", "upstream": router.url, "listen": outer},
        {"name": "prefill", "role": "prefill", "upstream": prefill.url, "listen": inner},
        {"name": "decode", "role": "decode", "upstream": decode.url, "listen": third},
    ]
    restart = {"restart": {"command": "true"}}
    config = {"engines": [engine | restart for engine in engines]}
    with prefill, decode, Product(None, config=config) as product:
        product.wait_state("healthy", name="prefill")
        with router:
            product.wait_state("healthy", name="router")
            lines = product.cli("doctor").stdout.splitlines()
    assert len(lines) == len(set(lines))
    [warning] = [line for line in lines if line.startswith(("warning", "error"))]
    assert "No receiver" in warning
