"""Finds and checks the engine's processes on this host. Every call blocks."""

import contextlib
import os
import re
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from urllib.parse import urlsplit

import psutil

from .command import address_of, option, url_of
from .layout import ranks_among
from .weight_cache import daemon_pids

SERVER = "server"
_TITLE = re.compile(r"(?:sglang|VLLM)::(\S+)")
_LAUNCHER = re.compile(
    r"sglang[._](?:launch_server|router|watchdog\.simulator)|\b(?:sglang|vllm) serve|vllm\.entry"
)
_BELOW_A_LAUNCHER = re.compile("sglang::(?:tokenizer_worker|scheduler|data_parallel_controller)")
HOOK_VARIABLE = "RESTART_ENGINE"
"""It holds the engine's name in a restart command, and so in everything that the command starts."""


class ProcessStatus(StrEnum):
    RUNNING = "running"
    STOPPED = "stopped"
    DEAD = "dead"


@dataclass(frozen=True, slots=True)
class EngineProcess:
    name: str
    """Its title without the prefix, such as `scheduler_TP1`; or `server`."""
    pid: int
    started: int
    """Its start in clock ticks since boot. It exposes a reused pid, even if the clock is reset."""

    def status(self) -> ProcessStatus:
        state, started = _stat(self.pid)
        if started != self.started or state in "XZ":
            return ProcessStatus.DEAD
        # A debugger's stop is a lower-case `t`, and counts as running.
        return ProcessStatus.STOPPED if state == "T" else ProcessStatus.RUNNING

    def age(self) -> float:
        """The seconds since it started."""
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started / os.sysconf("SC_CLK_TCK")

    def send_signal(self, number: int) -> None:
        if self.status() is not ProcessStatus.DEAD:
            os.kill(self.pid, number)


@dataclass(frozen=True, slots=True)
class ProcessTree:
    processes: tuple[EngineProcess, ...] = ()
    """The server comes first."""
    confirmed: bool = False
    """Whether they are known to be an engine's, and not those of a proxy that holds its port."""
    command: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()
    """The command line with the engine's own options. A script may stand between the two."""
    cgroup: str = ""
    """The server's. A systemd unit or a Docker container keeps it when it is restarted."""
    isolated: bool = False
    """Whether they run outside the watchdog's network namespace, as in a container of their own."""

    @property
    def confirmed_processes(self) -> tuple[EngineProcess, ...]:
        return self.processes if self.confirmed else ()

    @property
    def ranks(self) -> list[str]:
        """The names of the processes that run the model."""
        return ranks_among([process.name for process in self.processes])

    @property
    def port(self) -> int | None:
        """The one that its launcher has been told to listen on, once that has started ranks."""
        if self.ranks and _is_launcher(self.launcher) and not option(self.launcher, "--config"):
            with contextlib.suppress(ValueError):
                return address_of(url_of(self.launcher))[1]
        return None

    def keeping_vanished(self, earlier: "ProcessTree") -> "ProcessTree":
        """Add the same server's processes that have vanished since, as evidence of what died."""
        if self.processes[:1] != earlier.processes[:1]:
            return self
        names = {process.name for process in self.processes}
        gone = [process for process in earlier.processes if process.name not in names]
        return replace(self, processes=(*self.processes, *gone))


def _stat(pid: int) -> tuple[str, int]:
    """A process's state letter and start time. Raises OSError if they cannot be read."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return "X", 0
    return (fields[0].decode(), int(fields[19])) if len(fields) > 19 else ("X", 0)


def _network_of(pid: int) -> str:
    """Its network namespace, or nothing if that may not be read."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return ""


def _in_another_network(pid: int) -> bool:
    return _network_of(pid) not in ("", _network_of(os.getpid()))


def _cgroup_of(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cgroup", errors="replace") as file:
        return file.read(4096)
    return ""


def command_of(process: psutil.Process) -> tuple[str, ...]:
    with contextlib.suppress(psutil.Error):
        return tuple(process.cmdline())
    return ()


def _is_launcher(command: tuple[str, ...]) -> bool:
    return _LAUNCHER.search(" ".join(command)) is not None


def _launches(command: tuple[str, ...], url: str) -> bool:
    """Whether this is the command line of an engine that will listen on the port of `url`."""
    with contextlib.suppress(ValueError):
        return _is_launcher(command) and urlsplit(url_of(command)).port == urlsplit(url).port
    return False


def titled_among(processes: list[psutil.Process]) -> list[EngineProcess]:
    found = []
    for process in processes:
        title = _TITLE.match(" ".join(command_of(process)[:1]))
        # The HTTP server replaces its own workers, so the exit of one proves nothing.
        if title and not title[1].startswith(("tokenizer_worker", "APIServer")):
            found.append(EngineProcess(title[1][:80], process.pid, _stat(process.pid)[1]))
    return sorted(found, key=lambda process: (len(process.name), process.name))


def process_tree(pid: int, *, is_child: bool = False) -> ProcessTree:
    """The tree below `pid`. `is_child` says that the watchdog started it as the engine."""
    try:
        server = psutil.Process(pid)
        command, below = tuple(server.cmdline()), server.children(recursive=True)
    except psutil.Error:
        return ProcessTree()
    if os.getpid() in (pid, *(process.pid for process in below)):
        return ProcessTree()
    titled, commands = titled_among(below), [command, *map(command_of, below)]
    launcher = next((each for each in reversed(commands) if _is_launcher(each)), command)
    confirmed = is_child or bool(titled) or _is_launcher(command)
    processes = (EngineProcess(SERVER, pid, _stat(pid)[1]), *titled)
    # A server whose namespace may not be read is another user's, and may be anywhere.
    isolated = _network_of(pid) != _network_of(os.getpid())
    isolated |= any(_in_another_network(process.pid) for process in titled)
    return ProcessTree(processes, confirmed, command, launcher, _cgroup_of(pid), isolated)


def find_engine(url: str) -> ProcessTree:
    """The processes behind a URL, if it is on this host and they are visible."""
    host, port = address_of(url)
    try:
        addresses = _addresses_of(host)
        if not any(map(_is_local, addresses)):
            return ProcessTree()
        wanted = addresses | {"0.0.0.0", "::"}
        owners = [
            connection.pid
            for connection in psutil.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN and connection.pid and connection.laddr
            if connection.laddr.port == port and connection.laddr.ip in wanted
        ]
        if not owners:
            return ProcessTree()
        return process_tree(_launcher_above(psutil.Process(owners[0])).pid)
    except (OSError, psutil.Error):
        return ProcessTree()


def _launcher_above(process: psutil.Process) -> psutil.Process:
    """A tokenizer worker may hold the port, and under SGLang's Rust server a scheduler does."""
    while _BELOW_A_LAUNCHER.match(" ".join(command_of(process))):
        parent = process.parent()
        # An orphan's parent is init or a supervisor, whose other children are not the engine's.
        if not (parent and _is_one_program(parent, process)):
            break
        process = parent
    return process


def _is_one_program(parent: psutil.Process, child: psutil.Process) -> bool:
    """Python's multiprocessing keeps both the interpreter and the process group."""
    with contextlib.suppress(OSError, psutil.Error):
        return os.getpgid(parent.pid) == os.getpgid(child.pid) and parent.exe() == child.exe()
    return False


def _newer_than(old: ProcessTree) -> Iterator[psutil.Process]:
    latest = max((known.started for known in old.processes), default=0)
    return (process for process in psutil.process_iter() if _stat(process.pid)[1] > latest)


def find_successor(old: ProcessTree, url: str) -> ProcessTree:
    """The tree of an engine that is newer than `old` and may not have opened its port yet.

    Other engines on this host may have the same command line. So it must come from the old one's
    supervisor, or name the address in `url` in this network namespace. Any other is found only
    once it holds the port.
    """
    for process in _newer_than(old):
        command = command_of(process)
        is_repeated = bool(old.confirmed and command and command == old.command)
        if not (is_repeated or _launches(command, url)):
            continue
        tree = process_tree(process.pid)
        if is_repeated and _has_the_place_of(old, tree):
            return tree
        is_engine = len(tree.processes) > (0 if is_repeated else 1)
        if is_engine and not tree.isolated and _names_address(command, url):
            return tree
    return ProcessTree()


def _has_the_place_of(old: ProcessTree, new: ProcessTree) -> bool:
    """A restarted container may get a new network namespace, and then only its cgroup tells."""
    if not new.processes or new.cgroup != old.cgroup:
        return False
    return not new.isolated or (old.isolated and old.cgroup != _cgroup_of(os.getpid()))


def _names_address(command: tuple[str, ...], url: str) -> bool:
    """Engines on other addresses of this host may use the same port."""
    is_in_a_file = option(command, "--config") and not option(command, "--port")
    if is_in_a_file or not _launches(command, url):
        return False
    ours = _addresses_of(address_of(url)[0])
    if option(command, "--host") in ("0.0.0.0", "::"):
        return any(map(_is_local, ours))
    return not ours.isdisjoint(_addresses_of(address_of(url_of(command))[0]))


def may_be_starting(old: ProcessTree, url: str, engine: str) -> bool:
    """Whether any process that is newer than `old` could become the engine that replaces it.

    A no ends the wait for an engine that may be loading, so what cannot be told counts as yes.
    """
    daemons = daemon_pids()  # One that a restart command started lives on, and becomes no engine.
    for process in _newer_than(old):
        if process.pid in daemons or (_in_another_network(process.pid) and not old.isolated):
            continue
        command = command_of(process)
        if command and (command == old.command or _may_listen_on(url, command, old.isolated)):
            return True
        with contextlib.suppress(psutil.Error):
            if process.environ().get(HOOK_VARIABLE) == engine:
                return True
    return False


def _may_listen_on(url: str, command: tuple[str, ...], isolated: bool) -> bool:
    """The address in a container's command line is not the one at which it is reached."""
    is_unknown = isolated or option(command, "--host") is None or option(command, "--config")
    return _launches(command, url) if is_unknown else _names_address(command, url)


def _addresses_of(host: str) -> set[str]:
    with contextlib.suppress(OSError, UnicodeError):
        return {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    return set()


def _is_local(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
