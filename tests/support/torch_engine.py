"""The simulator's HTTP server as the parent of two real PyTorch ranks, which share one card."""

import contextlib
import fcntl
import functools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil
import pytest

from sglang_watchdog.engine.gpu import read_gpus

from .hangs import lock_ranks
from .simulator import Simulator
from .waiting import wait_for

PYTHON = os.environ.get("TORCH_PYTHON", sys.executable)
_DESCRIBE = """
import json, setproctitle, torch
card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
nccl = card and ".".join(map(str, torch.cuda.nccl.version()))
print(json.dumps({"card": card, "torch": torch.__version__, "nccl": nccl}))
"""
_START_RANKS_THEN_SERVE = '"$0" "$1" 0 "$2" & "$0" "$1" 1 "$2" & shift 2; exec "$@"'


@functools.cache
def hardware():
    """The card's name, which is None without one, and the versions. Skips without PyTorch."""
    done = subprocess.run([PYTHON, "-c", _DESCRIBE], capture_output=True, text=True)
    if done.returncode:
        pytest.skip("needs torch and setproctitle, here or in the interpreter TORCH_PYTHON")
    return json.loads(done.stdout)


class TorchEngine(Simulator):
    """It serves with the step `load` of `torch_rank.Rank`, until it goes silent in `fault`."""

    def __init__(self, load, fault, folder):
        device = "cuda" if hardware()["card"] else "cpu"
        super().__init__("--server-info", json.dumps({"tp_size": 2, "device": device}))
        script = Path(__file__).with_name("torch_rank.py")
        self.command = ["sh", "-c", _START_RANKS_THEN_SERVE, PYTHON, script, folder, *self.command]
        self.readings = {"serving": [], "silent": []}
        self._load, self._fault, self._folder = load, fault, folder
        self._phase, self._ranks, self._cleanup = "serving", [], contextlib.ExitStack()

    def start(self, wait=True):
        self._cleanup.enter_context(lock_ranks(fcntl.LOCK_SH))
        self._set_step(self._load)
        super().start(wait)
        self._ranks = psutil.Process(self.process.pid).children()
        try:
            wait_for(self._both_serve, 120, "the ranks")
        except BaseException:
            self.stop()
            raise
        threading.Thread(target=self._record, daemon=True).start()
        return self

    def stop(self):
        self._phase = None
        for rank in self._ranks:
            with contextlib.suppress(psutil.Error):
                for process in (*rank.children(recursive=True), rank):
                    process.kill()
        super().stop()
        psutil.wait_procs(self._ranks, 10)
        self._cleanup.close()

    def go_silent(self):
        self.wedge()
        self._phase = "silent"
        if self._fault == "stopped_rank":
            next(rank for rank in self._ranks if rank.cmdline()[0].endswith("TP1")).suspend()
        else:
            self._set_step(self._fault)

    def _both_serve(self):
        assert all(rank.status() != psutil.STATUS_ZOMBIE for rank in self._ranks), "a rank exited"
        return len(list(self._folder.glob("served-*"))) == 2

    def _set_step(self, name):
        (new := self._folder / "next-step").write_text(name)
        new.replace(self._folder / "step")

    def _record(self):
        """Once a second, note what the watchdog's own reader gives for the ranks' card."""
        while phase := self._phase:
            for gpu in read_gpus()[:1]:
                self.readings[phase].append(msgspec.structs.astuple(gpu)[2:-1])
            time.sleep(1)
