"""The engine's parent under `run`: it leaves no process of the engine behind, whatever happens.

Ranks outlive a killed parent and keep the GPUs, and a watchdog that got SIGKILL cleans up nothing.
So this small program stands between the two, in a session of its own. It adopts every orphan of
the engine, and kills them all when the engine's main process ends or the watchdog's socket closes.
It exits only once they are gone.

SGLang's weight cache daemon is there to outlive the engine. If the engine's command has started
one, this program stays as its parent, and ends it only when the watchdog's socket closes.

It is run as a script with the standard library alone. It outlasts upgrades of the watchdog, so
later releases must still speak this protocol. On the socket, whose number is its argument:

    in:  the command as a JSON line, then one byte for each signal to pass on, or 0 to kill the
         engine and keep the daemon
    out: {"pid": N} or {"error": TEXT}, then {"status": N}, then {"kept": true} if only a daemon
         is left, as JSON lines
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from itertools import pairwise

KILL_ENGINE = 0
_DAEMON_ARGUMENTS = (b"-m", b"sglang.srt.weight_cache.daemon")
_DAEMON_GRACE = 3.0
"""A daemon's workers look for a signal once a second, and its launcher for their end."""
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def become_subreaper() -> None:
    """From now on this process adopts the orphans below it."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _send(control: socket.socket, **message: object) -> None:
    with contextlib.suppress(OSError):
        control.sendall(json.dumps(message).encode() + b"\n")


def _wake_on_signals() -> int:
    """Catch the signals sent to a whole service. If ignored, the engine would ignore them too."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    for name in ("CHLD", "TERM", "INT", "HUP", "QUIT", "USR1", "USR2"):
        signal.signal(signal.Signals[f"SIG{name}"], lambda *_: None)
    return readable


def _has_ended(engine: int) -> bool:
    """Reap adopted orphans. The engine stays a zombie, so that its id cannot be reused."""
    while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if ended.si_pid == engine:
            return True
        os.waitpid(ended.si_pid, 0)
    return False


def _forward_signals(engine: int, control: socket.socket, wake: int) -> None:
    while not _has_ended(engine):
        if wake in select.select([control.fileno(), wake], [], [])[0]:
            os.read(wake, 512)
        elif numbers := control.recv(64):
            for number in numbers:
                if number == KILL_ENGINE:
                    return
                os.kill(engine, number)
        else:
            return


def _parents() -> dict[int, int]:
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            found[int(name)] = int(stat.read().rpartition(b")")[2].split()[1])
    return found


def _children(parents: Mapping[int, int], of: Collection[int]) -> set[int]:
    return {pid for pid, parent in parents.items() if parent in of}


def _descendants(parents: Mapping[int, int]) -> set[int]:
    found: set[int] = set()
    generation = {os.getpid()}
    while generation := _children(parents, generation) - found:
        found |= generation
    return found


def _is_daemon(pid: int) -> bool:
    """Whole arguments are compared, so a shell whose script names the daemon is not one."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
        return _DAEMON_ARGUMENTS in pairwise(command.read().split(b"\0"))
    return False


def _kill_children(engine: int | None, control: socket.socket, *, keep_daemons: bool) -> bool:
    """Signal only this process's own children, whose ids are safe until it reaps them.

    As each dies, this process adopts its children, including any that left the process group.
    Returns whether a daemon is left.
    """
    with contextlib.suppress(ChildProcessError):
        while True:
            children = _children(_parents(), [os.getpid()])
            kept = set(filter(_is_daemon, children - {engine})) if keep_daemons else set()
            if kept and kept == children:
                return True
            for pid in children - kept:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == engine:
                    _send(control, status=os.waitstatus_to_exitcode(ended[1]))
                    engine = None
            time.sleep(0.05)
    return False


def _kill_engine(engine: int, control: socket.socket) -> bool:
    """Kill everything but a daemon, and return whether one is left."""
    # A daemon that a script has started is in the engine's process group.
    if not any(map(_is_daemon, _descendants(_parents()) - {engine})):
        with contextlib.suppress(OSError):
            os.killpg(engine, signal.SIGKILL)
    return _kill_children(engine, control, keep_daemons=True)


def _has_children() -> bool:
    """Reap the children that have ended, and return whether any is left."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False


def _keep_daemons(control: socket.socket, wake: int) -> None:
    """Wait until the daemons have ended by themselves, or the watchdog's socket closes."""
    while _has_children():
        if wake in select.select([control.fileno(), wake], [], [])[0]:
            os.read(wake, 512)
        elif not control.recv(64):
            return


def _stop_daemons(control: socket.socket) -> None:
    """Send the workers SIGTERM first, on which they remove their sockets.

    An engine that finds the socket of a dead worker refuses to start. The launcher would not pass
    the signal on, and its own death kills the workers.
    """
    parents = _parents()
    for worker in _descendants(parents) - set(parents.values()):
        with contextlib.suppress(OSError):
            os.kill(worker, signal.SIGTERM)
    deadline = time.monotonic() + _DAEMON_GRACE
    while _has_children() and time.monotonic() < deadline:
        time.sleep(0.05)
    _kill_children(None, control, keep_daemons=False)


def main() -> None:
    # A busy watchdog passes a number that is too high for `select`, and a copy has the lowest.
    with socket.socket(fileno=int(sys.argv[1])) as passed:
        control = passed.dup()
    wake = _wake_on_signals()
    become_subreaper()
    if not (line := control.makefile("rb", buffering=0).readline()):
        return
    try:
        engine = subprocess.Popen(
            json.loads(line),
            stdin=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        _send(control, error=error.strerror)
        return
    _send(control, pid=engine.pid)
    with contextlib.suppress(OSError):
        _forward_signals(engine.pid, control, wake)
    if _kill_engine(engine.pid, control):
        _send(control, kept=True)
        with contextlib.suppress(OSError):
            _keep_daemons(control, wake)
        _stop_daemons(control)


if __name__ == "__main__":
    main()
