"""The manifests, and restarting by deleting the pod, against a real API server."""

import json
import subprocess

import pytest
import trustme
import yaml

from sglang_watchdog.recovery.settings import RestartSettings
from sglang_watchdog.service.doctor import check_restart
from support.product import Product
from support.shared import ROOT
from support.simulator import Simulator
from support.tools import output_of, program, server
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.tools


def definition(kind):
    """Define a kind of the Prometheus Operator. It has no schema, so its fields are unchecked."""
    plural, schema = (
        f"{kind.lower()}s",
        {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
    )
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    spec = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [version],
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": spec,
    }


class Cluster:
    def __init__(self, folder, port):
        self.folder, self.url = folder, f"https://127.0.0.1:{port}"
        self.command = [
            program("kubectl"),
            f"--server={self.url}",
            "--token=root-token",
            "--namespace=sglang",
        ]
        self.command += [
            f"--certificate-authority={folder}/ca.crt",
            f"--cache-dir={folder}/cache",
            "--kubeconfig=/dev/null",
        ]

    def kubectl(self, *words, text=None):
        return output_of(*self.command, *words, input=text)

    def account(self, name):
        """Settings for a watchdog that runs under this service account."""
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        (folder / "token").write_text(self.kubectl("create", "token", name))
        (folder / "namespace").write_text("sglang")
        (folder / "ca.crt").write_bytes((self.folder / "ca.crt").read_bytes())
        return {
            "method": "delete_pod",
            "pod": "sglang-0",
            "api_server": self.url,
            "service_account_dir": str(folder),
        }

    def accept(self, *components):
        """What the API server would store for the base with these components, by kind."""
        overlay = {
            "resources": ["deploy/kubernetes/base"],
            "components": [f"deploy/kubernetes/components/{name}" for name in components],
        }
        folder = self.folder / "-".join(("with", *components))
        folder.mkdir(exist_ok=True)
        (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
        if not (folder / "deploy").exists():
            (folder / "deploy").symlink_to(ROOT / "deploy")
        options = ["--namespace=default", "--dry-run=server", "--validate=strict", "--output=json"]
        stored = json.loads(self.kubectl("apply", *options, "--kustomize", folder))
        return {item["kind"]: item for item in stored["items"]}

    def add_pod(self):
        """No controller runs here, so the StatefulSet's own template is made a pod by hand."""
        owner = json.loads(self.kubectl("get", "statefulset", "sglang", "-o", "json"))
        reference = {
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "name": "sglang",
            "uid": owner["metadata"]["uid"],
            "controller": True,
        }
        spec = owner["spec"]["template"]["spec"]
        spec["volumes"].append({"name": "state", "emptyDir": {}})
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "sglang-0", "ownerReferences": [reference]},
            "spec": spec,
        }
        self.kubectl("apply", "-f", "-", text=json.dumps(pod))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("cluster"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        folder / "tls.pem"
    )
    (folder / "tokens").write_text("root-token,root,0,system:masters\n")
    port, etcd, peers = (
        free_port(),
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
    )
    storage = (
        f"--data-dir={folder}/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} "
        f"--listen-peer-urls={peers} --unsafe-no-fsync"
    )
    flags = (
        f"--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        f"--secure-port={port} "
        "--endpoint-reconciler-type=none --authorization-mode=RBAC "
        f"--token-auth-file={folder}/tokens "
        f"--tls-cert-file={folder}/tls.pem --tls-private-key-file={folder}/tls.pem "
        f"--service-account-key-file={folder}/tls.pem "
        f"--service-account-signing-key-file={folder}/tls.pem "
        "--service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24"
    )
    found = Cluster(folder, port)
    with (
        server(program("etcd"), *storage.split()),
        server(program("kube-apiserver"), *flags.split()),
    ):
        wait_for(
            lambda: (
                subprocess.run(
                    [*found.command, "get", "--raw=/readyz"], capture_output=True
                ).returncode
                == 0
            ),
            120,
        )
        found.kubectl(
            "apply",
            "-f",
            "-",
            text=yaml.safe_dump_all(map(definition, ("PodMonitor", "PrometheusRule"))),
        )
        found.kubectl("wait", "--for=condition=established", "crd", "--all")
        found.kubectl("apply", "--validate=strict", "-k", ROOT / "deploy/kubernetes")
        (folder / "overlay").mkdir()
        (folder / "overlay/deploy").symlink_to(ROOT / "deploy")
        overlay = {
            "namespace": "sglang",
            "resources": ["deploy/kubernetes/base"],
            "components": ["deploy/kubernetes/components/delete-pod"],
        }
        (folder / "overlay/kustomization.yaml").write_text(yaml.safe_dump(overlay))
        found.kubectl(
            "apply",
            "--validate=strict",
            "-f",
            "-",
            text=output_of(program("kubectl"), "kustomize", folder / "overlay"),
        )
        yield found


def test_the_manifests_are_accepted(cluster):
    kinds = "statefulset,service,configmap,podmonitor,prometheusrule,role"
    names = {
        line.partition("/")[0].partition(".")[0]
        for line in cluster.kubectl("get", kinds, "-o", "name").split()
    }
    assert names == set(kinds.split(","))


def test_kube_prometheus_stack_selects_the_monitor_and_the_rules(cluster):
    selector = "--selector=release=kube-prometheus-stack"
    found = cluster.kubectl("get", "podmonitor,prometheusrule,statefulset", selector, "-o", "name")
    assert [name.partition(".")[0] for name in found.split()] == ["podmonitor", "prometheusrule"]


@pytest.mark.parametrize(
    ("components", "replicas", "published"), [((), 1, True), (("several-replicas",), 2, False)]
)
def test_only_a_sole_replica_gets_traffic_while_unready(cluster, components, replicas, published):
    stored = cluster.accept(*components)
    assert stored["StatefulSet"]["spec"]["replicas"] == replicas
    assert stored["Service"]["spec"].get("publishNotReadyAddresses", False) == published
    fallback = pod_of(stored)[-1].get("SGLANG_WATCHDOG_FALLBACK")
    assert fallback == (None if published else f"http://{stored['Service']['metadata']['name']}")


def pod_of(stored):
    """The pod's spec, its engine, its sidecar, and the sidecar's variables."""
    pod = stored["StatefulSet"]["spec"]["template"]["spec"]
    engine, sidecar = sorted(pod["containers"], key=lambda container: container["name"])
    return pod, engine, sidecar, {each["name"]: each.get("value") for each in sidecar["env"]}


def test_the_sidecar_sees_the_processes_and_gpus_and_reserves_no_gpu(cluster):
    pod, _, sidecar, variables = pod_of(cluster.accept())
    assert pod["shareProcessNamespace"] and "nvidia.com/gpu" not in sidecar["resources"]["limits"]
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert variables["NVIDIA_DRIVER_CAPABILITIES"] == "utility"


def test_the_gpu_components_combine_with_the_others(cluster):
    components = ("nvidia-runtime", "host-pids", "several-replicas", "delete-pod", "monitoring")
    pod, *_ = pod_of(cluster.accept(*components))
    assert pod["hostPID"] and pod["runtimeClassName"] == "nvidia"


def test_a_shared_claim_shows_the_sidecar_only_the_engines_gpus(cluster):
    stored = cluster.accept("gpu-claim")
    pod, engine, sidecar, variables = pod_of(stored)
    (claim,) = pod["resourceClaims"]
    assert claim["resourceClaimTemplateName"] == stored["ResourceClaimTemplate"]["metadata"]["name"]
    assert engine["resources"] == {"claims": [{"name": claim["name"]}]}
    assert sidecar["resources"]["claims"] == engine["resources"]["claims"]
    assert "NVIDIA_VISIBLE_DEVICES" not in variables


async def test_too_little_rbac_is_found_without_acting(cluster):
    cluster.add_pod()
    cluster.kubectl("create", "serviceaccount", "reader")
    cluster.kubectl("create", "role", "reader", "--verb=get", "--resource=pods")
    cluster.kubectl(
        "create", "rolebinding", "reader", "--role=reader", "--serviceaccount=sglang:reader"
    )
    weak, enough = [
        await check_restart(RestartSettings(kubernetes=cluster.account(name)))
        for name in ("reader", "sglang-watchdog")
    ]
    assert weak.level == "error" and "403" in weak.summary and "Role" in weak.fix
    assert enough.level == "ok" and "sglang-0" in cluster.kubectl("get", "pods")


def test_the_shipped_rbac_deletes_a_wedged_pod(cluster):
    cluster.add_pod()
    config = {"restart": {"kubernetes": cluster.account("sglang-watchdog")}}
    with (
        Simulator() as engine,
        Product(
            engine.url, "--wedged-after", "1s", "--restart-after", "1s", config=config
        ) as product,
    ):
        product.wait_state("healthy")
        engine.wedge()
        wait_for(lambda: not cluster.kubectl("get", "pods", "-o", "name"))
        wait_for(lambda: "deleted the pod sglang-0" in product.incidents()[0]["action"])
