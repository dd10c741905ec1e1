"""A watchdog that is upgraded, and clients that note every request which it loses."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import psutil
import pytest

from .clients import CHAT
from .product import Product
from .shared import ROOT
from .simulator import Simulator
from .waiting import wait_for


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


class Upgradable(Product):
    """It keeps the serving processes that upgrades have replaced, and those that they started."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.replaced, self.successors = [], []

    def wait_until_old_has_ended(self, limit=15):
        wait_for(lambda: is_gone(self.replaced[-1]), limit, "the old process to end")
        assert self.process.poll() is None

    def upgrade(self, **options):
        self.replaced.append(psutil.Process(self.pid))
        done = self.cli("upgrade", "--json", timeout=240, **options)
        assert done.returncode == 0, done.stderr
        answer = json.loads(done.stdout)
        self._follow(answer["new"]["pid"])
        return answer

    def upgrade_in_words(self):
        old, done = self.pid, self.cli("upgrade", timeout=240)
        assert done.returncode == 0, done.stderr
        self._follow(wait_for(lambda: self._answering_pid() != old and self._answering_pid()))
        return " ".join(done.stdout.split())

    def _follow(self, pid):
        self.successors.append(psutil.Process(pid))
        wait_for(lambda: self._answering_pid() == pid, 30, "the new process")

    def _answering_pid(self):
        with contextlib.suppress(httpx.TransportError):
            return self.get("/api/status")["pid"]


class Stream(threading.Thread):
    """One streamed chat request, read in the background."""

    def __init__(self, url, request):
        super().__init__(daemon=True)
        self._url, self._request = url + CHAT, request | {"stream": True}
        self.events, self.failure = [], None
        self.start()

    def run(self):
        options = {"json": self._request, "timeout": 600, "trust_env": False}
        try:
            with httpx.stream("POST", self._url, **options) as response:
                for line in response.raise_for_status().iter_lines():
                    if line.startswith("data: "):
                        self.events.append(line.removeprefix("data: "))
        except httpx.HTTPError as error:
            self.failure = error

    def begun(self):
        wait_for(lambda: len(self.events) > 1, 120, "the stream's first tokens")
        return self

    def text(self):
        """Wait for its end, which must be a proper one."""
        self.join(600)
        assert self.failure is None and self.events[-1] == "[DONE]", self.failure or self.events[-1]
        events = [json.loads(event) for event in self.events[:-1]]
        assert not [event for event in events if "error" in event]
        return "".join(c["delta"].get("content") or "" for e in events for c in e["choices"])


@contextlib.contextmanager
def arriving(url, request, pause=0.0):
    """Two clients that never retry, one with keep-alive. It gives each request's outcome."""
    outcomes, done = [], threading.Event()

    def ask(headers):
        with httpx.Client(trust_env=False, timeout=300, headers=headers) as client:
            while not done.wait(pause):
                try:
                    outcomes.append(client.post(url + CHAT, json=request).status_code)
                except httpx.HTTPError as error:
                    outcomes.append(repr(error))

    clients = [threading.Thread(target=ask, args=[h]) for h in ({}, {"Connection": "close"})]
    for client in clients:
        client.start()
    try:
        yield outcomes
    finally:
        done.set()
        for client in clients:
            client.join()


class Installation:
    """A virtual environment into which this checkout is installed from a wheel."""

    def __init__(self, folder):
        search = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._uv = shutil.which("uv", path=search) or pytest.skip("uv is not installed")
        self._folder, self._venv = folder, folder / "venv"
        self.program = str(self._venv / "bin/sglang-watchdog")
        self._run("venv", "--python", sys.executable, self._venv)

    def build(self, version):
        source = self._folder / version
        shutil.copytree(ROOT / "watchdog", source / "watchdog")
        for name in "README.md", "LICENSE":
            shutil.copy(ROOT / name, source)
        lines = (ROOT / "pyproject.toml").read_text().splitlines()
        lines = [f'version = "{version}"' if x.startswith("version = ") else x for x in lines]
        (source / "pyproject.toml").write_text("\n".join(lines))
        self._run("build", "--wheel", "--out-dir", source / "dist", source)
        return next((source / "dist").glob("*.whl"))

    def install(self, wheel):
        self._run("pip", "install", "--python", self._venv, wheel)

    def _run(self, *words):
        subprocess.run([self._uv, "--quiet", *map(str, words)], check=True, cwd=self._folder)


@contextlib.contextmanager
def running(*flags, **options):
    """A simulator under `run`, once it is healthy."""
    engine = Simulator()
    with Upgradable(engine.url, *flags, command=engine.command, **options) as product:
        product.wait_state("healthy")
        yield engine, product
