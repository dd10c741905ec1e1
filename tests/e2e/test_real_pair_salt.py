"""A fresh salt on a real prefill/decode pair, with and without a relay: `pytest -m engine`."""

import json

import pytest

from support.product import Product, cli
from support.real_engine import ENGINE_TEST, START_LIMIT, real_pair
from support.real_router import RealRouter
from support.waiting import free_port

pytestmark = ENGINE_TEST


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with real_pair(tmp_path_factory.mktemp("pair"), "--enable-cache-report") as parts:
        yield parts


@pytest.fixture(scope="module")
def relayed(pair):
    """The layout of config/systemd-pair.yaml. It gives the watchdog and the clients' URL."""
    outer, inner = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    router = RealRouter.before_pair(
        f"http://{inner}",
        pair["decode"].url,
        bootstrap_port=pair["router"].port + 3,
        check_every=60,
    )
    engines = [
        {"name": "router", "role": "router", "upstream": router.url, "listen": outer},
        {"name": "prefill", "role": "prefill", "upstream": pair["prefill"].url, "listen": inner},
        {"name": "decode", "role": "decode", "upstream": pair["decode"].url},
    ]
    config = {"engines": engines, "relay": {"hold_requests": True}}
    with Product(None, "--mode", "repair", config=config) as product:
        product.wait_state("healthy", START_LIMIT, "prefill")
        with router:
            product.wait_state("healthy", START_LIMIT, "router")
            yield product, f"http://{outer}"


def findings(*arguments):
    checks = json.loads(cli("doctor", *arguments, "--json", timeout=START_LIMIT).stdout)["checks"]
    return [check for check in checks if check["name"] in ("engine", "cache_salt")]


def replayed_bypass(url):
    arguments = ["--upstream", url, "--concurrency", "1", "-n", "3", "--max-tokens", "2"]
    found = json.loads(cli("replay", *arguments, "--json", timeout=START_LIMIT).stdout)
    [bypass] = [each["bypass"] for each in found["conditions"] if not each["cache"]]
    return bypass


def test_without_a_relay_the_salt_is_lost_and_both_commands_say_so(pair):
    url = pair["router"].url
    assert replayed_bypass(url) == "contradicted"
    salt = findings("--upstream", url)[-1]
    assert salt["level"] == "warning" and "relay" in salt["fix"]


def test_a_relay_before_the_prefill_server_restores_the_salt(relayed):
    product, url = relayed
    assert replayed_bypass(url) == "confirmed"
    router, salt, *_ = findings("--config", product.config_file)
    assert "from prefill (version" in router["summary"]
    assert (salt["name"], salt["level"]) == ("cache_salt", "ok")
    running = findings("--admin", f"127.0.0.1:{product.admin_port}")
    assert [each["level"] for each in running if each["name"] == "cache_salt"] == ["ok"]
    assert product.incidents() == []
