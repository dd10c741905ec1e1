"""Keeps the crash guard's count in the state directory. Reading and writing block."""

import contextlib
import threading
from pathlib import Path

import msgspec
import structlog

from ...common.private_files import write_private

log = structlog.get_logger()


class CrashCount(msgspec.Struct, frozen=True):
    count: int = 0
    settings: str = ""
    """The `integrity` settings under which they were counted."""
    audits: int = 0
    """The same count for audits."""


class CrashFile:
    def __init__(self, state_dir: Path, engine: str) -> None:
        self.wanted = self.written = CrashCount()
        self._path = state_dir / f"probe-strikes-{engine}.json"
        self._lock = threading.Lock()

    def read(self) -> CrashCount:
        with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError):
            self.written = msgspec.json.decode(self._path.read_bytes(), type=CrashCount)
        return self.written

    def write(self) -> None:
        with self._lock:
            self.written = wanted = self.wanted
            try:
                if wanted.count or wanted.audits:
                    write_private(self._path, msgspec.json.encode(wanted))
                else:
                    self._path.unlink(missing_ok=True)
            except OSError as error:
                log.debug("the probes' count of crashes was not stored", problem=error.strerror)
