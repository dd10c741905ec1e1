"""Keeps what health knows of one engine in the state directory, for the next watchdog process."""

import asyncio
import contextlib
from pathlib import Path
from time import monotonic

import msgspec
import structlog

from ..checks.health.memory import Memory
from ..checks.health.monitor import Monitor
from ..common.aio import sleep_or_wake
from ..common.private_files import write_private
from ..relay.backends.admin_calls import AdminCalls

_INTERVAL = 1.0
_LEAST_GAP = 0.05
"""The shortest time between two writes, however many admin calls arrive."""

log = structlog.get_logger()


class _Stored(msgspec.Struct):
    upstream: str
    memory: Memory


class HealthFile:
    """It is not flushed to the disk, since it only has to outlive a process."""

    def __init__(self, state_dir: Path, monitor: Monitor, calls: AdminCalls) -> None:
        self._path = state_dir / f"health-{monitor.name}.json"
        self._monitor, self._calls = monitor, calls
        self._failing = False

    def load(self) -> None:
        try:
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
        except FileNotFoundError:
            return
        except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            log.warning("what was known is lost", path=str(self._path), problem=str(error))
            return
        now = monotonic()
        if stored.upstream == self._monitor.client.url and self._monitor.recall(stored.memory, now):
            self._calls.add(stored.memory.calls_at(now))

    async def run(self) -> None:
        written = None
        while True:
            await sleep_or_wake(self._calls.changed, _INTERVAL)
            memory = self._monitor.memory()
            if not (memory.calls or memory.stalls or memory.pause_logged_ago):
                # The counters of a healthy engine always move, and are no reason to write.
                memory = Memory(memory.server, step_limit=memory.step_limit)
            if memory != written and await asyncio.to_thread(self._write, memory):
                written = memory
            await asyncio.sleep(_LEAST_GAP)

    def _write(self, memory: Memory) -> bool:
        try:
            stored = _Stored(self._monitor.client.url, memory)
            write_private(self._path, msgspec.json.encode(stored))
        except OSError as error:
            if not self._failing:
                log.warning(
                    "what is known cannot be saved", path=str(self._path), problem=str(error)
                )
            with contextlib.suppress(OSError):
                self._path.unlink()  # What it says is no longer true.
            self._failing = True
        else:
            self._failing = False
        return not self._failing
