"""Follows an engine's log, from the child process's output, a file or the systemd journal."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import BinaryIO

from ....engine.logs import MAX_LINE, LogEvent, recognise

MAX_LINES = 200
_MAX_LINES_AT_ONCE = 200
_READ = 256 << 10
_POLL = 0.5
_REPEATING = (LogEvent.STEP, LogEvent.LOST_ABORT, LogEvent.COMPILING)


class LogFollower:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._now = clock
        self.lines: deque[str] = deque(maxlen=MAX_LINES)
        self.log_events: dict[LogEvent, float] = {}
        self.problem: str | None = None
        self._unfinished = b""
        self._last_event: LogEvent | None = None

    def feed(self, data: bytes) -> None:
        *lines, rest = (self._unfinished + data).replace(b"\r", b"\n").split(b"\n")
        self._unfinished = rest[:MAX_LINE]
        for line in lines[-_MAX_LINES_AT_ONCE:]:
            if found := recognise(line[:MAX_LINE].decode(errors="replace")):
                event, text = found
                self.log_events[event] = self._now()
                # Keep only the last of a run, or it would push out the line that explains it.
                if event is self._last_event and event in _REPEATING:
                    self.lines.pop()
                self._last_event = event
                self.lines.append(text)

    async def follow_file(self, path: Path) -> None:
        with contextlib.closing(_Tail(path)) as tail:
            while True:
                try:
                    self.feed(await asyncio.to_thread(tail.read))
                    self.problem = None
                except OSError as error:
                    self.problem = f"The log file {path} cannot be read: {error.strerror}."
                await asyncio.sleep(_POLL)

    async def follow_unit(self, unit: str) -> None:
        command = ("journalctl", "--follow", "--lines=0", "--output=cat", f"--unit={unit}")
        while True:
            with contextlib.suppress(OSError):
                journal = await asyncio.create_subprocess_exec(
                    *command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL
                )
                try:
                    while journal.stdout and (data := await journal.stdout.read(_READ)):
                        self.problem = None
                        self.feed(data)
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        journal.kill()
                await journal.wait()
            self.problem = (
                f"The journal of {unit} cannot be read: put the user in the group systemd-journal."
            )
            await asyncio.sleep(30)


class _Tail:
    """Reads what is appended to a file, even after rotation or truncation. Its calls block."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._first = True

    def read(self) -> bytes:
        first, self._first = self._first, False
        if self._file is None:
            self._file = self._path.open("rb")
            self._file.seek(0, os.SEEK_END if first else os.SEEK_SET)
        file = self._file
        held = os.fstat(file.fileno())
        if held.st_size < file.tell():
            file.seek(0)
        # If more has been added than one read takes, skip to the newest part.
        file.seek(max(file.tell(), held.st_size - _READ))
        data = file.read(_READ)
        if not data and self._path.exists() and self._path.stat().st_ino != held.st_ino:
            self.close()
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
