"""Runs the engine for the `run` command, with `subreaper.py` as the process between the two."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from msgspec import Struct

from ..errors import RestartError
from .output import Copier, Lines
from .subreaper import KILL_ENGINE

_SUBREAPER = Path(__file__).with_name("subreaper.py").read_bytes()
"""Read now, because installing another version replaces the file while this one runs."""
_KILL_TIMEOUT = 10.0
MAX_SUBREAPERS = 4
"""One stays for each launch whose weight cache daemon lives. Past this, a new daemon is ended."""

# Programs that the watchdog starts get neither its keys nor the variables that systemd set for it.
_OWN_VARIABLES = ("SGLANG_WATCHDOG_", "NOTIFY_SOCKET", "LISTEN_FD", "LISTEN_PID", "WATCHDOG_")


def inherited_environment() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if not name.startswith(_OWN_VARIABLES)}


def describe_exit(status: int) -> str:
    """Say how a process ended, from a status that is negative for a signal."""
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"


class SubreaperFiles(Struct, frozen=True):
    """What another watchdog needs to take a subreaper over. The files are descriptors."""

    pid: int
    control: int
    stdout: int
    stderr: int


class ChildState(Struct, frozen=True):
    pid: int | None
    status: int | None
    latest: int | None
    """The subreaper of the engine's present launch, unless that engine is gone."""
    subreapers: tuple[SubreaperFiles, ...]

    @property
    def files(self) -> list[int]:
        return [fd for each in self.subreapers for fd in (each.control, each.stdout, each.stderr)]

    def on(self, files: Sequence[int]) -> "ChildState":
        """The same, where `files` have taken the place of its own."""
        moved = (
            SubreaperFiles(each.pid, *files[3 * index : 3 * index + 3])
            for index, each in enumerate(self.subreapers)
        )
        return ChildState(self.pid, self.status, self.latest, tuple(moved))


@dataclass(eq=False, slots=True)
class _Subreaper:
    """The subreaper of one launch."""

    control: socket.socket
    pid: int = 0
    started: asyncio.Future[int | str] | None = None
    """Gets the engine's process id, or why it did not start."""
    copiers: list[Copier] = field(default_factory=list)
    unfinished: bytes = b""
    engine_gone: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def send(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self.control.send(bytes([number]))

    def kill_all(self) -> None:
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_WR)


class Child:
    """Starts the engine, passes its output and signals on, and ends its whole process tree."""

    def __init__(
        self, command: Sequence[str], on_output: Callable[[bytes], None], *, echo: bool = True
    ) -> None:
        """Without `echo`, the engine's output goes only to `on_output`."""
        self.command = tuple(command)
        self._echo = echo
        self.pid: int | None = None
        self.status: int | None = None
        """The main process's exit status, which is negative for a signal. None while it runs."""
        self.on_change: Callable[[], object] = tuple
        """Called when `state` may have changed."""
        self._lines = Lines(on_output)
        self._latest: _Subreaper | None = None
        self._subreapers: dict[_Subreaper, asyncio.Task[None]] = {}

    async def start(self) -> int:
        """Start the engine and return its process id. The previous engine must be gone."""
        started: asyncio.Future[int | str] = asyncio.get_running_loop().create_future()
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise RestartError(f"cannot start {self.command[0]}: {error.strerror}") from None
        self._latest = latest = _Subreaper(ours)
        self._track(latest, self._supervise(latest, theirs, started))
        outcome = await asyncio.shield(started)
        if isinstance(outcome, str):
            raise RestartError(f"cannot start {self.command[0]}: {outcome}")
        return outcome

    def send_signal(self, number: int) -> None:
        """Pass a signal on to the engine's main process."""
        if self._latest is not None and self.pid is not None:
            self._latest.send(number)

    async def wait_until_gone(self, limit: float) -> bool:
        """Whether all the engine's processes end within `limit` seconds. A daemon may be left."""
        with contextlib.suppress(TimeoutError):
            if self._latest is not None and not self._latest.engine_gone.is_set():
                await asyncio.wait_for(self._latest.engine_gone.wait(), limit)
            return True
        return False

    async def kill_engine(self, limit: float) -> bool:
        """Have the whole tree killed but for a weight cache daemon, and then `wait_until_gone`."""
        if self._latest is not None:
            self._latest.send(KILL_ENGINE)
        return await self.wait_until_gone(limit)

    async def kill(self, limit: float) -> bool:
        """End all that any launch has left, and return whether that took at most `limit` seconds.

        Their output has been passed on by then.
        """
        for subreaper in self._subreapers:
            subreaper.kill_all()
        tasks = list(self._subreapers.values())
        return not (tasks and (await asyncio.wait(tasks, timeout=limit))[1])

    async def end_launch(self, limit: float, *, had_served: bool) -> None:
        """A weight cache daemon may be why an engine never served, so then it goes too."""
        if not await (self.kill_engine if had_served else self.kill)(limit):
            raise RestartError(
                "the old engine outlived SIGKILL, as processes do that are stuck in a GPU driver"
            )

    async def stop(self, number: int | None, limit: float) -> None:
        """Send the signal, if there is one, and kill whatever is left after `limit` seconds."""
        if number:
            self.send_signal(number)
            await self.wait_until_gone(limit)
        await self.kill(_KILL_TIMEOUT)

    # A handover. The engine lives for as long as any process holds its subreaper's socket.

    def state(self) -> ChildState:
        files = tuple(
            SubreaperFiles(each.pid, each.control.fileno(), *(c.pipe for c in each.copiers))
            for each in self._attached()
        )
        latest = self._latest
        running = latest.pid if latest and not latest.engine_gone.is_set() else None
        return ChildState(self.pid, self.status, running, files)

    def release(self) -> None:
        """Forget the engine and leave it running, since another watchdog has adopted it."""
        for subreaper in self._attached():
            self._subreapers[subreaper].cancel()
            for copier in subreaper.copiers:
                copier.close()
        self._latest = None

    def adopt(self, state: ChildState) -> None:
        for files in state.subreapers:
            subreaper = _Subreaper(socket.socket(fileno=files.control), files.pid)
            self._attach(subreaper, (files.stdout, files.stderr))
            self._track(subreaper, self._follow(subreaper))
            if files.pid == state.latest:
                self._latest = subreaper
        self.pid, self.status = state.pid if self._latest else None, state.status

    def _attached(self) -> list[_Subreaper]:
        return [each for each in self._subreapers if each.copiers and not each.ended.is_set()]

    def _track(self, subreaper: _Subreaper, work: Coroutine[None, None, None]) -> None:
        self._subreapers[subreaper] = task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._forget(subreaper))

    def _forget(self, subreaper: _Subreaper) -> None:
        del self._subreapers[subreaper]
        subreaper.engine_gone.set()

    async def _supervise(
        self, subreaper: _Subreaper, theirs: socket.socket, started: asyncio.Future[int | str]
    ) -> None:
        with subreaper.control:
            try:
                with theirs:
                    process, pipes = await asyncio.to_thread(_start_subreaper, theirs)
            except OSError as error:
                started.set_result(str(error.strerror))
                return
            subreaper.pid, subreaper.started = process.pid, started
            self._attach(subreaper, pipes)
            with contextlib.suppress(OSError):
                command = json.dumps(self.command).encode() + b"\n"
                await asyncio.get_running_loop().sock_sendall(subreaper.control, command)
            await self._follow(subreaper)
        await asyncio.to_thread(process.wait)

    def _attach(self, subreaper: _Subreaper, pipes: Sequence[int]) -> None:
        subreaper.control.setblocking(False)
        subreaper.copiers = [
            Copier(pipe, target if self._echo else None, self._lines)
            for pipe, target in zip(pipes, (1, 2), strict=True)
        ]
        asyncio.get_running_loop().add_reader(subreaper.control.fileno(), self._read, subreaper)

    async def _follow(self, subreaper: _Subreaper) -> None:
        """Wait for the subreaper's end, and clean up after it."""
        try:
            await subreaper.ended.wait()
        finally:
            asyncio.get_running_loop().remove_reader(subreaper.control.fileno())
            subreaper.control.close()
        if subreaper.started and not subreaper.started.done():
            subreaper.started.set_result("it was stopped before it began")
        while await asyncio.to_thread(_kill_session, subreaper.pid):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        for copier in subreaper.copiers:
            await copier.finish()
        for copier in subreaper.copiers:
            copier.close()
        if subreaper is self._latest and self.pid is not None:
            self.pid, self.status = None, -signal.SIGKILL

    def _read(self, subreaper: _Subreaper) -> None:
        try:
            data = subreaper.control.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            subreaper.ended.set()
        self.on_change()
        *lines, subreaper.unfinished = (subreaper.unfinished + data).split(b"\n")
        for line in lines:
            match json.loads(line):
                case {"pid": int(pid)} if subreaper.started:
                    self.pid, self.status = pid, None
                    subreaper.started.set_result(pid)
                case {"error": str(error)} if subreaper.started:
                    subreaper.started.set_result(error)
                case {"status": int(status)}:
                    self.pid, self.status = None, status
                case {"kept": True} if len(self._subreapers) < MAX_SUBREAPERS:
                    subreaper.engine_gone.set()
                case {"kept": True}:
                    subreaper.kill_all()


def _start_subreaper(control: socket.socket) -> tuple[subprocess.Popen[bytes], list[int]]:
    """Returns the process, and the pipes of its standard output and error."""
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
        program = theirs.enter_context(open(os.memfd_create("subreaper"), "w+b", buffering=0))
        program.write(_SUBREAPER)
        program.seek(0)
        pipes = []
        for _ in range(2):
            pipes.append(pipe := os.pipe())
            ours.callback(os.close, pipe[0])
            theirs.callback(os.close, pipe[1])
        process = subprocess.Popen(
            # The last argument only names the process for `ps`.
            [sys.executable, "-I", "-S", "-", str(control.fileno()), "subreaper.py"],
            stdin=program,
            stdout=pipes[0][1],
            stderr=pipes[1][1],
            pass_fds=[control.fileno()],
            start_new_session=True,
            # Python would otherwise buffer the engine's output, because it goes to a pipe.
            env={"PYTHONUNBUFFERED": "1"} | inherited_environment(),
        )
        ours.pop_all()
    return process, [readable for readable, _ in pipes]


def _kill_session(subreaper: int) -> bool:
    """Kill the processes that a killed subreaper has left, and return whether there were any.

    No other session can have its id while it is not reaped, or any process of its own is left.
    """
    found = False
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != subreaper and os.getsid(pid) == subreaper:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    found = True
    return found
