"""Notes when each process ends. Ranks on several hosts follow each other faster than any poll."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable

from .processes import EngineProcess, ProcessStatus


class Deaths:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._now = clock
        self._files: dict[EngineProcess, int] = {}
        self._times: dict[EngineProcess, float] = {}

    def watch(self, processes: Iterable[EngineProcess]) -> None:
        """Watch these, and forget all others."""
        wanted = set(processes)
        for process in self._files.keys() - wanted:
            self._close(process)
        self._times = {each: at for each, at in self._times.items() if each in wanted}
        for process in wanted - self._files.keys() - self._times.keys():
            with contextlib.suppress(OSError):  # Then its end counts from when it is noticed.
                self._files[process] = file = os.pidfd_open(process.pid)
                asyncio.get_running_loop().add_reader(file, self._note, process)

    def time_of(self, process: EngineProcess, status: ProcessStatus) -> float | None:
        if status is not ProcessStatus.DEAD:
            return None
        return self._times.setdefault(process, self._now())

    def _note(self, process: EngineProcess) -> None:
        self._times.setdefault(process, self._now())
        self._close(process)

    def _close(self, process: EngineProcess) -> None:
        asyncio.get_running_loop().remove_reader(file := self._files.pop(process))
        os.close(file)
