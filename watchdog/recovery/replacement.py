"""Follows one engine through a restart, from the old processes to new ones that serve."""

import asyncio
import time

from ..checks.health.assessment import FAILED_STATES, HealthReason, State
from ..common.durations import format_duration
from .errors import RestartError
from .interfaces import EngineHandles
from .policy import Decision
from .release import alive, kill, port_is_closed, wait_until_released

_CHECK_INTERVAL = 0.1
_NEVER_SERVED = (
    HealthReason.NOT_SERVED_YET,
    HealthReason.START_BLOCKED,
    HealthReason.STARTUP_TIMEOUT,
    HealthReason.STARTUP_STALLED,
)


class Replacement:
    """One engine's restart. It tells the monitor of a launch only once the old engine is gone.

    A hook that exits with 0 may have changed nothing. Calling that engine `starting` would hide
    its wedge for the whole start-up limit.
    """

    def __init__(self, engine: EngineHandles, decision: Decision) -> None:
        self.engine = engine
        self.decision = decision
        self.had_served = engine.monitor.has_served
        """False if the old engine is one that never came to serve."""
        self.began_at = time.monotonic()
        self.deadline = self.began_at + engine.restart.timeout
        self.old_processes = engine.monitor.processes
        self._before = engine.monitor.assessment
        self.launch_reported = False
        """Whether the monitor has been told that a new engine is starting."""
        self.gone_at = self.began_at if self._before.state is State.DOWN else None
        """When the old engine was first known to be gone."""
        self.stopped_at: float | None = None
        """When a restarter that stops the old engine itself had done so, and begun the new one."""

    @property
    def ended_at(self) -> float | None:
        """When stopping gave way to loading. None if the old engine was never seen to end."""
        return self.stopped_at or self.gone_at

    @property
    def old_engine_gone(self) -> bool:
        return self.gone_at is not None

    def launched(self, pid: int | None = None) -> None:
        self.gone_at = self.gone_at or time.monotonic()
        if not self.launch_reported:
            self.engine.monitor.workers.order_new_launch()
        self.launch_reported = True
        self.engine.monitor.launched(pid)

    async def _check_old_engine(self) -> None:
        """Report a launch to the monitor if the old server has gone."""
        if self.old_engine_gone:
            return
        if self.old_processes:
            gone = not await alive(self.old_processes[:1])
        else:
            gone = await port_is_closed(self.engine.upstream)
        if self.launch_reported:
            return
        if self._before.reason in _NEVER_SERVED:
            # The old engine may never have opened its port, so a closed port proves nothing.
            gone = gone and bool(self.old_processes)
        if gone or self.engine.monitor.assessment.state is State.DOWN:
            self.launched()

    @property
    def recovered(self) -> bool:
        """Whether the engine serves. If it did before the restart, it must also be a new one."""
        monitor = self.engine.monitor
        serves = monitor.served and monitor.assessment.state in (State.HEALTHY, State.BUSY)
        return serves and (self.old_engine_gone or not self._before.ready)

    async def watch_old_engine(self) -> None:
        while not self.old_engine_gone:
            await self._check_old_engine()
            await asyncio.sleep(_CHECK_INTERVAL)

    async def wait_until_recovered(self, *, by_hook: bool) -> None:
        """Raise `RestartError` if the old engine stays, or the new one fails or never comes."""
        engine = self.engine
        deadline = time.monotonic() + engine.restart.timeout
        next_search = deadline + engine.restart.timeout
        while not self.recovered:
            await self._check_old_engine()
            if engine.child and engine.child.pid is None:
                engine.monitor.launch_failed()
            if self.launch_reported and engine.monitor.assessment.state in FAILED_STATES:
                raise RestartError(f"the new engine is {engine.monitor.assessment.state}")
            if not self.launch_reported and time.monotonic() >= deadline:
                limit = format_duration(engine.restart.timeout)
                raise RestartError(f"the old engine is still there after {limit}")
            if by_hook and time.monotonic() >= next_search:
                next_search = time.monotonic() + engine.restart.timeout / 2
                await self._expect_new_process()
            await asyncio.sleep(_CHECK_INTERVAL)

    async def _expect_new_process(self) -> None:
        """No supervisor reports on a hook's engine, so one that never came would seem to load."""
        monitor = self.engine.monitor
        if not await monitor.may_be_starting() and monitor.assessment.state is State.STARTING:
            monitor.launch_failed()
            raise RestartError("the old engine has gone, and no process of a new one has appeared")

    async def may_be_loading(self) -> bool:
        """Whether a new engine is running, or might be, since its processes cannot be seen."""
        if not self.old_processes:
            return self.launch_reported
        new = [each for each in self.engine.monitor.processes if each not in self.old_processes]
        return self.old_engine_gone and bool(await alive(new))

    async def kill_old(self) -> None:
        """Kill the old engine's confirmed processes, and wait for them to free the GPUs."""
        for process in await alive(self.old_processes):
            await kill(process, self.deadline)
        # Do not wait for the port, because a supervisor may have a new engine on it already.
        await self.wait_until_released(port=False)

    async def wait_until_released(self, *, port: bool) -> None:
        """Wait until the old processes are dead and their GPUs free, and if asked, the port too."""
        url = self.engine.upstream if port else None
        await wait_until_released(self.old_processes, url, self.deadline)
