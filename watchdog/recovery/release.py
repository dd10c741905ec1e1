"""Kills an engine's processes, and waits until they, its port and its GPUs are free."""

import asyncio
import contextlib
import math
import signal
import socket
import time
from collections.abc import Sequence

import psutil

from ..engine.command import address_of
from ..engine.gpu import Gpu, read_gpus
from ..engine.processes import EngineProcess, ProcessStatus
from ..engine.weight_cache import daemon_pids
from .errors import RestartError

POLL = 0.05
UNKNOWN_OWNER_WAIT = 10.0
"""How many seconds to wait for GPU memory that may be the old engine's, or another tenant's."""
_SETTLE_TIME = 1.0
"""Beside a weight cache daemon, the wait ends once such memory has not fallen for this long."""
_IDLE_GPU_MIB = 1024
"""A GPU that no process uses shows less memory in use than this."""


async def port_is_closed(url: str) -> bool:
    """Only a refusal counts, as a frozen server's full backlog or a lost route just times out."""

    def refused() -> bool:
        try:
            socket.create_connection(address_of(url), timeout=1.0).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    return await asyncio.to_thread(refused)


async def alive(processes: Sequence[EngineProcess]) -> list[EngineProcess]:
    """The processes that are not known to be dead."""

    def may_run(process: EngineProcess) -> bool:
        with contextlib.suppress(OSError):  # No file descriptor is free, for example.
            return process.status() is not ProcessStatus.DEAD
        return True

    return await asyncio.to_thread(lambda: list(filter(may_run, processes)))


async def kill(process: EngineProcess, deadline: float) -> None:
    while True:
        try:
            with contextlib.suppress(ProcessLookupError):
                await asyncio.to_thread(process.send_signal, signal.SIGKILL)
            return
        except PermissionError:
            raise RestartError(f"not allowed to kill {process.name}") from None
        except OSError:  # Its identity could not be checked first, so try again.
            if time.monotonic() >= deadline:
                raise
            await asyncio.sleep(POLL)


def _mib_of_unknown_owner(gpu: Gpu) -> float:
    """The memory in use that the processes which are seen to run do not account for.

    In a container the driver lists the host's pids, or none, so the old engine's looks like this.
    """
    running = sum(mib for pid, mib in gpu.pids.items() if psutil.pid_exists(pid))
    unknown = (gpu.memory_used_mib or sum(gpu.pids.values())) - running
    return unknown if unknown > _IDLE_GPU_MIB else 0.0


async def wait_until_released(
    processes: Sequence[EngineProcess], url: str | None, deadline: float
) -> None:
    """Wait until they are dead and their GPUs free, and the port of `url` too, if it is given."""
    while left := await alive(processes):
        if time.monotonic() >= deadline:
            names = ", ".join(f"{process.name} (pid {process.pid})" for process in left[:4])
            raise RestartError(f"the old engine did not die: {names} outlived SIGKILL")
        await asyncio.sleep(POLL)
    while url and not await port_is_closed(url):
        if time.monotonic() >= deadline:
            raise RestartError(f"the engine's port {address_of(url)[1]} is in use")
        await asyncio.sleep(POLL)
    await _wait_for_gpus({process.pid for process in processes}, deadline)


async def _wait_for_gpus(pids: set[int], deadline: float) -> None:
    """Past the deadline the new engine is started anyway, as nothing else could free them."""
    doubt_ends = time.monotonic() + UNKNOWN_OWNER_WAIT
    lowest, fell_at = math.inf, time.monotonic()
    while time.monotonic() < deadline:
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
