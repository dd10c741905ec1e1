"""Real Prometheus and real Alertmanager, against the product and the simulator."""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from sglang_watchdog.paging.settings import PagingSettings
from sglang_watchdog.paging.test_page import try_receivers
from support.clients import CHAT, WITH_TOOLS, http
from support.product import Product
from support.receiver import Receiver
from support.shared import ROOT
from support.simulator import Simulator
from support.tools import program, server
from support.waiting import free_port, wait_for

pytestmark = [pytest.mark.tools, pytest.mark.timeout(400)]


def targets():
    """Each panel's title, query and legend. A panel that hides its zeros is asked for them too."""
    for path in sorted(ROOT.glob("dashboards/*.json")):
        board = json.loads(path.read_text())
        for note in board["annotations"]["list"]:
            yield note["name"], note["expr"], note["titleFormat"]
        for panel in board["panels"]:
            for target in panel.get("targets", ()):
                yield panel["title"], target["expr"].removesuffix(" > 0"), target["legendFormat"]


def ask(prometheus, query):
    variables = {
        "engine": "sglang",
        "instance": ".+",
        "__rate_interval": "5m",
        "__range": "5m",
        "__interval": "15s",
        "__from": "-1",
    }
    query = re.sub(r"\$(\w+)", lambda name: variables[name[1]], query)
    answer = http.get(f"http://{prometheus}/api/v1/query", params={"query": query})
    return answer.raise_for_status().json()["data"]["result"]


def prometheus_server(folder, address, products, **more):
    scraped = [f"127.0.0.1:{product.admin_port}" for product in products]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "deploy/prometheus/rules.yml")],
        "scrape_configs": [
            {"job_name": "sglang-watchdog", "static_configs": [{"targets": scraped}]}
        ],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config | more))
    return server(
        program("prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/p",
        f"--web.listen-address={address}",
    )


def alerts(receiver, status):
    """Each alert's name, and whether the watchdog sent it (True) or Prometheus did (False)."""
    found = (
        alert for body in receiver.bodies() for alert in body["alerts"] if alert["status"] == status
    )
    return {(alert["labels"]["alertname"], "incident" in alert["labels"]) for alert in found}


def send_traffic(product, count):
    def ask(number):
        http.post(
            product.url + CHAT, json=WITH_TOOLS | {"stream": number % 2 == 0}
        ).raise_for_status()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(count)))


def test_a_wedge_and_a_spike_page_and_resolve_by_both_routes_and_every_panel_has_data(tmp_path):
    engine, prometheus, manager = (
        Simulator(),
        f"127.0.0.1:{free_port()}",
        f"127.0.0.1:{free_port()}",
    )
    config = {
        "spikes": {"window": "10s", "resolve_after": "1s"},
        "paging": {"receivers": [{"type": "alertmanager", "url": f"http://{manager}"}]},
    }
    flags = ("--mode", "repair", "--wedged-after", "2s", "--restart-after", "6s")
    with (
        Receiver() as receiver,
        Product(None, *flags, config=config, command=engine.command) as product,
    ):
        route = {
            "receiver": "hook",
            "group_by": ["..."],
            "group_wait": "0s",
            "group_interval": "1s",
        }
        (tmp_path / "manager.yml").write_text(
            yaml.safe_dump(
                {
                    "route": route,
                    "receivers": [{"name": "hook", "webhook_configs": [{"url": receiver.url}]}],
                }
            )
        )
        alerting = {"alertmanagers": [{"static_configs": [{"targets": [manager]}]}]}
        with (
            server(
                program("prometheus-alertmanager", "alertmanager"),
                f"--config.file={tmp_path}/manager.yml",
                f"--storage.path={tmp_path}/a",
                f"--web.listen-address={manager}",
                "--cluster.listen-address=",
            ),
            prometheus_server(tmp_path, prometheus, [product], alerting=alerting),
        ):
            product.wait_state("healthy")
            time.sleep(2)
            wait_for(lambda: ask(prometheus, "sglang_watchdog_build_info"), 60)
            engine.set(bad_share=0.15, mix={"leak": 2, "decay": 1}, token_delay=0.002)
            send_traffic(product, 200)
            engine.wedge()
            expected = {
                (name, direct)
                for name in ("SGLangEngineWedged", "SGLangLeakSpike")
                for direct in (True, False)
            }
            wait_for(lambda: alerts(receiver, "firing") == expected, 60, "the pages")
            product.wait_metric("restarts_total", 1, 60, outcome="recovered")
            send_traffic(product, 700)
            wait_for(lambda: alerts(receiver, "resolved") == expected, 200, "the resolves")
            results = [(title, ask(prometheus, query)) for title, query, _ in targets()]
    assert len(results) > 40
    assert [title for title, found in results if not found] == ["Worse than its siblings"]


def test_two_replicas_with_default_names_stay_apart_in_every_panel_and_rule(tmp_path):
    prometheus = f"127.0.0.1:{free_port()}"
    counts = {"Engines serving": 2, "Engines out": 0, "Open incidents": 1}
    counts |= {"Recovery paused": 0, "Watchdogs unreachable": 0}

    def seen(query):
        with contextlib.suppress(httpx.HTTPError):
            return ask(prometheus, query)
        return []

    with (
        Simulator() as leaking,
        Simulator() as healthy,
        Product(leaking.url) as bad,
        Product(healthy.url) as good,
        prometheus_server(tmp_path, prometheus, [bad, good]),
    ):
        worse, better = (f"127.0.0.1:{product.admin_port}" for product in (bad, good))
        leaking.set(bad_share=0.25, mix={"leak": 1}, token_delay=0.001)
        healthy.set(token_delay=0.001)
        wait_for(lambda: len(seen('sglang_watchdog_engine_info{model!=""}')) == 2, 60)
        send_traffic(bad, 200)
        send_traffic(good, 200)
        wait_for(lambda: len(seen("ALERTS")) == 2, 60, "the alerts")
        raised = http.get(f"http://{prometheus}/api/v1/alerts").json()["data"]["alerts"]
        results = [(title, ask(prometheus, query), legend) for title, query, legend in targets()]
    assert {(each["labels"]["alertname"], each["labels"]["instance"]) for each in raised} == {
        ("SGLangLeakSpike", worse),
        ("SGLangReplicaWorseThanSiblings", worse),
    }
    # These show only the replica that has something to show.
    expected = {"Worst bad share": {worse}, "Causes": {worse}}
    for title, found, legend in results:
        if title in counts:
            assert [float(each["value"][1]) for each in found] == [counts[title]], title
        else:
            instances = {each["metric"].get("instance") for each in found}
            assert instances == expected.get(title, {worse, better}), title
            assert "{{instance}}" in legend, title
    shares = next(found for title, found, _ in results if title == "Bad-response rate")
    share = {each["metric"]["instance"]: float(each["value"][1]) for each in shares}
    assert share[worse] > 0.1 and share[better] == 0


async def test_the_shipped_route_gives_each_replica_its_own_notification(tmp_path):
    manager = f"127.0.0.1:{free_port()}"
    with server(
        program("prometheus-alertmanager", "alertmanager"),
        f"--config.file={ROOT}/deploy/compose/alertmanager.yml",
        f"--storage.path={tmp_path}",
        f"--web.listen-address={manager}",
        "--cluster.listen-address=",
    ):

        def groups():
            with contextlib.suppress(httpx.TransportError):
                return http.get(f"http://{manager}/api/v2/alerts/groups").json()

        wait_for(lambda: groups() == [])
        receivers = [{"type": "alertmanager", "url": f"http://{manager}"}]
        for host in ("gpu-1", "gpu-2"):
            settings = PagingSettings(receivers=receivers, labels={"instance": host})
            assert await try_receivers(settings, "sglang") == {"alertmanager": None}
        wait_for(lambda: sum(len(group["alerts"]) for group in groups()) == 2)
        assert len(groups()) == 2
