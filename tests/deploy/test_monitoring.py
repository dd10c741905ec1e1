"""Real Prometheus and real Alertmanager, against the product and the simulator."""

import contextlib
import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx
import pytest
import yaml

from sglang_watchdog.paging.settings import PagingSettings
from sglang_watchdog.paging.test_page import try_receivers
from support.clients import CHAT, HELLO, WITH_TOOLS, http
from support.fleet import Fleet
from support.product import Product
from support.real_router import NEEDS_ROUTER
from support.receiver import Receiver
from support.shared import ROOT
from support.simulator import Simulator
from support.tools import program, server
from support.upgrading import Stream
from support.waiting import free_port, wait_for

pytestmark = [pytest.mark.tools, pytest.mark.timeout(400)]

BOARDS = [json.loads(path.read_text()) for path in sorted(ROOT.glob("dashboards/*.json"))]
VARIABLES = {
    "engine": ".+",
    "instance": ".+",
    "__rate_interval": "1m",
    "__range": "10m",
    "__interval": "5s",
    "__from": "-1",
}
SLOW = {"content": "An answer that the wedge cuts in two. " * 20, "delay": 0.02}
OF_ROUTERS = {"Engines behind each router", "Unwatched engines"}


class Target(NamedTuple):
    title: str
    query: str
    legend: str
    instant: bool
    links: list


def targets():
    for board in BOARDS:
        for note in board["annotations"]["list"]:
            yield Target(note["name"], note["expr"], note["titleFormat"], False, [])
        for panel in board["panels"]:
            for each in panel.get("targets", ()):
                links = [link["url"] for link in panel["fieldConfig"]["defaults"].get("links", ())]
                yield Target(
                    panel["title"], each["expr"], each["legendFormat"], each["instant"], links
                )


def filled(query, **chosen):
    return re.sub(r"\$(\w+)", lambda name: (VARIABLES | chosen)[name[1]], query)


def api(prometheus, path, **params):
    answer = http.get(f"http://{prometheus}/api/v1/{path}", params=params)
    assert answer.is_success, answer.text
    return answer.json()["data"]


def ask(prometheus, query):
    """It gives nothing until Prometheus is ready."""
    with contextlib.suppress(httpx.TransportError):
        if http.get(f"http://{prometheus}/-/ready").is_success:
            return api(prometheus, "query", query=filled(query))["result"]
    return []


def value(prometheus, query):
    found = ask(prometheus, query)
    return float(found[0]["value"][1]) if len(found) == 1 else math.nan


def shown(prometheus, title):
    return value(prometheus, next(each.query for each in targets() if each.title == title))


def empty_panels(prometheus):
    """Asks each query as Grafana would. It gives the panels of which a query shows no number."""
    now, empty = time.time(), set()
    for target in targets():
        query = filled(target.query)
        if target.instant:
            found = api(prometheus, "query", query=query)["result"]
        else:
            span = {"start": now - 600, "end": now, "step": 1}
            found = api(prometheus, "query_range", query=query, **span)["result"]
        points = [point for each in found for point in each.get("values") or [each["value"]]]
        if not any(math.isfinite(float(number)) for _, number in points):
            empty.add(target.title)
        named = set(re.findall(r"{{(\w+)}}", target.legend)) - {"namespace"}
        named.update(re.findall(r"__field\.labels\.(\w+)", " ".join(target.links)))
        for each in found:
            assert named <= each["metric"].keys(), target.title
    rules = [rule for group in api(prometheus, "rules")["groups"] for rule in group["rules"]]
    assert [rule["name"] for rule in rules if rule["health"] != "ok"] == []
    return empty


def choices(prometheus, name, **chosen):
    """What a variable offers, which is the same on every dashboard."""
    variables = (each for board in BOARDS for each in board["templating"]["list"])
    [query] = {each["query"] for each in variables if each["name"] == name}
    series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
    return api(prometheus, f"label/{label}/values", **{"match[]": filled(series, **chosen)})


def test_every_link_leads_to_a_dashboard_and_carries_the_choices():
    [variables] = {json.dumps(board["templating"]) for board in BOARDS}
    for board in BOARDS:
        [link] = board["links"]
        assert link["tags"] == board["tags"] == BOARDS[0]["tags"]
        assert link["includeVars"] and link["keepTime"] and "placement" not in link
    urls = {url for target in targets() for url in target.links}
    assert {urlsplit(url).path for url in urls} < {f"/d/{board['uid']}" for board in BOARDS}
    named = {name for url in urls for name in re.findall(r"var-(\w+)=", url)}
    assert named and named < {each["name"] for each in json.loads(variables)["list"]}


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


def alerts_so_far(prometheus):
    """Pending ones too, but for the one that Prometheus has before its first scrape."""
    found = ask(prometheus, 'last_over_time(ALERTS{instance!=""}[10m])')
    return {(each["metric"]["alertname"], each["metric"].get("engine")) for each in found}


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
            wait_for(lambda: ask(prometheus, "service:sglang_watchdog_turns:rate2m"), 60)
            assert math.isnan(shown(prometheus, "Usable after repair"))  # There was no turn.
            engine.set(bad_share=0.15, mix={"leak": 2, "decay": 1}, token_delay=0.002)
            send_traffic(product, 200)
            stream = Stream(product.url, HELLO | {"simulate": SLOW}).begun()
            engine.wedge()
            expected = {
                (name, direct)
                for name in ("SGLangEngineWedged", "SGLangLeakSpike")
                for direct in (True, False)
            }
            wait_for(lambda: alerts(receiver, "firing") == expected, 60, "the pages")
            product.wait_metric("restarts_total", 1, 60, outcome="recovered")
            assert stream.text() == SLOW["content"]
            send_traffic(product, 700)
            wait_for(lambda: alerts(receiver, "resolved") == expected, 200, "the resolves")
            # It has no sibling, fallback or router, and never over 16 requests at once.
            assert empty_panels(prometheus) == OF_ROUTERS | {
                "Worse than its siblings",
                "Requests moved to the fallback",
                "Bad rate against concurrency",
            }
            assert shown(prometheus, "Bad rate against concurrency") >= 0
            before, after = (shown(prometheus, f"Usable {w} repair") for w in ("before", "after"))
            assert before < after <= 1 and before < 0.99


@NEEDS_ROUTER
def test_a_pair_in_three_targets_has_one_alert_and_counts_each_turn_once(tmp_path):
    prometheus, serving = f"127.0.0.1:{free_port()}", "service:sglang_watchdog_serving"
    with Fleet(recovery={"groups": [["prefill", "decode"]]}) as fleet:
        fleet.start(p="prefill", d="decode")
        fleet.enter_context(prometheus_server(tmp_path, prometheus, fleet.watchdogs.values()))
        wait_for(lambda: value(prometheus, serving) == 1, 60, "one service")
        turns = "sum(sglang_watchdog_turns_total)"
        # Prometheus may not have scraped the router yet.
        earlier = sum(each.metric("turns_total") for each in fleet.watchdogs.values())
        fleet.engines["d"].wedge()
        answers = [fleet.ask() for _ in range(6)]
        wait_for(lambda: value(prometheus, serving) == 0, 60, "the outage")
        assert [answer.result().status_code for answer in answers] == [200] * 6
        wait_for(lambda: value(prometheus, serving) == 1, 60, "the service")
        wait_for(lambda: value(prometheus, turns) == earlier + 6, 30, "the turns")
        wait_for(lambda: shown(prometheus, "Usable after repair") == 1, 30, "the share")
        assert alerts_so_far(prometheus) == {("SGLangEngineWedged", "d")}
        # The time without service is summed in steps of 15 s, and none may have passed yet.
        wanted = {*OF_ROUTERS, "Time without service", "Burn rate"}
        wait_for(lambda: not empty_panels(prometheus) & wanted, 60, f"figures in {wanted}")
        assert choices(prometheus, "engine") == ["d", "p", "router"]
        decode = f"127.0.0.1:{fleet.watchdogs['d'].admin_port}"
        assert choices(prometheus, "instance", engine="d") == [decode]


def test_two_replicas_with_default_names_stay_apart_in_every_panel_and_rule(tmp_path):
    prometheus = f"127.0.0.1:{free_port()}"
    counts = {"Engines serving": 2, "Engines out": 0, "Open incidents": 1}
    counts |= {"Recovery paused": 0, "Watchdogs unreachable": 0}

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
        wait_for(lambda: len(ask(prometheus, 'sglang_watchdog_engine_info{model!=""}')) == 2, 60)
        send_traffic(bad, 200)
        send_traffic(good, 200)
        wait_for(lambda: len(ask(prometheus, "ALERTS")) == 2, 60, "the alerts")
        raised = http.get(f"http://{prometheus}/api/v1/alerts").json()["data"]["alerts"]
        # A panel that hides its zeros is asked for them too.
        results = [
            (each.title, ask(prometheus, each.query.removesuffix(" > 0")), each.legend)
            for each in targets()
            if each.title not in OF_ROUTERS and "{{model}}" not in each.legend
        ]
        assert "Worse than its siblings" not in empty_panels(prometheus)
        assert choices(prometheus, "instance") == sorted([worse, better])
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
