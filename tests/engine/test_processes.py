"""Which real processes are taken for an engine, and for the one that replaces it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from sglang_watchdog.engine import processes
from sglang_watchdog.engine.processes import (
    HOOK_VARIABLE,
    find_engine,
    find_successor,
    may_be_starting,
    process_tree,
)
from support.waiting import free_port

pytestmark = pytest.mark.slow

# It starts the tree in $BELOW, and says when all of it runs. Only $OWNER keeps the socket.
STAND_IN = """
import ast, os, subprocess, sys, time
title, held = sys.orig_argv[0], [*map(int, os.environ["HELD"].split())]
for name, below in ast.literal_eval(os.environ["BELOW"]).items():
    subprocess.Popen(
        [f"sglang::{name}", "-S", __file__], executable="/proc/self/exe", pass_fds=held,
        env=os.environ | {"BELOW": repr(below)}, stdout=subprocess.PIPE,
    ).stdout.readline()
if not title.endswith(os.environ["OWNER"]):
    for number in held:
        os.close(number)
print(flush=True)
time.sleep(60)
"""
RANKS = {"scheduler_TP0": {}, "scheduler_TP1": {}}
DP = {"data_parallel_controller": {"scheduler_DP0_TP0": {}, "scheduler_DP1_TP1": {}}}


class Host:
    def __init__(self, folder):
        self.script, self.port, self.started = folder / "stand_in.py", free_port(), []
        self.script.write_text(STAND_IN)
        self.url = f"http://127.0.0.1:{self.port}"
        self.options = ["sglang.launch_server", "--port", str(self.port)]

    def start(self, options=None, before=(), below=RANKS, owner="", **variables):
        """`owner` is the title of the process that listens. The server's pid is returned."""
        time.sleep(0.02)  # A start time is counted in hundredths of a second.
        with contextlib.ExitStack() as stack:
            address = "127.0.0.1", self.port
            held = [stack.enter_context(socket.create_server(address)).fileno()] if owner else []
            told = {"BELOW": repr(below), "OWNER": owner, "HELD": " ".join(map(str, held))}
            server = subprocess.Popen(
                [*before, sys.executable, "-S", self.script, *(options or self.options)],
                env=os.environ | told | variables | {"PYTHONHOME": sys.base_prefix},
                stdout=subprocess.PIPE,
                pass_fds=held,
                start_new_session=True,
            )
        self.started.append(server)
        assert server.stdout.readline()
        return server.pid

    def dead_engine(self, *arguments, **options):
        tree = process_tree(self.start(*arguments, **options))
        assert tree.confirmed
        self.stop()
        return tree

    def successor(self, old, url=None):
        return next((found.pid for found in find_successor(old, url or self.url).processes), None)

    def stop(self):
        while self.started:
            with self.started.pop() as server:
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def host(tmp_path):
    yield (made := Host(tmp_path))
    made.stop()


@pytest.fixture
def pod():
    """What runs a command in a network namespace of its own."""
    for command in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        if shutil.which("unshare") and not subprocess.run([*command, "true"]).returncode:
            return command
    pytest.skip("no network namespace can be made")


@pytest.fixture
def cgroups(monkeypatch):
    """The cgroup of each process id. All others share the watchdog's."""
    monkeypatch.setattr(processes, "_cgroup_of", lambda pid: given.get(pid, "watchdog"))
    return (given := {})


@pytest.mark.parametrize(
    ("below", "owner", "ranks"),
    [
        (RANKS, "scheduler_TP0", [*RANKS]),
        (DP, "scheduler_DP0_TP0", [*DP["data_parallel_controller"]]),
        (RANKS | {"tokenizer_worker:7": {}}, "tokenizer_worker:7", [*RANKS]),
    ],
)
def test_every_rank_is_found_whichever_process_holds_the_port(host, below, owner, ranks):
    server = host.start(below=below, owner=owner)
    tree = find_engine(host.url)
    assert (tree.confirmed, tree.processes[0].pid, tree.ranks) == (True, server, ranks)
    assert tree.launcher[-3:] == tuple(host.options)


def test_the_parent_of_a_router_is_no_part_of_it(host):
    server = host.start(below=RANKS | {"router": {}}, owner="router")
    [router] = find_engine(host.url).processes
    assert router.pid != server


@pytest.mark.parametrize("own_group", [False, True])
def test_the_supervisor_that_inherits_a_rank_is_not_its_launcher(host, own_group):
    """One is another program, and the other is in Python and gives each child a process group."""
    reaper = (
        "import ctypes, os, subprocess, sys\n"
        "ctypes.CDLL(None).prctl(36, 1)\n"  # PR_SET_CHILD_SUBREAPER
        "engine = subprocess.Popen(sys.argv[1:], close_fds=False, stdout=subprocess.PIPE,"
        f" process_group={0 if own_group else None})\n"
        "engine.stdout.readline(), engine.kill(), engine.wait()\n"
        "os.close(int(os.environ['HELD']))\n"
    )
    python = "print(flush=True); import time; time.sleep(60)"
    reaper += python if own_group else "os.execlp('sh', 'sh', '-c', 'echo; sleep 60')"
    supervisor = host.start(before=[sys.executable, "-c", reaper], owner="scheduler_TP0")
    orphans = process_tree(supervisor).processes[1:]
    try:
        tree = find_engine(host.url)
        assert [found.pid for found in tree.processes] == [orphans[0].pid] and not tree.confirmed
    finally:
        for orphan in orphans:
            orphan.send_signal(signal.SIGKILL)


@pytest.mark.parametrize("more", [[], ["--tp", "2"]], ids=["equal", "changed"])
def test_the_engine_of_another_pod_is_not_ours(host, pod, more):
    old = host.dead_engine()
    host.start([*host.options, *more], before=pod, **{HOOK_VARIABLE: host.url})
    assert host.successor(old) is None and not may_be_starting(old, host.url, host.url)
    ours = host.start([*host.options, *more])
    assert host.successor(old) == ours and may_be_starting(old, host.url, host.url)


def test_a_command_that_starts_another_container_is_not_ours(host, pod):
    old = host.dead_engine()
    host.start(before=["sh", "-c", '"$@"; true', "sh", *pod])
    assert host.successor(old) is None


def test_a_process_whose_namespace_is_hidden_is_waited_for_and_not_adopted(host, monkeypatch):
    old, read = host.dead_engine(), processes._network_of
    hidden = host.start()
    monkeypatch.setattr(processes, "_network_of", lambda pid: "" if pid == hidden else read(pid))
    assert host.successor(old) is None and may_be_starting(old, host.url, host.url)


@pytest.mark.parametrize(
    ("listens", "asked", "is_ours"),
    [
        ("127.0.0.2", "127.0.0.1", False),
        ("127.0.0.2", "127.0.0.2", True),
        ("0.0.0.0", "127.0.0.2", True),
        ("127.0.0.1", "localhost", True),
    ],
)
def test_an_engine_must_listen_on_our_address(host, listens, asked, is_ours):
    old, url = host.dead_engine(), f"http://{asked}:{host.port}"
    new = host.start([*host.options, "--host", listens])
    assert host.successor(old, url) == (new if is_ours else None)
    assert may_be_starting(old, url, url) == is_ours


@pytest.mark.parametrize("options", [["serve.py"], ["sglang.launch_server", "--config", "a.yaml"]])
def test_a_command_that_names_no_address_must_be_in_the_old_cgroup(host, cgroups, options):
    old, url = replace(host.dead_engine(options), cgroup="ours"), "http://127.0.0.1:30000"
    cgroups[host.start(options)] = "theirs"
    assert host.successor(old, url) is None
    cgroups[ours := host.start(options)] = "ours"
    assert host.successor(old, url) == ours


def test_a_new_container_in_our_pod_is_found_before_it_has_ranks(host, cgroups):
    old = replace(host.dead_engine(), cgroup="old")
    cgroups[new := host.start(below={})] = "new"
    assert host.successor(old) == new


def test_a_container_of_its_own_is_followed_into_a_new_namespace_by_its_cgroup(host, pod, cgroups):
    cgroups[host.start(before=pod, owner=sys.executable)] = "ours"
    old = find_engine(host.url)
    host.stop()
    cgroups[host.start(before=pod)] = "theirs"
    assert host.successor(old) is None and may_be_starting(old, host.url, host.url)
    host.start(before=pod)
    assert host.successor(replace(old, cgroup="watchdog")) is None
    cgroups[ours := host.start(before=pod)] = "ours"
    assert host.successor(old) == ours
