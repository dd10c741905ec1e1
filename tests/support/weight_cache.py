"""A stand-in for SGLang's weight cache daemon, with the real one's command line and lifetime.

Like the real one, it has no title, refuses to start beside another, and has a worker that dies
with its launcher and removes its ready file only on SIGTERM.
"""

import os
import shlex
import sys
from pathlib import Path

import psutil

_MODULE = "sglang.srt.weight_cache.daemon"
_WORKER = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGKILL))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
with open(sys.argv[1] + ".new", "w") as file:
    file.write(str(os.getpid()))
os.rename(sys.argv[1] + ".new", sys.argv[1])
signal.sigwait([signal.SIGTERM])
os.unlink(sys.argv[1])
"""
_LAUNCHER = f"""
import os, subprocess, sys
template = os.environ["SGLANG_WEIGHT_CACHE_READY_TEMPLATE"]
ready = template.format(device_uuid="GPU-a")
if os.path.exists(ready):
    sys.exit("Weight cache daemon for GPU GPU-a is already running")
subprocess.run([sys.executable, "-S", "-c", {_WORKER!r}, ready])
"""


class WeightCache:
    def __init__(self, folder: Path):
        module = folder / f"{_MODULE.replace('.', '/')}.py"
        module.parent.mkdir(parents=True)
        module.write_text(_LAUNCHER)
        self.ready_file = folder / "GPU-a.ready"
        template = f"SGLANG_WEIGHT_CACHE_READY_TEMPLATE={folder}/{{device_uuid}}.ready"
        self.command = [
            "env",
            f"PYTHONPATH={folder}",
            template,
            sys.executable,
            "-S",
            "-m",
            _MODULE,
        ]

    def script(self, then: str, start: str = "{} &") -> list[str]:
        """A launch script that starts the daemon, waits until it is ready, and goes on."""
        wait = f"until [ -e {self.ready_file} ]; do sleep 0.02; done"
        return ["sh", "-c", f"{start.format(shlex.join(self.command))}\n{wait}\n{then}"]

    def worker(self) -> psutil.Process | None:
        if not os.path.exists(self.ready_file):
            return None
        return psutil.Process(int(self.ready_file.read_text()))


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
