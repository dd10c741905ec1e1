"""A real SGLang server on the CPU. It needs 3.5 GiB and both cores, so one runs at a time.

Tests that use it carry `pytestmark = ENGINE_TEST`. That lifts pytest's time limit, since the wait
for the lock may be long; every other wait here has a deadline of its own.
"""

import contextlib
import fcntl
import os
import subprocess
import tempfile
import urllib.request
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from .shared import ROOT
from .waiting import free_port, free_ports, wait_for

ENGINE_TEST = [pytest.mark.engine, pytest.mark.timeout(0)]
SCRIPTS = ROOT / "tests/real_engine"
HOME = Path(os.environ.get("ENGINE_HOME") or Path.home() / ".cache/sglang-cpu")
MODEL = "smol"
RELEASE = os.environ.get("ENGINE_RELEASE", "0.5.23")
START_LIMIT = 900.0
_LOCK = Path(tempfile.gettempdir(), "sglang-watchdog-engine.lock")
_MARK = "REAL_ENGINE_RUN"


@dataclass
class RealEngine:
    port: int
    command: list[str]
    mark: str
    log: Path | str = os.devnull
    server: subprocess.Popen | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def processes(self):
        """Every live process that `command` started, orphans included, known by its environment."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self.mark:
                    found.append(process)
        return found

    def process(self, name):
        """The process titled `sglang::<name>`."""
        [found] = [p for p in self.processes() if p.cmdline()[:1] == [f"sglang::{name}"]]
        return found

    def is_ready(self):
        try:
            route = "/readiness" if "router" in self.command else "/ping"
            with urllib.request.urlopen(self.url + route, timeout=5):
                return True
        except OSError:
            return False

    def start(self):
        """Run `command`, without waiting for the engine to load."""
        with open(self.log, "ab") as output:
            self.server = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_ready(self):
        wait_for(lambda: self.server.poll() is not None or self.is_ready(), START_LIMIT, "SGLang")
        assert self.server.poll() is None, f"SGLang exited while starting; its log is {self.log}"

    def kill(self):
        def all_gone():
            left = self.processes()
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            return not left

        wait_for(all_gone, 60, "the engine's processes to end")
        if self.server:
            self.server.wait()


@contextlib.contextmanager
def reserved_engine(*arguments):
    """Hold the lock and give an engine's `command` without starting it, for use under `run`.

    Whatever the command started is killed at the end.
    """
    with _alone(engine := _single(*arguments)):
        yield engine


@contextlib.contextmanager
def real_pair(logs, *arguments, router=True):
    """Start a prefill server, a decode server and their router, and give them by name.

    The prefill server's bootstrap port is two above its own.
    """
    script, base, parts = SCRIPTS / "run-pair-cpu", free_ports(5), {}
    for name, port in ("prefill", base + 1), ("decode", base + 2), ("router", base):
        mark = uuid.uuid4().hex
        command = [*_marked(mark), str(script), name, str(base)]
        command += arguments if name != "router" else ()
        parts[name] = RealEngine(port, command, mark, logs / f"{name}.log")
    with _alone(*parts.values()):
        _start(parts["prefill"], parts["decode"])
        if router:
            _start(parts["router"])
        else:
            del parts["router"]
        yield parts


@contextlib.contextmanager
def real_replicas(logs):
    """Start two engines with one rank each. They sleep when idle, and each has its own core."""
    engines = []
    for core in range(2):
        bound = f"SGLANG_CPU_OMP_THREADS_BIND={core}"
        engines.append(_single("--tp", "1", "--sleep-on-idle", variables=[bound]))
        engines[-1].log = logs / f"replica-{core}.log"
    with _alone(*engines):
        _start(*engines)
        yield engines


def _single(*arguments, variables=()):
    script, port, mark = SCRIPTS / "run-sglang-cpu", free_port(), uuid.uuid4().hex
    command = [*_marked(mark, *variables), str(script), "--port", str(port), *arguments]
    return RealEngine(port, command, mark)


@contextlib.contextmanager
def _alone(*engines):
    """Hold the lock, and kill these engines before it is released."""
    with _LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            for engine in engines:
                engine.kill()


def _marked(mark, *variables):
    # Without SPT_NOENV, setting a process title overwrites the environment that holds the mark.
    return ["env", f"{_MARK}={mark}", "SPT_NOENV=1", *variables, "bash"]


def _start(*engines):
    for engine in engines:
        engine.start()
    for engine in engines:
        engine.wait_ready()


@contextlib.contextmanager
def real_engine(*arguments, log=os.devnull):
    """Start an engine, with its output in the file `log`, and wait until it has warmed up."""
    with reserved_engine(*arguments) as engine:
        engine.log = log
        _start(engine)
        server = engine.server
        try:
            yield engine
        finally:
            server.kill()
            server.wait()
