"""Reads the kernel's counters of what a process has done: CPU, sleep and I/O. Calls block.

A process's helpers are those below it that have no engine title, such as compilers and tokenizer
workers. Their work counts as its own.
"""

import contextlib
import mmap
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from time import monotonic

import msgspec
import psutil

from .sockets import bytes_by_socket

MAX_HELPERS = 512
MAX_RUNNING_THREADS = 64
_COMPILER = re.compile(
    r"nvcc|cicc|ptxas|nvlink|fatbinary|cudafe\+\+|tileiras|hipcc|cc1(?:plus)?|lto1"
    r"|(?:gcc|g\+\+|c\+\+|cc|clang(?:\+\+)?|opt|llc)(?:-\d+)?|ld(?:\.\w+)?"
)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".tensors", ".distcp")
_THREAD = re.compile(rb"^State:\s+(\w).*^voluntary_ctxt_switches:\s+(\d+)", re.M | re.S)
_OWN_ID = re.compile(rb"^NSpid:.*\s(\d+)$", re.M)
_NOT_DATA = ("/proc/", "/sys/", "/dev/")


class ProcessUsage(msgspec.Struct, frozen=True):
    """Of the counters, only the change between two readings means anything."""

    at: float
    """A reading of `time.monotonic` on the process's own host."""
    sleeps: int | None = None
    """How often the main thread has gone to sleep. None unless it is asleep now."""
    running: dict[int, int] = {}
    """The same count for each thread that is using a CPU now, or is waiting for one."""
    cpu_seconds: float = 0.0
    bytes_read: int = 0
    """From a disk, or by page faults on mapped files."""
    bytes_read_by_calls: int = 0
    """From anything, so also from the page cache, a network mount, a pipe or `/proc`."""
    bytes_sent: int = 0
    bytes_received: int = 0
    has_weights_open: bool = False
    reads_a_file: bool = False
    """It has an ordinary file open for reading only."""
    helper_runs: bool = False
    compiler: str | None = None
    """The name of a helper that is a compiler."""


def read_usage(pids: Collection[int], *, network: bool = False) -> dict[int, ProcessUsage]:
    """A process that has gone is left out. Network bytes cost more, and are read on demand."""
    children: dict[int, list[psutil.Process]] = defaultdict(list)
    for pid in psutil.pids() if pids else ():
        with contextlib.suppress(psutil.Error):
            if pid not in pids:
                process = psutil.Process(pid)
                children[process.ppid()].append(process)
    sockets, found = bytes_by_socket() if network else {}, {}
    for pid in pids:
        helpers = list(children[pid])
        for helper in helpers:  # The list grows as it is read, so it reaches every descendant.
            helpers += children[helper.pid][: max(0, MAX_HELPERS - len(helpers))]
        with contextlib.suppress(psutil.Error):
            found[pid] = _usage(psutil.Process(pid), helpers, sockets)
    return found


def _usage(
    process: psutil.Process, helpers: list[psutil.Process], sockets: Mapping[int, tuple[int, int]]
) -> ProcessUsage:
    family = (process, *helpers)
    threads = {tid: thread for member in family for tid, thread in _threads(member.pid)}
    running = {tid: sleeps for tid, (state, sleeps) in threads.items() if state == "R"}
    state, sleeps = threads.get(process.pid, ("X", 0))
    files = dict(file for member in family for file in _open_files(member.pid))
    reads = list(map(_bytes_read, family))
    carried = [sockets.get(int(file[8:-1]), (0, 0)) for file in files if file[:8] == "socket:["]
    return ProcessUsage(
        monotonic(),
        # A sandboxed kernel may report 0 for ever, which would make any wait look like a hang.
        sleeps if state == "S" and sleeps else None,
        dict(list(running.items())[:MAX_RUNNING_THREADS]),
        sum(map(_cpu_seconds, family)),
        sum(from_disk for from_disk, _ in reads),
        sum(by_calls for _, by_calls in reads),
        sum(sent for sent, _ in carried),
        sum(received for _, received in carried),
        any(file.endswith(_WEIGHTS) for file in files),
        any(only and f[0] == "/" and not f.startswith(_NOT_DATA) for f, only in files.items()),
        any(helper.pid in running for helper in helpers),
        next(filter(None, map(_as_compiler, helpers)), None),
    )


def _threads(pid: int) -> Iterator[tuple[int, tuple[str, int]]]:
    """Each thread's id, with its state letter and how often it has gone to sleep."""
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                if found := _THREAD.search((thread / "status").read_bytes()):
                    yield int(thread.name), (found[1].decode(), int(found[2]))


def running_threads(pid: int) -> set[int]:
    """The threads that use a CPU or wait for one, by their ids in the process's PID namespace."""
    found = set()
    for tid, (state, _) in _threads(pid):
        with contextlib.suppress(OSError):
            if state == "R":
                own = _OWN_ID.search(Path(f"/proc/{pid}/task/{tid}/status").read_bytes())
                found.add(int(own[1]) if own else tid)
    return found


def _open_files(pid: int) -> Iterator[tuple[str, bool]]:
    """Each file, and whether it is open for reading only.

    Unlike psutil, this never touches a file itself, which blocks on a dead network mount.
    """
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                yield os.readlink(descriptor), not descriptor.lstat().st_mode & stat.S_IWUSR


def _cpu_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        times = process.cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0.0


def _bytes_read(process: psutil.Process) -> tuple[int, int]:
    """The two counts of `ProcessUsage`. Some bytes are in both."""
    from_disk = by_calls = 0
    with contextlib.suppress(psutil.Error, OSError):
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        from_disk = int(fields[9]) * mmap.PAGESIZE
        counters = process.io_counters()
        from_disk, by_calls = from_disk + counters.read_bytes, counters.read_chars
    return from_disk, by_calls


def _as_compiler(helper: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error):
        status = helper.status()
        can_run = status not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
        if can_run and _COMPILER.fullmatch(name := helper.name()):
            return name
        # These two can wait for ever with nothing to build, so they count only while they work.
        runs = status == psutil.STATUS_RUNNING
        if helper.name() == "ninja" and (runs or helper.children()):
            return "ninja"
        if runs and "compile_worker" in " ".join(helper.cmdline()):
            return "inductor"
    return None
