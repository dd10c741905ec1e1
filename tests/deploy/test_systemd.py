"""Restarts through a real systemd, and the shipped units under it."""

import fcntl
import json
import os
import re
import shlex
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from support import split_engine
from support.clients import CHAT, HELLO, http
from support.hangs import lock_ranks
from support.product import Product, cli
from support.simulator import Simulator
from support.systemd import user_manager
from support.upgrading import Stream, arriving
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.tools

UNITS = Path(__file__).parents[2] / "deploy/systemd"
PYTHON = Path(sys.executable).resolve()
QUICK = ("--wedged-after", "2s", "--restart-after", "2s")
BY_SYSTEMD = {"restart": {"systemd": {"unit": "engine.service", "user": True}}}


@pytest.fixture
def systemd():
    with user_manager() as manager:
        yield manager


def start_engine(systemd, *settings):
    engine = Simulator("--ignore-sigterm")
    lines = ["[Service]", f"ExecStart={shlex.join(engine.command)}", "TimeoutStopSec=1s", *settings]
    systemd.add("engine.service", "\n".join(lines))
    systemd.ctl("start", "engine.service")
    return engine.wait_ready()


@pytest.mark.parametrize(
    "policy", ["Restart=no", "Restart=always\nRestartSec=0", "Restart=always\nRestartSec=5s"]
)
def test_a_wedged_unit_is_replaced_once_whatever_its_own_policy(systemd, policy):
    engine = start_engine(systemd, policy)
    with Product(engine.url, *QUICK, config=BY_SYSTEMD, env=systemd.env) as product:
        product.wait_state("healthy")
        old = engine.state()["pid"]
        engine.wedge()
        product.wait_metric("restarts_total", 1, 60, outcome="recovered")
        assert engine.state()["pid"] != old
        assert product.metric("restarts_total") == 1
        assert http.post(product.url + CHAT, json=HELLO).status_code == 200


def test_a_crashed_unit_is_started_again(systemd):
    engine = start_engine(systemd)
    with Product(engine.url, *QUICK, config=BY_SYSTEMD, env=systemd.env) as product:
        product.wait_state("healthy")
        os.kill(engine.state()["pid"], signal.SIGKILL)
        product.wait_metric("restarts_total", 1, 60, outcome="recovered")


@pytest.mark.parametrize("stop", ["KillSignal=SIGTERM", "KillSignal=SIGKILL", "KillSignal=SIGINT"])
def test_a_unit_that_was_stopped_on_purpose_stays_so(systemd, stop):
    """A unit that ignores its stop signal, as a wedged SGLang does, ends up `failed`."""
    engine = start_engine(systemd, stop)
    with Product(engine.url, *QUICK, config=BY_SYSTEMD, env=systemd.env) as product:
        product.wait_state("healthy")
        systemd.ctl("stop", "engine.service")
        wait_for(lambda: product.status()["recovery"]["decision_code"] == "stopped_on_purpose", 20)
        assert product.metric("restarts_total") == 0 and engine.state() is None


def run_in_sandbox(systemd, text, command):
    """Run another command under a shipped unit's settings, as `nobody`, and return its output."""
    output = systemd.home / "output"
    replaced = "Type|Exec\\w+|Restart|User|Requires|EnvironmentFile|WorkingDirectory|StateDirectory"
    text = re.sub(rf"(?m)^(?:{replaced}|LimitMEMLOCK)=.*", "", text)
    settings = f"Type=oneshot\nUser=nobody\nExecStart={command}\nBindPaths={systemd.home}\n"
    settings += f"StandardOutput=file:{output}\nStandardError=inherit\nWorkingDirectory=/"
    systemd.home.chmod(0o755)
    systemd.add("sandbox.service", text.replace("[Service]", f"[Service]\n{settings}"))
    try:
        systemd.ctl("start", "sandbox.service")
    except AssertionError as error:
        raise AssertionError(output.read_text()) from error
    return output.read_text()


def test_the_engine_finds_the_programs_of_its_virtual_environment(systemd):
    """SGLang and FlashInfer compile kernels by running a bare `ninja`."""
    ninja = systemd.home / "venv/bin/ninja"
    ninja.parent.mkdir(parents=True)
    ninja.write_text("#!/bin/sh\necho from the environment\n")
    ninja.chmod(0o755)
    unit = (UNITS / "sglang@.service").read_text().replace("/opt/sglang", str(ninja.parents[1]))
    assert run_in_sandbox(systemd, unit, "/bin/sh -c ninja") == "from the environment\n"


READINGS = """
import json, os, socket, sys
engine = f"/proc/{sys.argv[1]}"
task = f"{engine}/task/{sys.argv[1]}"
readings = {
    "threads": lambda: open(f"{task}/stat").read() + open(f"{task}/status").read(),
    "io": lambda: open(f"{engine}/io").read(),
    "files": lambda: os.readlink(f"{engine}/fd/0"),
    "sockets": lambda: open("/proc/net/tcp").read(),
    "socket diagnostics": lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 4),
    "kernel log": lambda: os.open("/dev/kmsg", os.O_RDONLY),
}
failed = {}
for name, read in readings.items():
    try:
        read()
    except OSError as error:
        failed[name] = str(error)
print(json.dumps({"failed": failed, "devices": sorted(os.listdir("/dev"))}))
"""


def test_the_watchdogs_sandbox_allows_every_reading_of_another_users_engine(systemd):
    pid, script = start_engine(systemd).state()["pid"], systemd.home / "readings.py"
    script.write_text(READINGS)
    unit = (UNITS / "sglang-watchdog.service").read_text()
    seen = json.loads(run_in_sandbox(systemd, unit, f"env {PYTHON} {script} {pid}"))
    # The GPUs' device files are there if the host's whole /dev is.
    assert seen == {"failed": {}, "devices": sorted(os.listdir("/dev"))}
    for setting, value in (("DevicePolicy", "auto"), ("DeviceAllow", ""), ("PrivateNetwork", "no")):
        assert systemd.show("sandbox.service", setting) == value


def start_shipped_units(systemd, watchdog_sec="60s"):
    """Only paths and the user differ from what is shipped; the sandbox is the same."""
    engine, port, admin = start_engine(systemd), free_port(), free_port()
    config = systemd.home / "config.yaml"
    settings = {"upstream": engine.url, "listen": port, "admin": admin}
    config.write_text(yaml.safe_dump(settings | {"state_dir": str(systemd.home / "state")}))
    service = (UNITS / "sglang-watchdog.service").read_text()
    service = re.sub(r"(?m)^(?:User|SupplementaryGroups)=.*", "", service)
    service = service.replace("/opt/sglang-watchdog/bin", str(Path(sys.executable).parent))
    service = service.replace("/etc/sglang-watchdog/config.yaml", str(config))
    service = service.replace("WatchdogSec=60s", f"WatchdogSec={watchdog_sec}")
    paths = f"BindPaths={systemd.home}\nBindReadOnlyPaths={UNITS.parents[1]}"
    service = service.replace("[Service]", f"[Service]\n{paths}")
    socket = (UNITS / "sglang-watchdog.socket").read_text().replace("30080", str(port))
    systemd.add("sglang-watchdog.socket", socket)
    systemd.add("sglang-watchdog.service", service)
    systemd.ctl("start", "sglang-watchdog.service")
    return engine, port, admin, config


def test_the_shipped_units_serve_reload_and_lose_no_request_in_a_restart(systemd):
    engine, port, admin, config = start_shipped_units(systemd)

    def status():
        return http.get(f"http://127.0.0.1:{admin}/api/status").json()

    wait_for(lambda: status()["engines"][0]["state"] == "healthy")
    config.write_text(config.read_text() + "mode: repair\n")
    systemd.ctl("reload", "sglang-watchdog.service")
    wait_for(lambda: status()["mode"] == "repair")

    old, statuses = systemd.show("sglang-watchdog.service", "MainPID"), []
    with ThreadPoolExecutor(1) as pool:
        restart = pool.submit(systemd.ctl, "restart", "sglang-watchdog.service")
        while not restart.done():
            answer = http.post(
                f"http://127.0.0.1:{port}{CHAT}", json=HELLO, headers={"Connection": "close"}
            )
            statuses.append(answer.status_code)
        restart.result()
    assert set(statuses) == {200}
    assert systemd.show("sglang-watchdog.service", "MainPID") != old

    wait_for(lambda: status()["engines"][0]["state"] == "healthy")
    engine.wedge()
    assert wait_for(lambda: status()["engines"][0]["evidence"].get("stacks"), 40, "stacks")


def test_systemd_follows_an_upgrade_of_the_shipped_unit(systemd):
    unit, timer = "sglang-watchdog.service", 6
    engine, port, admin, config = start_shipped_units(systemd, f"{timer}s")
    url, main = f"http://127.0.0.1:{port}", int(systemd.show(unit, "MainPID"))

    def status():
        return http.get(f"http://127.0.0.1:{admin}/api/status").json()

    def upgrade():
        done = cli("upgrade", "--json", "--config", config)
        assert done.returncode == 0, done.stderr
        return [json.loads(done.stdout)[which]["pid"] for which in ("old", "new")]

    wait_for(lambda: status()["engines"][0]["state"] == "healthy")
    story = " ".join(map(str, range(100)))
    engine.set(slowdown=100)
    engine.script({"content": story, "piece": 1, "delay": 0.004})
    stream = Stream(url, HELLO).begun()
    with arriving(url, HELLO, 0.02) as outcomes:
        old, _ = upgrade()
        assert stream.is_alive()
        engine.set(slowdown=1)
        assert stream.text() == story
        wait_for(lambda: not psutil.pid_exists(old))
        time.sleep(timer + 1)  # Only the new process's heartbeats can have kept the unit alive.
        config.write_text(config.read_text() + "mode: repair\n")
        systemd.ctl("reload", unit)
        wait_for(lambda: status()["mode"] == "repair")
    assert set(outcomes) == {200}

    os.kill(upgrade()[1], signal.SIGKILL)
    assert http.post(url + CHAT, json=HELLO, headers={"Connection": "close"}).status_code == 200
    assert (systemd.show(unit, "MainPID"), systemd.show(unit, "NRestarts")) == (str(main), "0")


def test_a_unit_that_cannot_be_notified_is_upgraded_too(systemd):
    product = Product(start_engine(systemd).url)
    systemd.add("plain.service", f"[Service]\nExecStart={shlex.join(product.command)}")
    systemd.ctl("start", "plain.service")
    done = wait_for(lambda: product.cli("upgrade", "--json").stdout, 60)
    wait_for(lambda: not psutil.pid_exists(json.loads(done)["old"]["pid"]))
    assert product.pid == json.loads(done)["new"]["pid"]
    systemd.ctl("stop", "plain.service")
    product.__exit__(None)


def test_the_shipped_worker_kills_a_frozen_rank_and_its_unit_starts_it_again(systemd):
    rendezvous, ports = f"127.0.0.1:{free_port()}", [free_port() for _ in range(3)]
    (token := systemd.home / "token").write_text("a-token-for-this-test\n")
    worker = (UNITS / "sglang-watchdog-worker.service").read_text()
    worker = re.sub(r"(?m)^User=.*", f"BindReadOnlyPaths={UNITS.parents[1]} {token}", worker)
    worker = worker.replace("/opt/sglang-watchdog/bin", str(Path(sys.executable).parent))
    worker = worker.replace("/etc/sglang-watchdog/worker-token", str(token))
    systemd.add("worker.service", worker.replace(":30082", f"127.0.0.1:{ports[2]}"))
    for rank, unit in enumerate(("engine.service", "remote.service")):
        place = f"--nnodes 2 --node-rank {rank} --dist-init-addr {rendezvous} --port {ports[rank]}"
        start = f"ExecStart={sys.executable} {split_engine.__file__} --tp 2 {place}"
        systemd.add(unit, f"[Service]\n{start}\nRestart=always\nKillMode=mixed\nTimeoutStopSec=1s")
    config = BY_SYSTEMD | {
        "workers": [f"127.0.0.1:{ports[2]}"],
        "worker_token": {"file": str(token)},
    }
    with lock_ranks(fcntl.LOCK_SH):
        systemd.ctl("start", "worker.service", "engine.service", "remote.service")
        url = f"http://127.0.0.1:{ports[0]}"
        with Product(url, "--wedged-after", "4s", config=config, env=systemd.env) as product:
            product.wait_state("healthy")
            wait_for(lambda: len(product.status()["evidence"]["processes"]) == 3)
            [rank] = psutil.Process(int(systemd.show("remote.service", "MainPID"))).children()
            rank.suspend()
            product.wait_metric("restarts_total", 1, 60, outcome="recovered")
            assert systemd.show("remote.service", "NRestarts") == "1" and not rank.is_running()
        systemd.ctl("stop", "engine.service", "remote.service")
