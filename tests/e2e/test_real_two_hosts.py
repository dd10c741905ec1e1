"""Real SGLang on two hosts, each with nothing but the prefix and the token.

The hosts are network and PID namespaces, so this needs root and iproute2.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager

import psutil
import pytest

from support.clients import CHAT, http
from support.product import Prefixed
from support.real_engine import ENGINE_TEST, MODEL, SCRIPTS, START_LIMIT, reserved_engine
from support.receiver import Receiver
from support.upgrading import Stream
from support.waiting import wait_for

pytestmark = ENGINE_TEST

HOSTS = ["bash", str(SCRIPTS / "two-hosts")]
STORY = {"model": MODEL, "messages": [{"role": "user", "content": "Tell a long story."}]}
TOKENS = 60


@contextmanager
def two_hosts():
    """Inside it, this thread and those that it starts are on the first host's network."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    subprocess.run([*HOSTS, "up"], check=True)
    with open("/proc/self/ns/net") as own, open("/run/netns/engine-host0") as first:
        try:
            assert ctypes.CDLL(None).setns(first.fileno(), 0) == 0
            yield
        finally:
            ctypes.CDLL(None).setns(own.fileno(), 0)
            subprocess.run([*HOSTS, "down"])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with reserved_engine() as engine, two_hosts(), Receiver() as pager:
        variables = {"XDG_STATE_HOME": str(tmp_path_factory.mktemp("state"))}
        variables |= {"SGLANG_WATCHDOG_WORKER_TOKEN": "a-token-for-this-test"}
        # These are not needed to recover. The last two let one engine fail five times in a row.
        variables |= {"SGLANG_WATCHDOG_WEBHOOK": pager.url, "SGLANG_WATCHDOG_MODE": "repair"}
        variables |= {"SGLANG_WATCHDOG_RECOVERY__MAX_RESTARTS": "9"}
        variables |= {"SGLANG_WATCHDOG_RECOVERY__MIN_INTERVAL": "1s"}
        hosts = []
        for number in "01":
            place = ["--nnodes", "2", "--node-rank", number, "--dist-init-addr", "10.213.0.1:29500"]
            hosts.append(Prefixed([*engine.command, *place], engine.port, env=variables, bare=True))
            hosts[-1].command[:0] = *HOSTS, "on", number
            hosts[-1].launch()
        try:
            wait_for(engine.is_ready, START_LIMIT, "SGLang")
            hosts[0].wait_state("healthy", 120)
            yield engine, hosts, pager
        finally:
            for host in hosts:
                print("\n".join(x for x in host.log().splitlines() if x.startswith('{"')))
                host.process.kill()
                host.__exit__(None)


def cut_link(rank):
    subprocess.run(["ip", "-n", "engine-host1", "link", "set", "eth0", "down"], check=True)
    time.sleep(120)
    subprocess.run(["ip", "-n", "engine-host1", "link", "set", "eth0", "up"], check=True)


def cut_link_and_freeze(rank):
    """The engine cannot go on once the link is back, as it can after a plain cut."""
    threading.Timer(30, rank.suspend).start()
    cut_link(rank)


FAULTS = {
    "frozen": (lambda rank: rank.send_signal(signal.SIGSTOP), "scheduler_TP1 on host1 is stopped"),
    "desynced": (lambda rank: rank.send_signal(signal.SIGUSR2), "TP1 on host1 waits in"),
    "killed": (lambda rank: rank.kill(), "scheduler_TP1 on host1"),
    "cut off": (cut_link, "The worker on host1, which has scheduler_TP1, does not answer"),
    "cut off and frozen": (cut_link_and_freeze, "The worker on host1"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_the_other_host_costs_no_stream_and_gives_one_page(service, fault):
    (engine, (head, worker), pager), (cause, said) = service, FAULTS[fault]
    earlier, probes, done = len(pager.requests), [], threading.Event()

    def probe():
        while not done.wait(1):
            probes.append(http.get(head.url + "/health", timeout=5).status_code)

    request = STORY | {"max_tokens": TOKENS, "ignore_eos": True, "user": fault}
    request["messages"] = [{"role": "user", "content": f"Tell a story of a man who was {fault}."}]
    stream = Stream(head.url, request | {"stream_options": {"include_usage": True}}).begun()
    threading.Thread(target=probe, daemon=True).start()
    wait_for(lambda: len(stream.events) > 5)
    began = time.monotonic()
    cause(engine.process("scheduler_TP1"))
    wait_for(lambda: pager.requests[earlier:], 60, "a page")
    assert stream.text() and f'"completion_tokens":{TOKENS}' in stream.events[-2]
    done.set()
    wait_for(lambda: pager.requests[-1].json["status"] == "resolved", 120, "the resolve")
    pages = [each.json for each in pager.requests[earlier:]]
    print(f"\n{fault}: whole after {time.monotonic() - began:.0f}s", *(p["summary"] for p in pages))
    assert [page["status"] for page in pages] == ["firing", "resolved"]
    assert said in pages[0]["summary"] and (fault != "killed" or "TP0" not in pages[0]["summary"])
    assert set(probes) == {200} and head.process.poll() is worker.process.poll() is None


@pytest.mark.parametrize("host", [0, 1])
def test_a_killed_serving_process_leaves_the_engine_as_it_is(service, host):
    engine, hosts, _ = service
    before, incidents = set(engine.processes()), hosts[0].incidents()
    below = psutil.Process(hosts[host].process.pid).children(recursive=True)
    [serving] = [p for p in below if "--take-port" in p.cmdline() and p.num_threads() > 1]
    began = time.monotonic()
    serving.kill()
    wait_for(lambda: not serving.is_running())
    wait_for(lambda: "and was replaced" in hosts[host].log())
    assert http.get(hosts[0].url + "/health", headers={"Connection": "close"}).status_code == 200
    print(f"\nhost {host} was back after {time.monotonic() - began:.2f}s")
    answer = http.post(hosts[0].url + CHAT, json=STORY | {"max_tokens": 3}, timeout=60)
    assert answer.json()["usage"]["completion_tokens"] == 3
    assert set(engine.processes()) == before and len(hosts[0].incidents()) == len(incidents)
