"""Plays the kubelet for a real API server, since no container runtime is at hand.

A pod gets its own network and UTS namespaces on a bridge. A container gets its own PID and mount
namespaces, a throwaway copy of this machine's root as its image, and only its own capabilities.
Its command, variables, volumes, probes and hooks are those of the pod in the API server. Resources
are not enforced, and a container that ends is not started again.
"""

import base64
import contextlib
import copy
import ctypes
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from .cluster import NAMESPACE
from .shared import ROOT
from .tools import output_of, program
from .waiting import wait_for

NODE_ADDRESS = "10.214.0.1"
BUNDLE_HOME = "/opt/sglang-watchdog"

_CLONE_NEWNET = 0x40000000
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_USUAL_CAPABILITIES = (
    "-all,+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,+net_bind_service"
)
_MERGE = {"Content-Type": "application/merge-patch+json"}
_hosts = itertools.cycle(range(2, 255))


def _ip(*commands, inside=()):
    output_of(*inside, program("ip"), "-batch", "-", input="\n".join(commands))


@contextlib.contextmanager
def own_network():
    """Move this thread, and all that it starts, to a new network namespace that has a bridge."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip("only root can make a network namespace")
        try:
            bridge = "link add name pods type bridge", f"address add {NODE_ADDRESS}/24 dev pods"
            _ip("link set lo up", *bridge, "link set pods up")
            yield
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0


def build_bundle(folder):
    """What the Dockerfile puts at /opt/sglang-watchdog, by the same script."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    if not shutil.which("uv", path=path):
        pytest.skip("uv is not on PATH")
    program("patchelf")
    shutil.copytree(ROOT / "watchdog", folder / "source/watchdog")
    for name in "pyproject.toml", "uv.lock", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder / "source")
    script, variables = ROOT / "deploy/docker/bundle", os.environ | {"PATH": path}
    variables.pop("PYTHONPYCACHEPREFIX", None)
    output_of(script, folder / "source", folder / "bundle", env=variables)
    return folder / "bundle"


def group_pods(group):
    """The pods that the LeaderWorkerSet controller and its webhook make for the first group."""
    name, spec = group["metadata"]["name"], group["spec"]["leaderWorkerTemplate"]
    for index in range(spec["size"]):
        template = spec["workerTemplate"] if index else spec.get("leaderTemplate")
        pod = copy.deepcopy(template or spec["workerTemplate"])
        own = f"{name}-0-{index}" if index else f"{name}-0"
        pod.setdefault("metadata", {})["name"] = own
        pod["spec"] |= {"hostname": own, "subdomain": name}
        for claim in (each["metadata"]["name"] for each in spec.get("volumeClaimTemplates", ())):
            volume = {"name": claim, "persistentVolumeClaim": {"claimName": f"{claim}-{own}"}}
            pod["spec"]["volumes"].append(volume)
        added = {
            "LWS_LEADER_ADDRESS": f"{name}-0.{name}.{NAMESPACE}",
            "LWS_GROUP_SIZE": str(spec["size"]),
            "LWS_WORKER_INDEX": str(index),
        }
        for container in pod["spec"]["containers"]:
            variables = [{"name": key, "value": value} for key, value in added.items()]
            container["env"] = variables + container.get("env", [])
        yield {"apiVersion": "v1", "kind": "Pod", **pod}


class Kubelet:
    """`with Kubelet(cluster, folder, bundle, modules) as node: ...`, inside `own_network`.

    `modules` has the command that stands for each `python3 -m MODULE` of the engine's image, and
    `needed` the folders that those commands need.
    """

    def __init__(self, cluster, folder, bundle, modules, needed=()):
        self.cluster, self.folder, self.bundle = cluster, folder, bundle
        self.needed = {ROOT, Path(sys.prefix), Path(sys.base_prefix), *needed}
        self.pods, self.kills = {}, []
        """`kills` says why a kubelet would have restarted a container, or was about to."""
        self.stop = threading.Event()
        self.http = httpx.Client(trust_env=False, verify=False, timeout=60)
        self._threads, self._jobs = ThreadPoolExecutor(32), []
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        # No name server can be reached, and PyTorch's ranks would wait minutes for one.
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        cases = [
            f'{name}) shift 2; exec {shlex.join(map(str, modules[name]))} "$@";;'
            for name in modules
        ]
        (folder / "bin").mkdir()
        (folder / "bin/python3").write_text("\n".join(["#!/bin/sh", "case $2 in", *cases, "esac"]))
        (folder / "bin/python3").chmod(0o755)

    def __enter__(self):
        node = "apiVersion: v1\nkind: Node\nmetadata: {name: node}"
        self.cluster.kubectl("apply", "--filename=-", text=node)
        self._jobs.append(self._threads.submit(self._take_pods))
        return self

    def __exit__(self, *_):
        self.stop.set()
        self._threads.shutdown()
        self.http.close()
        for log in sorted(self.folder.glob("*/log")):
            lines = log.read_text(errors="replace").splitlines()
            # The router writes two lines for each request.
            print(f"--- {log}", *[line for line in lines if "smg::re" not in line][-40:], sep="\n")
        for copied in self.folder.glob("*/volumes/watchdog"):
            shutil.rmtree(copied)
        self.cluster.clear()
        self._raise_failures()

    def ready(self, *names, timeout=120):
        """Wait until these pods are ready, and give them."""

        def all_ready():
            self._raise_failures()
            assert self.kills == []
            return all(name in self.pods and self.pods[name].is_ready for name in names)

        wait_for(all_ready, timeout, f"{', '.join(names)} to be ready")
        return [self.pods[name] for name in names]

    def endpoints(self, service):
        """The URLs to which a Service sends new connections."""
        slices = self.cluster.get("endpointslices", f"-lkubernetes.io/service-name={service}")
        return [
            f"http://{endpoint['addresses'][0]}:{each['ports'][0]['port']}"
            for each in slices["items"]
            for endpoint in each["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        ]

    def claim(self, name):
        """The folder that stands for a PersistentVolumeClaim."""
        return self.folder / "claims" / name

    def _raise_failures(self):
        for job in self._jobs:
            if job.done():
                job.result()

    def _take_pods(self):
        while not self.stop.wait(0.3):
            for found in self.cluster.api.get("/pods").json()["items"]:
                name = found["metadata"]["name"]
                if "nodeName" not in found["spec"]:
                    binding = {"metadata": {"name": name}, "target": {"name": "node"}}
                    self.cluster.api.post(f"/pods/{name}/binding", json=binding).raise_for_status()
                    self.pods[name] = Pod(self, found)
                    self._jobs.append(self._threads.submit(self.pods[name].run))
                elif "deletionTimestamp" in found["metadata"]:
                    self.pods[name].deleted = True


class Pod:
    def __init__(self, node, found):
        self._node, self._api, self._spec = node, node.cluster.api, found["spec"]
        [self._container] = self._spec["containers"]
        self.name, self.address = found["metadata"]["name"], f"10.214.0.{next(_hosts)}"
        self.url = f"http://{self.address}:30000"
        self._folder = node.folder / f"{self.name}-{self.address}"
        self.is_ready = self.deleted = False

    def execute(self, *command):
        """As `kubectl exec` does."""
        inside = ["nsenter", f"--target={self._first_process().pid}", "--all", "--root", "--wd"]
        command = [*inside, *self._confined(self._container), *command]
        return subprocess.run(
            command, env=self.variables, capture_output=True, text=True, timeout=120
        )

    def status(self):
        """What the pod's watchdog says of its engine."""
        scheme = "https" if "SGLANG_WATCHDOG_TLS__CERT" in self.variables else "http"
        headers = {"Authorization": f"Bearer {self.variables['SGLANG_WATCHDOG_ADMIN_TOKEN']}"}
        answer = self._node.http.get(f"{scheme}://{self.address}:30081/api/status", headers=headers)
        return answer.raise_for_status().json()["engines"][0]

    def process(self, title):
        every = self._process.children(recursive=True)
        [found] = [each for each in every if " ".join(each.cmdline()).startswith(title)]
        return found

    def run(self):
        with contextlib.ExitStack() as running:
            self._folder.mkdir()
            self._log = running.enter_context(open(self._folder / "log", "ab"))
            self._connect(running)
            self._volumes = {each["name"]: self._volume(each) for each in self._spec["volumes"]}
            for container in self._spec.get("initContainers", ()):
                assert self._start(container, running).wait() == 0, f"{container['name']} failed"
            self._process = self._start(self._container, running)
            self._report(ready=False)
            self._probe_until_the_end()
            if self.deleted:
                self._terminate()
        if self.deleted:
            self._api.delete(f"/pods/{self.name}", params={"gracePeriodSeconds": 0})

    def _connect(self, running):
        """An idle process owns the pod's namespaces, as the pause container does."""
        script = f"hostname {self.name} && echo && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        pause = subprocess.Popen(["unshare", "--net", "--uts", "sh", "-c", script], **pipes)
        running.enter_context(pause).stdout.readline()
        self._inside, link = (
            ["nsenter", f"--target={pause.pid}", "--net", "--uts"],
            f"pod{pause.pid}",
        )
        pair = f"link add name {link} type veth peer name eth0 netns {pause.pid}"
        _ip(pair, f"link set {link} master pods up")
        address = f"address add {self.address}/24 dev eth0"
        _ip("link set lo up", address, "link set eth0 up", inside=self._inside)
        full_name = f"{self.name}.{self._spec.get('subdomain')}.{NAMESPACE}"
        with open(self._node.folder / "hosts", "a") as hosts:
            hosts.write(f"{self.address} {full_name} {self.name}\n")

    def _data(self, kind, name):
        data = self._api.get(f"/{kind}/{name}").raise_for_status().json()["data"]
        if kind == "secrets":
            return {key: base64.b64decode(value).decode() for key, value in data.items()}
        return data

    def _volume(self, volume):
        folder, files, cluster = self._folder / "volumes" / volume["name"], {}, self._node.cluster
        match volume:
            case {"persistentVolumeClaim": {"claimName": name}}:
                folder = self._node.claim(name)
            case {"configMap": {"name": name}}:
                files = self._data("configmaps", name)
            case {"secret": {"secretName": name}}:
                files = self._data("secrets", name)
            case {"projected": _}:
                files = {
                    "token": cluster.kubectl("create", "token", self._spec["serviceAccountName"]),
                    "ca.crt": (cluster.folder / "ca.crt").read_text(),
                    "namespace": NAMESPACE,
                }
            case _:
                assert "emptyDir" in volume
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder

    def _expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda found: self.variables.get(found[1], found[0]), text)

    def _set_variables(self, container):
        self.variables = {
            "PATH": f"/image/bin:{_PATH}",
            "HOME": "/root",
            "KUBERNETES_SERVICE_HOST": self._node.cluster.host,
            "KUBERNETES_SERVICE_PORT": str(self._node.cluster.port),
        }
        for source in container.get("envFrom", ()):
            self.variables |= self._data("secrets", source["secretRef"]["name"])
        fields = {"metadata.name": self.name, "status.podIP": self.address}
        for variable in container.get("env", ()):
            match variable.get("valueFrom"):
                case {"fieldRef": {"fieldPath": path}}:
                    value = fields[path]
                case {"secretKeyRef": {"name": name, "key": key}}:
                    value = self._data("secrets", name)[key]
                case _:
                    value = self._expand(variable["value"])
            self.variables[variable["name"]] = value

    def _confined(self, container):
        if "sglang-watchdog" in container["image"]:
            return ["setpriv", "--reuid=10001", "--regid=10001", "--clear-groups"]
        added = container.get("securityContext", {}).get("capabilities", {}).get("add", ())
        names = "".join(f",+{name.lower()}" for name in added)
        return ["setpriv", f"--bounding-set={_USUAL_CAPABILITIES}{names}"]

    def _mounts(self, container):
        """Each is a folder outside, its place inside, and `ro` or `rw`."""
        for mount in container.get("volumeMounts", ()):
            mode = "ro" if mount.get("readOnly") else "rw"
            yield self._volumes[mount["name"]], mount["mountPath"], mode
        if "sglang-watchdog" in container["image"]:
            yield self._node.bundle, BUNDLE_HOME, "ro"
        else:
            yield self._node.folder / "bin", "/image/bin", "ro"
            yield from ((folder, folder, "rw") for folder in sorted(self._node.needed))

    def _start(self, container, running):
        self._set_variables(container)
        layers = self._folder / container["name"]
        root = layers / "root"
        layers.mkdir()
        overlay = f"lowerdir=/,upperdir={layers}/upper,workdir={layers}/work"
        steps = [
            ["mount", "-t", "tmpfs", "layers", layers],
            ["mkdir", root, layers / "upper", layers / "work"],
            ["mount", "-t", "overlay", "-o", overlay, "image", root],
            ["mount", "-t", "proc", "proc", root / "proc"],
            ["mount", "-t", "sysfs", "-o", "ro", "sysfs", root / "sys"],
            ["mount", "--rbind", "/dev", root / "dev"],
            ["mount", "--bind", self._node.folder / "hosts", root / "etc/hosts"],
            ["mount", "--bind", self._node.folder / "resolv.conf", root / "etc/resolv.conf"],
        ]
        for source, target, mode in self._mounts(container):
            # A link such as /var/run would lead out of the new root.
            place = f"{root}{os.path.realpath(target)}"
            steps += ["mkdir", "-p", place], ["mount", "--bind", "-o", mode, source, place]
        command = map(self._expand, container["command"] + container.get("args", []))
        steps.append(["exec", "chroot", root, *self._confined(container), *command])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        process = psutil.Popen(
            [*self._inside, "unshare", "--pid", "--mount", "--kill-child", "sh", "-c", script],
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        running.callback(process.wait)
        running.callback(lambda: process.poll() is None and process.kill())
        return process

    def _first_process(self):
        [first] = self._process.children()
        return first

    def _report(self, ready):
        status = {
            "phase": "Running",
            "podIP": self.address,
            "podIPs": [{"ip": self.address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        path = f"/pods/{self.name}/status"
        self._api.patch(path, json={"status": status}, headers=_MERGE).raise_for_status()
        self.is_ready = ready

    def _passes(self, probe):
        get = probe["httpGet"]
        ports = {
            each.get("name"): each["containerPort"] for each in self._container.get("ports", ())
        }
        url = f"{get['scheme']}://{self.address}:{ports.get(get['port'], get['port'])}{get['path']}"
        try:
            return self._node.http.get(url, timeout=probe["timeoutSeconds"]).status_code < 400
        except httpx.TransportError:
            return False

    def _probe_until_the_end(self):
        kinds = [k for k in ("startup", "liveness", "readiness") if f"{k}Probe" in self._container]
        due, failures = dict.fromkeys(kinds, 0.0), dict.fromkeys(kinds, 0)
        while not self._node.stop.wait(0.1) and not self.deleted:
            if self._process.poll() is not None:
                self._node.kills.append(f"{self.name} exited with {self._process.returncode}")
                return
            if not self.is_ready and not due.keys() & {"startup", "readiness"}:
                self._report(ready=True)
            for kind in ["startup"] if "startup" in due else list(due):
                if time.monotonic() < due[kind]:
                    continue
                probe = self._container[f"{kind}Probe"]
                due[kind] = time.monotonic() + probe["periodSeconds"]
                failures[kind] = 0 if (passed := self._passes(probe)) else failures[kind] + 1
                failed = failures[kind] >= probe["failureThreshold"]
                if kind == "readiness":
                    if (passed or failed) and passed != self.is_ready:
                        self._report(ready=passed)
                elif failed or (kind == "liveness" and not passed):
                    self._node.kills.append(f"{self.name} failed its {kind} probe")
                elif kind == "startup" and passed:
                    del due[kind]

    def _terminate(self):
        time.sleep(self._container["lifecycle"]["preStop"]["sleep"]["seconds"])
        self._first_process().send_signal(signal.SIGTERM)
        self._process.wait(self._spec["terminationGracePeriodSeconds"])
