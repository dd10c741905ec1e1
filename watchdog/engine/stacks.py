"""Samples the engine's processes without pausing them: stacks with py-spy, and their usage."""

import shutil
import sysconfig
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from .processes import EngineProcess, ProcessStatus
from .programs import run_program
from .usage import ProcessUsage, read_usage, running_threads

MAX_FRAMES = 64
MAX_OTHER_THREADS = 4
GRANT = (
    "Stacks cannot be sampled: give the watchdog CAP_SYS_PTRACE, or run it as root, in the "
    "engine's PID namespace."
)

Frames = tuple[str, ...]
"""The frames of one thread, innermost first."""


class Stack(msgspec.Struct, frozen=True):
    """One reading of one process."""

    name: str
    status: ProcessStatus = ProcessStatus.RUNNING
    frames: Frames = ()
    """The main thread's. It is empty if they could not be read."""
    forbidden: bool = False
    holds_gil: bool = False
    other_threads: tuple[Frames, ...] = ()
    """The other Python threads that are running."""
    pid: int = 0
    usage: ProcessUsage | None = None
    """None if the process has ended."""


class Dump(NamedTuple):
    frames: Frames = ()
    holds_gil: bool = False
    other_threads: tuple[Frames, ...] = ()


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    short_filename: str | None = None


class _Thread(msgspec.Struct):
    pid: int
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None
    owns_gil: bool = False

    def described(self) -> Frames:
        frames = self.frames[:MAX_FRAMES]
        return tuple(f"{f.name} ({f.short_filename or f.filename}:{f.line})"[:300] for f in frames)


def parse_dump(dump: bytes, running: Collection[int] = ()) -> Dump:
    """Read the output of `py-spy dump --json`. `running` has the ids of the threads that run.

    py-spy's own word on that is not used: in another PID namespace it calls every thread active.
    """
    try:
        threads = msgspec.json.decode(dump, type=list[_Thread])
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return Dump()
    named = [t for t in threads if t.thread_name == "MainThread" or t.os_thread_id == t.pid]
    main = (named or threads[-1:] or [_Thread(0, [])])[0]
    runs = (t for t in threads if t.owns_gil or t.os_thread_id in running)
    others = [thread.described() for thread in runs if thread is not main]
    return Dump(main.described(), main.owns_gil, tuple(others[:MAX_OTHER_THREADS]))


def sample(
    processes: Sequence[EngineProcess], *, frames: bool = True, network: bool = False
) -> list[Stack]:
    """This call blocks. With `frames` off it reads only the usage."""
    py_spy = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    statuses = {process.pid: process.status() for process in processes}
    live = [pid for pid, status in statuses.items() if status is not ProcessStatus.DEAD]
    usages = read_usage(live, network=network)

    def read(process: EngineProcess) -> Stack:
        pid, done = process.pid, None
        if frames and py_spy and pid in live:
            done = run_program([py_spy, "dump", "--nonblocking", "--json", "--pid", str(pid)])
        dump = parse_dump(done.stdout, running_threads(pid)) if done else Dump()
        complaint = done.stderr.lower() if done else b""
        forbidden = b"permission denied" in complaint or b"not permitted" in complaint
        return Stack(
            process.name,
            statuses[pid],
            dump.frames,
            forbidden,
            dump.holds_gil,
            dump.other_threads,
            pid,
            usages.get(pid),
        )

    with ThreadPoolExecutor(8, "py-spy") as pool:
        return list(pool.map(read, processes))
