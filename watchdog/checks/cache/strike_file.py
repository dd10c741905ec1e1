"""Keeps the harm guard's strikes in the state directory. Reading and writing block."""

import contextlib
import threading
from pathlib import Path

import msgspec
import structlog

from ...common.private_files import write_private

log = structlog.get_logger()


class Strikes(msgspec.Struct, frozen=True):
    count: int = 0
    settings: str = ""
    """The `integrity` settings under which they were counted."""


class StrikeFile:
    def __init__(self, state_dir: Path, engine: str) -> None:
        self.wanted = self.written = Strikes()
        self._path = state_dir / f"probe-strikes-{engine}.json"
        self._lock = threading.Lock()

    def read(self) -> Strikes:
        with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError):
            self.written = msgspec.json.decode(self._path.read_bytes(), type=Strikes)
        return self.written

    def write(self) -> None:
        with self._lock:
            self.written = strikes = self.wanted
            try:
                if strikes.count:
                    write_private(self._path, msgspec.json.encode(strikes))
                else:
                    self._path.unlink(missing_ok=True)
            except OSError as error:
                log.debug("the probes' strikes were not stored", problem=error.strerror)
