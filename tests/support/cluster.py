"""A real Kubernetes API server with a few of its controllers, and the chart under real Helm.

`KUBERNETES_CRDS` names a folder with the real definitions of the other projects' kinds. Without it
those kinds are defined with no schema, so their fields are not checked.
"""

import contextlib
import json
import os
import ssl
import subprocess

import httpx
import trustme
import yaml

from .shared import ROOT
from .tools import output_of, program, server
from .waiting import wait_for

CHART = ROOT / "deploy/helm/sglang-watchdog"
NAMESPACE = "sglang"
WATCHDOG_IMAGE = "sglang-watchdog:test"
REAL_CRDS = os.environ.get("KUBERNETES_CRDS")

_KINDS = {
    "PodMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io",
}
_CONTROLLERS = "disruption,endpointslice,root-ca-cert-publisher,serviceaccount,statefulset"


def _chart_words(example):
    files = [f"--values={CHART}/examples/{example}.yaml", "--values=-"]
    return ["sglang", CHART, f"--namespace={NAMESPACE}", *files]


def _values(values):
    watchdog = {"image": WATCHDOG_IMAGE} | values.get("watchdog", {})
    return yaml.safe_dump(values | {"watchdog": watchdog})


def render(example, **values):
    """The objects of the release `sglang` by `KIND/NAME`, from an example and further values."""
    text = output_of(program("helm"), "template", *_chart_words(example), input=_values(values))
    return {f"{o['kind']}/{o['metadata']['name']}": o for o in yaml.safe_load_all(text) if o}


def manual_manifests():
    """The whole objects that the manual shows, by kind."""
    blocks = (ROOT / "docs/kubernetes.md").read_text().split("```yaml\n")[1:]
    found = (yaml.safe_load(block.partition("```")[0]) for block in blocks)
    return {each["kind"]: each for each in found if "kind" in each}


def _without_schema(kind, group):
    plural = f"{kind.lower()}s"
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": kind, "plural": plural}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
    }


class Cluster(contextlib.ExitStack):
    """`with Cluster(folder, host, three_ports) as cluster: ...`"""

    def __init__(self, folder, host, ports):
        super().__init__()
        self.folder, self.host = folder, host
        self.port, *self._etcd_ports = ports
        self.url = f"https://{host}:{self.port}"
        self._access = f"--kubeconfig={folder}/kubeconfig"
        self._kubectl = [program("kubectl"), self._access, f"--cache-dir={folder}/cache"]

    def __enter__(self):
        try:
            self._write_keys()
            self._start()
            self._define_kinds()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def kubectl(self, *words, text=None):
        return output_of(*self._kubectl, *words, input=text)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def create(self, *objects, dry_run=False):
        options = ["--validate=strict", *(["--dry-run=server"] if dry_run else [])]
        return self.kubectl("create", *options, "--filename=-", text=yaml.safe_dump_all(objects))

    def install(self, example, **values):
        """Install or upgrade the release `sglang`, and give its notes."""
        words = ["upgrade", "--install", *_chart_words(example), self._access]
        return output_of(program("helm"), *words, input=_values(values), env=self._helm_variables())

    def clear(self):
        words = ["uninstall", "sglang", "--ignore-not-found", self._access]
        output_of(program("helm"), *words, env=self._helm_variables())
        self.kubectl("delete", "pods,leaderworkersets", "--all", "--force")

    def _helm_variables(self):
        return os.environ | {"KUBECACHEDIR": f"{self.folder}/cache"}

    def _write_keys(self):
        folder, authority = self.folder, trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        issued = authority.issue_cert(self.host)
        issued.private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
        (folder / "tokens").write_text("root-token,root,0,system:masters\n")
        entries = {
            "cluster": {"server": self.url, "certificate-authority": f"{folder}/ca.crt"},
            "user": {"token": "root-token"},
            "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE},
        }
        config = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        (folder / "kubeconfig").write_text(yaml.safe_dump(config | {"current-context": "test"}))
        self.api = self.enter_context(
            httpx.Client(
                base_url=f"{self.url}/api/v1/namespaces/{NAMESPACE}",
                headers={"Authorization": "Bearer root-token"},
                verify=ssl.create_default_context(cafile=folder / "ca.crt"),
                trust_env=False,
                timeout=60,
            )
        )

    def _start(self):
        folder = self.folder
        etcd, peers = (f"http://127.0.0.1:{port}" for port in self._etcd_ports)
        storage = (
            f"--data-dir={folder}/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} "
            f"--listen-peer-urls={peers} --unsafe-no-fsync"
        )
        flags = (
            f"--etcd-servers={etcd} --bind-address={self.host} --advertise-address={self.host} "
            f"--secure-port={self.port} --endpoint-reconciler-type=none "
            f"--authorization-mode=RBAC --token-auth-file={folder}/tokens "
            f"--tls-cert-file={folder}/tls.pem --tls-private-key-file={folder}/tls.pem "
            f"--service-account-key-file={folder}/tls.pem "
            f"--service-account-signing-key-file={folder}/tls.pem "
            "--service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24"
        )
        controllers = (
            f"{self._access} --controllers={_CONTROLLERS} --leader-elect=false --secure-port=0"
        )
        self.enter_context(server(program("etcd"), *storage.split()))
        self.enter_context(server(program("kube-apiserver"), *flags.split()))
        wait_for(lambda: self._has("--raw=/readyz"), 120, "the API server")
        self.enter_context(server(program("kube-controller-manager"), *controllers.split()))
        self.kubectl("create", "namespace", NAMESPACE)
        wait_for(lambda: self._has("serviceaccount/default"), 120, "the controllers")

    def _has(self, what):
        return not subprocess.run([*self._kubectl, "get", what], capture_output=True).returncode

    def _define_kinds(self):
        if REAL_CRDS:
            self.kubectl("create", f"--filename={REAL_CRDS}")
        else:
            self.create(*(_without_schema(*each) for each in _KINDS.items()))
        self.kubectl("wait", "--for=condition=established", "crd", "--all")
