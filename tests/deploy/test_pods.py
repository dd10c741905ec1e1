"""The chart's pods and the copied watchdog, run in namespaces by tests/support/kubelet.py."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from http.server import ThreadingHTTPServer

import pytest
import trustme

from support.clients import CHAT
from support.cluster import Cluster, manual_manifests
from support.kubelet import (
    BUNDLE_HOME,
    NODE_ADDRESS,
    Kubelet,
    build_bundle,
    group_pods,
    own_network,
)
from support.real_engine import HOME, MODEL, SCRIPTS, START_LIMIT, reserved_engine
from support.real_router import NEEDS_ROUTER, ROUTER, VENV
from support.receiver import Receiver
from support.releases import RELEASES
from support.shared import ROOT
from support.waiting import in_background, wait_for

pytestmark = [
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can make the namespaces"),
    pytest.mark.timeout(400),
]

WATCHDOG = f"{BUNDLE_HOME}/bin/sglang-watchdog"
SERVED = "deepseek-ai/DeepSeek-V4-Flash"
PAIR = "sglang-router-0", "sglang-prefill-0", "sglang-decode-0"
QUICK = {"health": {"wedged_after": "4s"}, "recovery": {"restart_after": "6s"}}
SIMULATED = {
    "sglang.launch_server": [sys.executable, ROOT / "tests/support/pod_engine.py"],
    "sglang_router.launch_router": ROUTER,
}


class NodeReceiver(Receiver):
    """On the bridge, where the pods can reach it."""

    def __init__(self):
        super().__init__()
        self._server.server_close()
        self._server = ThreadingHTTPServer((NODE_ADDRESS, 0), self._server.RequestHandlerClass)
        self._server.receiver = self
        self.url = f"http://{NODE_ADDRESS}:{self._server.server_port}"

    def incidents(self):
        return {(page["engine"], page["kind"], page["id"]) for page in self.pages()}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    yield build_bundle(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bundle):
    """It takes the bundle so that the bundle is built while packages can still be fetched."""
    folder = tmp_path_factory.mktemp("cluster")
    with own_network(), Cluster(folder, NODE_ADDRESS, (6443, 2379, 2380)) as cluster:
        yield cluster


@pytest.fixture
def node(cluster, bundle, tmp_path):
    needed = [VENV] if VENV.exists() else []
    with Kubelet(cluster, tmp_path, bundle, SIMULATED, needed) as node:
        yield node


@pytest.fixture
def pager(cluster):
    with NodeReceiver() as pager:
        yield pager


def ask(node, url, stream=False, model=SERVED, timeout=120):
    """Raises unless a whole answer comes."""
    messages = [{"role": "user", "content": "Count from one to fifty."}]
    request = {"model": model, "messages": messages, "max_tokens": 24, "stream": stream}
    answer = node.http.post(url + CHAT, json=request, timeout=timeout)
    assert answer.status_code == 200, answer.text
    if not stream:
        return answer.json()["choices"][0]["message"]["content"]
    *events, last = [line[5:].strip() for line in answer.text.splitlines() if line[:5] == "data:"]
    assert last == "[DONE]" and not any("error" in json.loads(each) for each in events), answer.text
    choices = [choice for each in events for choice in json.loads(each)["choices"]]
    assert any(choice["finish_reason"] for choice in choices)
    return "".join(choice["delta"].get("content") or "" for choice in choices)


@contextlib.contextmanager
def traffic(node, url, clients=4, **options):
    """Half of the clients stream. Each gets one more answer at the end, and none may fail."""
    answers = [[] for _ in range(clients)]

    def client(number):
        def send(stop):
            while not stop.wait(0.1):
                answers[number].append(ask(node, url, stream=bool(number % 2), **options))
            answers[number].append(ask(node, url, **options))

        return send

    with in_background(*map(client, range(clients))):
        wait_for(lambda: all(answers), options.get("timeout", 60), "the first answers")
        yield
    assert all(map(all, answers))
    print(f"{sum(map(len, answers))} requests were answered")


def engine_pid(node, pod):
    answer = node.http.get(f"{pod.url}/simulator/state")
    return answer.is_success and answer.json()["pid"]


def members(router):
    return {each["name"]: each["state"] for each in router.status().get("members", ())}


def wait_for_members(router, *names, timeout=60):
    expected = dict.fromkeys(names, "healthy")
    wait_for(lambda: members(router) == expected, timeout, f"the router to watch {names}")
    wait_for(lambda: router.status()["state"] == "healthy", timeout, "the router to serve")


@pytest.mark.tools
def test_the_copy_needs_nothing_from_the_image_and_leaves_nothing_to_the_engine(bundle, tmp_path):
    """The root has no other file but a Python package and libraries that would break it."""
    for name in "dev", "proc", "tmp", "theirs", BUNDLE_HOME[1:]:
        (tmp_path / name).mkdir(parents=True)
    for name in "json.py", "libc.so.6", "libssl.so.3", "libstdc++.so.6":
        (tmp_path / "theirs" / name).write_text("broken " * 200)
    mounts = f"mount --bind {bundle} .{BUNDLE_HOME} && mount --rbind /dev dev"
    inside = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc=proc", "sh", "-c"]
    inside += [f'ip link set lo up && {mounts} && exec env -i "$@"', "sh"]
    theirs = dict.fromkeys(("PYTHONHOME", "PYTHONPATH"), "/theirs") | {"LC_ALL": "C", "HOME": "/"}
    # chroot itself must still find this machine's libraries, and /theirs exists only inside.
    theirs["LD_LIBRARY_PATH"] = "/theirs"
    inside += [*(f"{name}={value}" for name, value in theirs.items()), shutil.which("chroot"), "."]

    def output(*command):
        done = subprocess.run([*inside, *command], cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    code, said = output(WATCHDOG, "demo", "--once")
    assert code == 0, said
    engine = (
        "import grpc, json, opentelemetry.sdk.trace, os, re2, signal, time;"
        "open('/seen', 'w').write(json.dumps(dict(os.environ)));"
        "os.kill(1, signal.SIGTERM); time.sleep(60)"
    )
    _, said = output(WATCHDOG, "run", "--take-port", "--", f"{BUNDLE_HOME}/python", "-c", engine)
    assert (tmp_path / "seen").exists(), said
    assert json.loads((tmp_path / "seen").read_text()) == theirs | {"PYTHONUNBUFFERED": "1"}


@pytest.mark.tools
def test_one_engine_keeps_the_state_of_the_kustomize_tree_and_holds_requests(node, pager):
    old = shutil.copytree(RELEASES / "d88eeb5/state", node.claim("state-sglang-0"))
    (old / "recovery.json").unlink()  # It holds a pause.
    for path in old, *old.rglob("*"):
        os.chown(path, 10001, 10001)
        path.chmod(0o700)
    settings = QUICK | {"webhook": pager.url, "captures": {"max_age": "36500d"}}
    node.cluster.install("engine", watchdog={"settings": settings})
    [pod] = node.ready("sglang-0")
    stored = pod.execute(WATCHDOG, "captures").stdout
    assert all(path.stem in stored for path in RELEASES.glob("d88eeb5/state/captures/*"))
    with traffic(node, pod.url):
        node.http.post(f"{pod.url}/simulator/faults", json={"wedge": "engine"}).raise_for_status()
        wait_for(lambda: not pod.is_ready, 60, "the pod to be unready")
        assert node.endpoints("sglang") == [pod.url]
        node.ready("sglang-0")
    assert node.kills == []


@pytest.mark.tools
@NEEDS_ROUTER
def test_a_hang_of_decode_costs_no_request_and_gives_one_page(node, pager):
    node.cluster.install("pair", watchdog={"settings": QUICK | {"webhook": pager.url}})
    router, prefill, decode = node.ready(*PAIR)
    wait_for_members(router, *PAIR[1:])
    [url], before = node.endpoints("sglang"), engine_pid(node, prefill)
    with traffic(node, url):
        node.http.post(
            f"{decode.url}/simulator/faults", json={"wedge": "engine"}
        ).raise_for_status()
        pager.wait_for_page("wedge", "resolved", 120)
        wait_for(lambda: engine_pid(node, prefill) not in (before, False), 30, "a new prefill")
        wait_for_members(router, *PAIR[1:])
    assert [each[:2] for each in pager.incidents()] == [("sglang-decode-0", "wedge")]
    assert node.kills == []


@pytest.mark.tools
@NEEDS_ROUTER
def test_a_decode_replica_comes_and_goes_without_a_restart(node, pager):
    def scale(replicas):
        watchdog = {"settings": {"webhook": pager.url}}
        node.cluster.install("pair", watchdog=watchdog, decode={"replicas": replicas})

    def engines():
        return [engine_pid(node, pod) for pod in pods[1:]]

    scale(1)
    pods = node.ready(*PAIR)
    wait_for_members(router := pods[0], *PAIR[1:])
    before = engines()
    with traffic(node, router.url):
        scale(2)
        [added] = node.ready("sglang-decode-1")
        wait_for_members(router, *PAIR[1:], added.name)
        assert added.name in router.status()["engines_behind"]
        scale(1)
        wait_for(lambda: node.cluster.api.get(f"/pods/{added.name}").is_error, 90, "its end")
        wait_for_members(router, *PAIR[1:])
    assert (node.ready(*PAIR), engines()) == (pods, before)
    assert pager.pages() == []


@pytest.mark.tools
@NEEDS_ROUTER
def test_the_router_finds_only_the_head_of_a_half_that_spans_hosts(node):
    node.cluster.install("pair", engine={"args": []}, decode={"hosts": 2})
    node.cluster.create(*group_pods(node.cluster.get("leaderworkerset/sglang-decode")))
    router, *_ = pods = node.ready(*PAIR, "sglang-decode-0-1")
    wait_for_members(router, *PAIR[1:])
    assert ask(node, router.url, model="simulated")
    for pod in pods:
        done = pod.execute(WATCHDOG, "doctor")
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.tools
def test_a_groups_pods_join_over_tls_and_restart_together(node, pager, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("watchdog.test")
    files = {"ca.crt": authority.cert_pem, "tls.key": issued.private_key_pem}
    files["tls.crt"] = issued.cert_chain_pems[0]
    secret = {"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls"}
    data = {name: pem.bytes().decode() for name, pem in files.items()}
    node.cluster.create(secret | {"metadata": {"name": "certificate"}, "stringData": data})
    tls = {"secret": "certificate", "serverName": "watchdog.test"}
    watchdog = {"tls": tls, "settings": QUICK | {"webhook": pager.url}}
    node.cluster.install("leader-worker-set", watchdog=watchdog)
    node.cluster.create(*group_pods(node.cluster.get("leaderworkerset/sglang-engine")))
    head, worker = node.ready("sglang-engine-0", "sglang-engine-0-1")
    assert node.endpoints("sglang") == [head.url]
    for pod in head, worker:
        assert node.http.get(f"https://{pod.address}:30081/metrics").status_code == 200
    with traffic(node, head.url, model="simulated"):
        worker.process("sglang::scheduler_TP1").send_signal(signal.SIGSTOP)
        pager.wait_for_page("wedge", "resolved", 120)
    assert len(pager.incidents()) == 1 and node.kills == []
    assert worker.name in json.dumps(pager.pages())


@pytest.mark.tools
def test_the_manuals_group_serves(node):
    token = "--from-literal=SGLANG_WATCHDOG_ADMIN_TOKEN=a-token-for-this-test"
    node.cluster.kubectl("create", "secret", "generic", "watchdog", token)
    node.cluster.create(*group_pods(manual_manifests()["LeaderWorkerSet"]))
    head, worker = node.ready("sglang-0", "sglang-0-1")
    for pod in head, worker:
        wait_for(lambda pod=pod: pod.execute(WATCHDOG, "status").returncode == 0, 90, pod.name)
    assert ask(node, head.url, model="simulated")


@pytest.mark.engine
@pytest.mark.timeout(0)
@NEEDS_ROUTER
def test_a_hang_of_real_decode_costs_no_request_and_gives_one_page(
    cluster, bundle, tmp_path, pager
):
    """Install SGLang first, since nothing can be fetched from inside the namespace."""
    own_address = {
        "name": "ENGINE_ADDRESS",
        "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}},
    }
    flags = "--tp=1 --sleep-on-idle --disable-overlap-schedule"
    values = {
        "model": {"path": str(HOME / "model")},
        "watchdog": {"settings": {"webhook": pager.url}},
        "engine": {
            "args": [*flags.split(), "--disaggregation-transfer-backend=mooncake_tcp"],
            "env": [own_address, {"name": "ENGINE_HOME", "value": str(HOME)}],
        },
        "decode": {
            "args": ["--disaggregation-decode-retraction-backup=cpu_tensor"],
            "env": [{"name": "SGLANG_CPU_OMP_THREADS_BIND", "value": "1|1"}],
        },
    }
    modules = SIMULATED | {"sglang.launch_server": [SCRIPTS / "run-sglang-cpu"]}
    with reserved_engine(), Kubelet(cluster, tmp_path, bundle, modules, [HOME, VENV]) as node:
        cluster.install("pair", **values)
        router, prefill, decode = node.ready(*PAIR, timeout=START_LIMIT)
        wait_for_members(router, *PAIR[1:], timeout=START_LIMIT)
        old_prefill = prefill.process("sglang::scheduler")
        with traffic(node, router.url, clients=2, model=MODEL, timeout=START_LIMIT):
            decode.process("sglang::scheduler").send_signal(signal.SIGSTOP)
            frozen_at = time.monotonic()
            pager.wait_for_page("wedge", "firing", START_LIMIT)
            print(f"paged after {time.monotonic() - frozen_at:.1f} s")
            pager.wait_for_page("wedge", "resolved", START_LIMIT)
            wait_for_members(router, *PAIR[1:], timeout=START_LIMIT)
            print(f"both halves served after {time.monotonic() - frozen_at:.1f} s")
            wait_for(lambda: not router.status()["relay"]["held"], START_LIMIT, "the release")
            print(f"no request was held after {time.monotonic() - frozen_at:.1f} s")
        assert not old_prefill.is_running()
        assert [each[:2] for each in pager.incidents()] == [("sglang-decode-0", "wedge")]
        assert node.kills == []
