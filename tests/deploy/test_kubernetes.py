"""The chart and the manual's manifests, and restarting by deleting a pod, on a real API server."""

import json
from importlib.metadata import version

import pytest
import yaml

from sglang_watchdog.recovery.settings import RestartSettings
from sglang_watchdog.service.config.sources import load_config
from sglang_watchdog.service.doctor import check_restart
from support.cluster import CHART, NAMESPACE, REAL_CRDS, Cluster, manual_manifests, render
from support.kubelet import group_pods
from support.product import Product
from support.shared import ROOT
from support.simulator import Simulator
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.tools

EXAMPLES = sorted(path.stem for path in CHART.glob("examples/*.yaml"))
TLS = {"secret": "certificate", "serverName": "watchdog.test"}
EVERYTHING = {
    "model": {"cache": {"hostPath": {"path": "/cache"}}},
    "watchdog": {
        "tls": TLS,
        "tokenSecret": "ours",
        "env": [{"name": "OTEL_SERVICE_NAME", "value": "sglang"}],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "state": {"persistent": False},
    },
    "engine": {
        "pod": {"hostNetwork": True, "nodeSelector": {"gpu": "h200"}},
        "podLabels": {"team": "serving"},
        "podAnnotations": {"note": "one"},
        "volumes": [{"name": "extra", "emptyDir": {}}],
        "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
        "resources": {"limits": {"memory": "900Gi"}},
    },
    "prefill": {"hosts": 2},
    "decode": {"hosts": 4, "replicas": 2},
    "router": {"replicas": 2},
}


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    ports = [free_port() for _ in range(3)]
    with Cluster(tmp_path_factory.mktemp("cluster"), "127.0.0.1", ports) as cluster:
        yield cluster


@pytest.fixture
def cluster(api_server):
    yield api_server
    api_server.clear()


def pod_of(workload):
    spec = workload["spec"]
    return (spec.get("template") or spec["leaderWorkerTemplate"]["leaderTemplate"])["spec"]


def container_of(workload):
    [container] = pod_of(workload)["containers"]
    return container


def settings_of(objects, role, folder):
    """As the watchdog reads them."""
    text = objects["ConfigMap/sglang-watchdog-settings"]["data"][f"{role}.yaml"]
    (folder / "settings.yaml").write_text(text)
    return load_config(folder / "settings.yaml")


@pytest.mark.parametrize(
    ("example", "values"),
    [
        *((example, {}) for example in EXAMPLES),
        ("pair", EVERYTHING),
        ("leader-worker-set", {"router": {"enabled": True}}),
    ],
    ids=[*EXAMPLES, "everything", "groups-behind-a-router"],
)
def test_the_api_server_accepts_the_chart_and_its_pods(cluster, example, values):
    objects = render(example, **values).values()
    groups = [each for each in objects if each["kind"] == "LeaderWorkerSet"]
    pods = [pod for group in groups for pod in group_pods(group)]
    created = cluster.create(*objects, *pods, dry_run=True)
    assert len(created.splitlines()) == len(objects) + len(pods)


@pytest.mark.skipif(not REAL_CRDS, reason="KUBERNETES_CRDS names no folder of real definitions")
@pytest.mark.parametrize("kind", ["LeaderWorkerSet", "RoleBasedGroup", "ServingRuntime"])
def test_a_platforms_own_schema_accepts_what_the_manual_shows(cluster, kind):
    shown = manual_manifests()[kind]
    assert "created" in cluster.create(shown, dry_run=True)
    misspelt = json.loads(json.dumps(shown).replace("initContainers", "initContainer"))
    with pytest.raises(AssertionError, match="unknown field"):
        cluster.create(misspelt, dry_run=True)


@pytest.mark.parametrize(
    ("example", "values", "named"),
    [
        ("engine", {"engines": {}}, "engines"),
        ("pair", {"engine": {"args": None}}, "args"),
        ("pair", {"router": {"pod": None}}, "pod"),
        ("engine", {"engine": {"replica": 2}}, "replica"),
        ("engine", {"engine": {"hosts": 0}}, "hosts"),
        ("engine", {"engine": {"args": ["--port=8000"]}}, "args"),
        ("engine", {"engine": {"pod": {"containers": []}}}, "containers"),
        ("engine", {"watchdog": {"image": ""}}, "image"),
        ("engine", {"watchdog": {"settings": {"admin_token": "x"}}}, "admin_token"),
        ("engine", {"watchdog": {"tls": {"secret": "certificate"}}}, "serverName"),
        ("engine", {"model": {"volume": None}}, "volume"),
        ("engine", {"prefill": {}, "router": {"enabled": True}}, "decode"),
        ("engine", {"decode": {}, "router": {"enabled": True}}, "prefill"),
        ("pair", {"router": {"enabled": False}}, "enabled"),
        ("pair", {"engine": {"replicas": 2}}, "replicas"),
        ("pair", {"decode": {"gpu": {"count": 2}}}, "gpu"),
    ],
)
def test_the_schema_refuses_typos_and_impossible_values(example, values, named):
    with pytest.raises(AssertionError, match=rf"(?s)schema.*\b{named}\b"):
        render(example, **values)


def test_the_chart_has_the_products_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("sglang-watchdog")


def test_the_rules_and_dashboards_are_the_shipped_ones_and_are_selected():
    objects = render("engine")
    rules, monitor = (
        objects["PrometheusRule/sglang-watchdog"],
        objects["PodMonitor/sglang-watchdog"],
    )
    assert rules["spec"] == yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())
    for each in rules, monitor:
        assert each["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    maps = [each for each in objects.values() if "grafana_dashboard" in each["metadata"]["labels"]]
    shipped = [path.read_text() for path in ROOT.glob("dashboards/*.json")]
    assert sorted(text for each in maps for text in each["data"].values()) == sorted(shipped)


@pytest.mark.parametrize(("replicas", "fallback"), [(1, None), (2, "http://sglang:80")])
def test_only_a_sole_replica_gets_traffic_while_unready(tmp_path, replicas, fallback):
    objects = render("engine", engine={"replicas": replicas})
    assert objects["Service/sglang"]["spec"]["publishNotReadyAddresses"] == (replicas == 1)
    assert settings_of(objects, "engine", tmp_path).engines[0].fallback == fallback


def test_a_half_of_a_pair_overrides_the_engines_values(tmp_path):
    decode = {
        "args": ["--tp-size=8"],
        "gpus": {"count": 8},
        "rdma": {"count": 0},
        "settings": {"mode": "observe"},
    }
    common = {"mode": "repair", "captures": {"max_rows": 5_000_000}}
    objects = render("pair", decode=decode, watchdog={"settings": common})
    first, second = (
        container_of(objects[f"StatefulSet/sglang-{r}"]) for r in ("prefill", "decode")
    )
    assert first["resources"] == {"limits": {"nvidia.com/gpu": 4, "rdma/hca": 1}}
    assert first["securityContext"]["capabilities"]["add"] == ["SYS_PTRACE", "IPC_LOCK"]
    assert second["resources"] == {"limits": {"nvidia.com/gpu": 8}}
    assert second["args"][-2:] == [first["args"][-1], "--tp-size=8"]
    read = [settings_of(objects, role, tmp_path) for role in ("router", "prefill", "decode")]
    assert [each.mode for each in read] == ["repair", "repair", "observe"]
    assert [each.relay.hold_requests for each in read] == [None, False, False]
    assert {each.captures.max_rows for each in read} == {5_000_000}


def test_tls_reaches_the_monitor():
    monitor = render("engine", watchdog={"tls": TLS})["PodMonitor/sglang-watchdog"]
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    assert (endpoint["scheme"], endpoint["tlsConfig"]["serverName"]) == ("https", "watchdog.test")


def test_an_upgrade_keeps_the_token_and_new_settings_replace_no_pod(cluster):
    def installed(**values):
        cluster.install("engine", **values)
        token = cluster.get("secret/sglang-watchdog-token")["data"]["token"]
        return hash(token), cluster.get("statefulset/sglang")["metadata"]["generation"]

    assert installed() == installed(watchdog={"settings": {"mode": "repair"}})
    assert "Secret/sglang-watchdog-token" not in render("engine", watchdog={"tokenSecret": "ours"})


def test_only_the_router_has_a_token_and_it_may_only_list_and_watch_pods():
    objects = render("pair")
    sets = {name: pod_of(each) for name, each in objects.items() if name.startswith("StatefulSet")}
    with_token = [name for name, pod in sets.items() if pod["automountServiceAccountToken"]]
    assert with_token == ["StatefulSet/sglang-router"]
    [rule] = objects["Role/sglang-router"]["rules"]
    assert (rule["resources"], rule["verbs"]) == (["pods"], ["list", "watch"])


@pytest.mark.parametrize(("allowed", "note"), [(1, "drain evicts it"), (0, "drain waits")])
def test_the_notes_say_what_a_drain_will_do(cluster, allowed, note):
    assert note in cluster.install("engine", disruptionBudget={"maxUnavailable": allowed})
    assert cluster.get("poddisruptionbudget/sglang")["spec"]["maxUnavailable"] == allowed


def account(cluster, name, verbs):
    """Settings for a watchdog that may do this to the pod sglang-0."""
    cluster.kubectl("create", "serviceaccount", name)
    limits = f"--verb={verbs}", "--resource=pods", "--resource-name=sglang-0"
    cluster.kubectl("create", "role", name, *limits)
    bound = f"--role={name}", f"--serviceaccount={NAMESPACE}:{name}"
    cluster.kubectl("create", "rolebinding", name, *bound)
    folder = cluster.folder / name
    folder.mkdir()
    (folder / "token").write_text(cluster.kubectl("create", "token", name))
    (folder / "namespace").write_text(NAMESPACE)
    (folder / "ca.crt").write_bytes((cluster.folder / "ca.crt").read_bytes())
    return {
        "method": "delete_pod",
        "pod": "sglang-0",
        "api_server": cluster.url,
        "service_account_dir": str(folder),
    }


def pod_id(cluster):
    return cluster.api.get("/pods/sglang-0").json()["metadata"].get("uid")


async def test_too_little_rbac_is_found_without_acting(cluster):
    cluster.install("engine")
    before = wait_for(lambda: pod_id(cluster))
    weak, enough = [
        await check_restart(RestartSettings(kubernetes=account(cluster, name, verbs)))
        for name, verbs in (("reader", "get"), ("checked", "get,delete"))
    ]
    assert weak.level == "error" and "403" in weak.summary and "Role" in weak.fix
    assert enough.level == "ok" and pod_id(cluster) == before


def test_get_and_delete_are_enough_to_replace_a_wedged_pod(cluster):
    cluster.install("engine")
    before = wait_for(lambda: pod_id(cluster))
    config = {"restart": {"kubernetes": account(cluster, "deleter", "get,delete")}}
    with (
        Simulator() as engine,
        Product(
            engine.url, "--wedged-after", "1s", "--restart-after", "1s", config=config
        ) as product,
    ):
        product.wait_state("healthy")
        engine.wedge()
        wait_for(lambda: pod_id(cluster) != before)
        wait_for(lambda: "deleted the pod sglang-0" in product.incidents()[0]["action"])
