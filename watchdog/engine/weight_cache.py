"""Finds SGLang's weight cache daemon, which keeps weights on the GPUs between two engines.

It sets no process title. Its launcher is known by its command line, and the workers that hold
the weights only by being the launcher's children. Every call blocks.
"""

import contextlib
from itertools import pairwise

import psutil

DAEMON_MODULE = "sglang.srt.weight_cache.daemon"


def daemon_pids() -> set[int]:
    """The launchers that can be seen on this host, with every process below them."""
    found: set[int] = set()
    with contextlib.suppress(OSError):
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if ("-m", DAEMON_MODULE) in pairwise(process.cmdline()):
                    found |= {pid, *(each.pid for each in process.children(recursive=True))}
    return found
