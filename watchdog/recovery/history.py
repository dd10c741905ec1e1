"""The restart history, the pause and the load times, kept in the state directory."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import structlog

from ..common.errors import UserError
from ..common.private_files import owner_only, write_private
from .history_record import RestartHistory
from .settings import Remedy

VERSION = 1
_NAME = "recovery.json"
_RESERVE = 256 * 1024
_WRITE_TIMEOUT = 10.0
_Change = Callable[[RestartHistory], RestartHistory]

log = structlog.get_logger()


class _Header(msgspec.Struct):
    version: int


class _File(_Header):
    engines: dict[str, RestartHistory]
    """In the file, times are in seconds since the epoch."""
    boot: str = ""
    ahead: float = 0.0
    """The wall clock less the monotonic one when it was written. It is valid during `boot`."""


def _boot_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def stored_load_time(state_dir: Path, name: str) -> float | None:
    """An engine's load time, for a command that runs beside the watchdog. It changes nothing."""
    with contextlib.suppress(OSError, KeyError, ValueError, msgspec.MsgspecError, RecursionError):
        stored = msgspec.json.decode((state_dir / _NAME).read_bytes(), type=_File)
        return stored.engines[name].load_time
    return None


class HistoryFile:
    """Each engine's history. The copy in memory is authoritative, and `save` writes it out.

    Times are monotonic in memory, so a clock that is set changes nothing until the next boot.
    """

    def __init__(self, state_dir: Path, engines: Iterable[str]) -> None:
        self._path = state_dir / _NAME
        self._reserve = state_dir / "recovery.reserve"
        self._writer = ThreadPoolExecutor(1, "history")
        self._boot = _boot_id()
        self.records = self._load(list(engines))
        self.problem: str | None = None
        """Why the last `save` failed, or None if it succeeded."""

    def reload(self) -> None:
        self.records = self._load(list(self.records))

    async def update(self, names: Iterable[str], change: _Change) -> None:
        self.records |= {name: change(self.records[name]) for name in names}
        await self.save()

    async def save(self) -> None:
        now = time.time()
        ahead = now - time.monotonic()
        engines = {name: record.shifted(ahead, now) for name, record in self.records.items()}
        data = msgspec.json.format(msgspec.json.encode(_File(VERSION, engines, self._boot, ahead)))
        try:
            async with asyncio.timeout(_WRITE_TIMEOUT):
                await asyncio.get_running_loop().run_in_executor(self._writer, self._write, data)
        except OSError as error:
            self.problem = f"cannot write {self._path}: {error.strerror or 'the disk is stuck'}"
        else:
            self.problem = None

    def _load(self, names: list[str]) -> dict[str, RestartHistory]:
        try:
            data = self._path.read_bytes().removeprefix(b"\xef\xbb\xbf")
            written_at = self._path.stat().st_mtime
        except FileNotFoundError:
            return dict.fromkeys(names, RestartHistory())
        except OSError as error:
            raise UserError(f"cannot read {self._path}: {error.strerror}") from None
        now = time.monotonic()
        behind = now - time.time()
        try:
            if (version := msgspec.json.decode(data, type=_Header).version) > VERSION:
                raise UserError(
                    f"{self._path} has format {version}, from a newer sglang-watchdog; "
                    "upgrade, or delete the file to forget the restart history"
                )
            file = msgspec.json.decode(data, type=_File)
            stored, behind = file.engines, -file.ahead if file.boot == self._boot != "" else behind
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            log.warning("the restart history is damaged", path=str(self._path), error=str(error))
            with contextlib.suppress(OSError):
                write_private(self._path.with_suffix(".damaged"), data)
            # Every restart writes the file, so assume the worst: a restart at its last change.
            stored = dict.fromkeys(names, RestartHistory().attempted(Remedy.RESTART, written_at))
        loaded = {name: record.shifted(behind, now) for name, record in stored.items()}
        return dict.fromkeys(names, RestartHistory()) | loaded

    def _write(self, data: bytes) -> None:
        try:
            self._replace(data)
        except OSError:
            # The disk may be full, so free the space that was reserved for this and try again.
            self._reserve.unlink(missing_ok=True)
            self._replace(data)
        with contextlib.suppress(OSError), open(self._reserve, "ab", opener=owner_only) as reserve:
            os.posix_fallocate(reserve.fileno(), 0, _RESERVE)

    def _replace(self, data: bytes) -> None:
        draft = self._path.with_suffix(".draft")
        with open(draft, "wb", opener=owner_only) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
        directory = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
