"""Commands as `kubectl exec` starts them: in a pod's namespaces, with only its environment."""

import json
import os
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from support.product import COMMAND
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.slow

NO_CAPABILITIES = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
# Python may be in root's home.
READING = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
AS_NOBODY = ("setpriv", "--reuid=65534", *READING)


class Pod:
    """It has its own processes, and its node's network, as with `hostNetwork`."""

    def __init__(self, node, command, env):
        self.env = os.environ | env
        own = ["unshare", "--pid", "--kill-child", "--mount-proc"]
        outer = psutil.Process(node.start(*node.enter, *own, *command, env=self.env).pid)
        [self.first] = wait_for(outer.children)

    def exec(self, *words, through=NO_CAPABILITIES, **variables):
        enter = ["nsenter", f"--target={self.first.pid}", "--net", "--pid", "--mount"]
        command, env = [*enter, *through, *COMMAND, *words], self.env | variables
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    def status(self):
        return json.loads(self.exec("status", "--json").stdout or "{}")

    def engine(self):
        return self.status().get("engines", [{}])[0]

    def wait_healthy(self):
        wait_for(lambda: self.engine().get("state") == "healthy", 90)
        return self


class Node(ExitStack):
    def __enter__(self):
        script = "ip link set lo up && echo up && exec sleep 600"
        owner = self.start("unshare", "--net", "sh", "-c", script, stdout=subprocess.PIPE)
        if not owner.stdout.readline():
            self.close()
            pytest.skip("no network namespace can be made")
        self.enter = ["nsenter", f"--target={owner.pid}", "--net"]
        return self

    def start(self, *command, **options):
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process

    def prefixed(self, port, *flags, **env):
        command = [*COMMAND, "run", "--take-port", "--name", f"engine-{port}", *flags, "--"]
        return Pod(self, [*command, *Simulator(port=port).command], env).wait_healthy()


@pytest.fixture
def node():
    with Node() as made:
        yield made


def test_doctor_reports_what_the_sidecar_sees_and_not_what_it_could_see_itself(node, tmp_path):
    engine = Simulator(port=30000)
    (file := tmp_path / "config.yaml").write_text(f"upstream: {engine.url}\nadmin: :30081\n")
    both = f'{" ".join((*AS_NOBODY, *engine.command))} & exec "$@"'
    command = ["sh", "-c", both, "sh", *COMMAND, "serve"]
    pod = Pod(node, command, {"SGLANG_WATCHDOG_CONFIG": str(file)}).wait_healthy()
    assert "processes cannot be seen" in pod.exec("doctor", "--config", file).stdout
    assert "processes can be sampled" in pod.exec("doctor").stdout


def test_doctor_examines_the_environments_settings_if_no_watchdog_runs(node):
    engine = Simulator(port=30000)
    pod = Pod(node, engine.command, {"SGLANG_WATCHDOG_UPSTREAM": engine.url})
    wait_for(lambda: "A real tool call arrived" in pod.exec("doctor").stdout, 60)


def test_a_command_reaches_its_own_pods_watchdog_and_never_the_neighbours(node, tmp_path):
    neighbour = node.prefixed(30000)
    own = node.prefixed(31000, "--state-dir", str(tmp_path / "given-by-a-flag"))
    assert own.engine()["name"] == "engine-31000"
    assert "30081" in neighbour.exec("doctor").stderr and "30081" not in own.exec("doctor").stderr
    assert own.exec("upgrade").returncode == 0
    assert own.exec("restart").stdout.startswith("Restarting engine-31000")

    # While its serving process is being replaced, too.
    wait_for(lambda: own.status()["old_pids"] == [])
    kill = ("sh", "-c", f"kill -9 {own.status()['pid']}")
    assert own.exec(through=kill).returncode == 0
    assert "engine-30000" not in own.exec("pause").stdout

    done = own.exec("restart", through=AS_NOBODY, XDG_STATE_HOME=str(tmp_path / "another-home"))
    assert done.returncode == 2 and "runs in another container" in done.stderr
    assert neighbour.engine()["name"] == "engine-30000" and neighbour.engine()["ready"]
