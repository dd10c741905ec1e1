"""What real processes are seen to do, and programs that do not end."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from sglang_watchdog.checks.health.rules.activity import Activity, observe
from sglang_watchdog.checks.health.rules.gpu_work import GpuState
from sglang_watchdog.engine import programs
from sglang_watchdog.engine.processes import process_tree
from sglang_watchdog.engine.stacks import Stack, sample
from sglang_watchdog.engine.usage import read_usage
from support.waiting import wait_for

REREAD = "while os.pread(f.fileno(), 1024, 0): time.sleep(0.02)"


@contextlib.contextmanager
def rank(code):
    """A process that runs `code`. Gives a function that says what it does in the next moment."""
    command = [sys.executable, "-S", "-c", f"import os, time\nprint(flush=True)\n{code}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:

        def read():
            usage = read_usage([process.pid], network=True)[process.pid]
            return Stack("scheduler_TP0", frames=("step (a.py:1)",), pid=process.pid, usage=usage)

        def activity():
            before = read()
            time.sleep(0.2)
            return observe(before, read(), GpuState.IDLE, is_rank=True).activity

        try:
            process.stdout.readline()
            yield activity
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def assert_seen(code, expected):
    with rank(code) as activity:
        wait_for(lambda: activity() is expected, 10, f"the process to be {expected}")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("time.sleep(60)", Activity.ASLEEP),
        ("while 1: time.sleep(0.02)", Activity.AWAKE),
        ("while 1: pass", Activity.USING_CPU),
        ("os.fork() and time.sleep(60)\nwhile 1: pass", Activity.USING_CPU),
        (f"f = open({sys.executable!r}, 'rb', 0)\n{REREAD}", Activity.READING),
        (f"f = open('/proc/self/status', 'rb', 0)\n{REREAD}", Activity.AWAKE),
    ],
    ids=["sleeps", "polls", "loops", "has a helper that loops", "reads slowly", "watches itself"],
)
def test_a_process_is_known_by_what_it_uses(code, expected):
    assert_seen(code, expected)


@pytest.mark.parametrize(
    ("name", "expected"), [("ptxas", "compiling"), ("ninja", "asleep"), ("nap", "asleep")]
)
def test_a_compiler_is_found_below_a_shell(tmp_path, name, expected):
    program = tmp_path / name
    program.symlink_to(shutil.which("sh"))
    os.mkfifo(never := tmp_path / "never")
    assert_seen(f"os.system(\"{program} -c 'read x < {never}'; true\")", Activity(expected))


@pytest.mark.parametrize(
    ("echoes", "expected"), [(False, Activity.READING), (True, Activity.AWAKE)]
)
def test_a_download_is_work_and_a_conversation_is_not(echoes, expected):
    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            while True:
                connection.sendall(bytes(4096))
                time.sleep(0.02)
                if echoes:
                    connection.recv(1 << 16)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        code = f"import socket\ns = socket.create_connection({listener.getsockname()})\n"
        code += f"while data := s.recv(1 << 16): {'s.sendall(data)' if echoes else 'pass'}"
        assert_seen(code, expected)


@pytest.mark.parametrize("launcher", [(), ("unshare", "--pid", "--fork")])
def test_only_a_thread_that_runs_is_reported_in_any_pid_namespace(launcher):
    code = (
        "import hashlib, threading, time\n"
        "def naps(): time.sleep(60)\n"
        "def works(): hashlib.pbkdf2_hmac('sha1', b'', b'', 1 << 30)\n"
        "for each in naps, works: threading.Thread(target=each).start()\n"
        "print(flush=True); time.sleep(60)"
    )
    command = [*launcher, sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        if not process.stdout.readline():
            pytest.skip("this user may not make a PID namespace")
        try:
            pid = (psutil.Process(process.pid).children() or [process])[0].pid
            [found] = sample([process_tree(pid, is_child=True).processes[0]])
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    if found.forbidden:
        pytest.skip("this user may not sample stacks")
    assert [frames[0].split()[0] for frames in found.other_threads] == ["works"]


def test_a_process_that_has_gone_is_left_out():
    with subprocess.Popen(["true"]) as process:
        process.wait()
    assert read_usage([process.pid]) == {}


def test_a_program_that_cannot_be_killed_is_abandoned_and_not_started_again(monkeypatch):
    """A process in the driver ignores SIGKILL. Here the signal is not sent."""
    command = ["sleep", "61.5"]

    def copies():
        return [each for each in psutil.Process().children() if each.cmdline() == command]

    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "kill", lambda _: None)
        assert [programs.run_program(command, 0.1) for _ in range(3)] == [None] * 3
    [stuck] = copies()
    stuck.kill()
    assert programs.run_program(["echo", "ok"]).stdout == b"ok\n"
