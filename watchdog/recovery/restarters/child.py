"""Restarts an engine that the `run` command started as a child process."""

import time

from ..child.process import Child
from ..policy import SupervisorStatus
from ..replacement import Replacement
from .base import Restarter, Supervision


class ChildRestarter(Restarter):
    name = "child"

    def __init__(self, child: Child) -> None:
        self._child = child

    async def restart(self, replacement: Replacement) -> str:
        replacement.launched()
        limit = replacement.deadline - time.monotonic()
        await self._child.end_launch(limit, had_served=replacement.had_served)
        await replacement.wait_until_released(port=True)
        pid = await self._child.start()
        replacement.launched(pid)
        return f"killed the engine's process tree and started it again as pid {pid}"

    async def check(self) -> str:
        return "the engine is the watchdog's own child"

    async def supervision(self) -> Supervision:
        ended = self._child.pid is None
        return Supervision(SupervisorStatus.DEAD if ended else SupervisorStatus.RUNNING)
