"""Follows one engine through a restart, from the old processes to new ones that serve."""

import asyncio
import contextlib
import math
import signal
import socket
import time
from collections.abc import Sequence

import psutil

from ..checks.health.assessment import FAILED_STATES, HealthReason, State
from ..common.durations import format_duration
from ..engine.command import address_of
from ..engine.gpu import Gpu, read_gpus
from ..engine.processes import EngineProcess, ProcessStatus
from ..engine.weight_cache import daemon_pids
from .errors import RestartError
from .interfaces import EngineHandles
from .policy import Decision

POLL = 0.05
UNKNOWN_OWNER_WAIT = 10.0
"""How many seconds to wait for GPU memory that may be the old engine's, or another tenant's."""
_SETTLE_TIME = 1.0
"""Beside a weight cache daemon, the wait ends once such memory has not fallen for this long."""
_IDLE_GPU_MIB = 1024
"""A GPU that no process uses shows less memory in use than this."""
_CHECK_INTERVAL = 0.1
_NEVER_SERVED = (
    HealthReason.NOT_SERVED_YET,
    HealthReason.STARTUP_TIMEOUT,
    HealthReason.STARTUP_STALLED,
)


async def _port_is_closed(url: str) -> bool:
    """Only a refusal counts, as a frozen server's full backlog or a lost route just times out."""

    def refused() -> bool:
        try:
            socket.create_connection(address_of(url), timeout=1.0).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    return await asyncio.to_thread(refused)


async def _alive(processes: Sequence[EngineProcess]) -> list[EngineProcess]:
    """The processes that are not known to be dead."""

    def may_run(process: EngineProcess) -> bool:
        with contextlib.suppress(OSError):  # No file descriptor is free, for example.
            return process.status() is not ProcessStatus.DEAD
        return True

    return await asyncio.to_thread(lambda: list(filter(may_run, processes)))


def _mib_of_unknown_owner(gpu: Gpu) -> float:
    """The memory in use that the processes which are seen to run do not account for.

    In a container the driver lists the host's pids, or none, so the old engine's looks like this.
    """
    running = sum(mib for pid, mib in gpu.pids.items() if psutil.pid_exists(pid))
    unknown = (gpu.memory_used_mib or sum(gpu.pids.values())) - running
    return unknown if unknown > _IDLE_GPU_MIB else 0.0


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
        self.launch_reported = True
        self.engine.monitor.launched(pid)

    async def _check_old_engine(self) -> None:
        """Report a launch to the monitor if the old server has gone."""
        if self.old_engine_gone:
            return
        if self.old_processes:
            gone = not await _alive(self.old_processes[:1])
        else:
            gone = await _port_is_closed(self.engine.upstream)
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
        return self.old_engine_gone and bool(await _alive(new))

    async def kill_old(self) -> None:
        """Kill the old engine's confirmed processes, and wait for them to free the GPUs."""
        for process in await _alive(self.old_processes):
            await self._kill(process)
        # Do not wait for the port, because a supervisor may have a new engine on it already.
        await self.wait_until_released(port=False)

    async def wait_until_released(self, *, port: bool) -> None:
        """Wait until the old processes are dead and their GPUs free, and if asked, the port too."""
        url = self.engine.upstream
        while left := await _alive(self.old_processes):
            if time.monotonic() >= self.deadline:
                names = ", ".join(f"{process.name} (pid {process.pid})" for process in left[:4])
                raise RestartError(f"the old engine did not die: {names} outlived SIGKILL")
            await asyncio.sleep(POLL)
        while port and not await _port_is_closed(url):
            if time.monotonic() >= self.deadline:
                raise RestartError(f"the engine's port {address_of(url)[1]} is in use")
            await asyncio.sleep(POLL)
        await self._wait_for_gpus()

    async def _wait_for_gpus(self) -> None:
        """Past the deadline the new engine is started anyway, as nothing else could free them."""
        pids = {process.pid for process in self.old_processes}
        doubt_ends = time.monotonic() + UNKNOWN_OWNER_WAIT
        lowest, fell_at = math.inf, time.monotonic()
        while time.monotonic() < self.deadline:
            gpus = await asyncio.to_thread(read_gpus)
            unknown, now = sum(map(_mib_of_unknown_owner, gpus)), time.monotonic()
            if unknown < lowest:
                lowest, fell_at = unknown, now
            in_doubt = unknown > 0 and now < doubt_ends
            if in_doubt and now - fell_at >= _SETTLE_TIME:
                in_doubt = not await asyncio.to_thread(daemon_pids)  # A daemon keeps its memory.
            if not in_doubt and not any(pids.intersection(gpu.pids) for gpu in gpus):
                return
            await asyncio.sleep(0.25)

    async def _kill(self, process: EngineProcess) -> None:
        while True:
            try:
                with contextlib.suppress(ProcessLookupError):
                    await asyncio.to_thread(process.send_signal, signal.SIGKILL)
                return
            except PermissionError:
                raise RestartError(f"not allowed to kill {process.name}") from None
            except OSError:  # Its identity could not be checked first, so try again.
                if time.monotonic() >= self.deadline:
                    raise
                await asyncio.sleep(POLL)
