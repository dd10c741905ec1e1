"""Plays a case of tests/data/stacks with real processes, real py-spy and a stand-in `nvidia-smi`.

The simulator is the HTTP server, and the parent of one process for each rank.
"""

import contextlib
import fcntl
import json
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from .clients import CHAT, HELLO, http
from .product import Product
from .receiver import Receiver
from .shared import ROOT
from .simulator import Simulator
from .waiting import wait_for

_STACKS = ROOT / "tests/data/stacks"
CASES = [json.loads(line) for line in (_STACKS / "cases.jsonl").read_text().splitlines()]
_START_RANKS_THEN_SERVE = """
import json, os, sys
sys.path.insert(0, sys.argv[1])
import rank
ranks = [rank.start(title, each) for title, each in json.loads(sys.argv[2]).items()]
for process in ranks:
    os.set_inheritable(process.stdin.fileno(), True)
os.execv(sys.argv[3], sys.argv[3:])
"""


@contextlib.contextmanager
def lock_ranks(kind):
    """A worker reports every rank on its host, so its test must not meet those of another."""
    with Path(tempfile.gettempdir(), "sglang-watchdog-ranks.lock").open("a") as lock:
        fcntl.flock(lock, kind)
        yield


def arguments_of(titles):
    """What `/server_info` says of an engine with these ranks."""
    stages = sum("_PP" in title for title in titles) or 1
    dp_size = len({title.split("_DP")[1].split("_")[0] for title in titles if "_DP" in title}) or 1
    sizes = {"tp_size": len(titles) // stages, "pp_size": stages, "dp_size": dp_size}
    return sizes | {"enable_dp_attention": dp_size > 1}


class GpuEngine(Simulator):
    def __init__(self, ranks, scratch, *flags):
        arguments = arguments_of(ranks)
        info = ("--server-info", json.dumps(arguments), "--dp-size", arguments["dp_size"])
        super().__init__(*info, *flags)
        launcher = [sys.executable, "-c", _START_RANKS_THEN_SERVE, str(_STACKS)]
        self.command = [*launcher, json.dumps(ranks), *self.command]
        self.ranks, self.processes, self._gpus = ranks, {}, scratch / "gpus.json"
        path = f"{_STACKS / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.with_gpus = {"GPUS": str(self._gpus), "PATH": path}

    def start(self, wait=True):
        def all_wait():
            children = psutil.Process(self.process.pid).children()
            self.processes = {child.cmdline()[0]: child for child in children if child.cmdline()}
            return self.processes.keys() == self.ranks.keys() and all(c.nice() for c in children)

        self._lock = contextlib.ExitStack()
        self._lock.enter_context(lock_ranks(fcntl.LOCK_SH))
        super().start(wait)
        wait_for(all_wait, 60, "the ranks")
        self.show_gpus(dict.fromkeys(self.ranks, "working"))
        return self

    def stop(self):
        for process in self.processes.values():
            with contextlib.suppress(psutil.Error):
                process.kill()
        super().stop()
        self._lock.close()

    def show_gpus(self, states):
        rows = [[state, self.processes[title].pid] for title, state in states.items()]
        (new := self._gpus.with_suffix(".new")).write_text(json.dumps(rows))
        new.replace(self._gpus)

    def go_silent(self):
        self.wedge()
        for process in self.processes.values():
            Path(f"/proc/{process.pid}/fd/0").write_text("\n")
        self.show_gpus({title: rank["gpu"] for title, rank in self.ranks.items()})


def _stream(url, tokens):
    request = HELLO | {"stream": True, "simulate": {"content": "word " * 9000, "delay": 0.05}}
    with (
        contextlib.suppress(httpx.HTTPError),
        http.stream("POST", url + CHAT, json=request, timeout=600) as response,
    ):
        tokens.extend(time.time() for line in response.iter_lines() if "word" in line)


class Outcome(NamedTuple):
    restarted_after: float | None
    """The seconds from the last token to the restart, if there was one."""
    paged: str
    """The summaries of its pages."""
    reasons: Counter
    """How often the status gave each reason while the engine was silent."""


def watch(engine, *flags, serve_for, watch_for, env=None):
    """Let an engine serve behind the watchdog, and then go silent."""
    with tempfile.TemporaryDirectory() as folder, Receiver() as pager:
        restarted, tokens, reasons = Path(folder, "restarted"), [], Counter()
        flags = (*flags, "--webhook", pager.url, "--restart-command", f"touch {restarted}")
        with engine, Product(engine.url, *flags, env=env) as product:
            product.wait_state("healthy")
            threading.Thread(target=_stream, args=(product.url, tokens), daemon=True).start()
            wait_for(lambda: tokens)
            time.sleep(serve_for)
            engine.go_silent()
            deadline = time.time() + watch_for
            while not restarted.exists() and time.time() < deadline:
                reasons[product.status()["reason_code"]] += 1
                time.sleep(0.5)
            if restarted.exists():
                seconds = restarted.stat().st_mtime - tokens[-1]
                return Outcome(seconds, pager.wait_for_page("wedge")["summary"], reasons)
            engine.heal()
            product.wait_state("healthy")
            paged = " ".join(page["summary"] for page in pager.pages("wedge", "firing"))
            return Outcome(None, paged, reasons)


def play(case, *flags, serve_for=10.0, watch_for=None, gpus=True):
    """Returns the seconds from the last token to the restart, or None, and the page's summary."""
    with tempfile.TemporaryDirectory() as folder:
        engine = GpuEngine(case["ranks"], Path(folder))
        watch_for = watch_for or case["expect"].get("healthy_for", 330)
        env = engine.with_gpus if gpus else {}
        return watch(engine, *flags, serve_for=serve_for, watch_for=watch_for, env=env)[:2]
