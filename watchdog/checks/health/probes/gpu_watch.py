"""Keeps the readings and faults of every host's GPUs, and what each showed while it served."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ....engine.gpu import MAX_GPUS, Gpu
from ....engine.gpu_faults import MAX_FAULTS, GpuFault, KernelLog
from ..facts import NEVER
from ..rules.gpu_work import Baseline, GpuState, own_gpu, state_of, states_by_rank
from .worker_messages import GPUS_ROUTE, HostGpus, read_host_gpus
from .workers import Workers

LOCAL = ""
"""The key of the watchdog's own host. A worker's is its URL."""
MAX_BASELINES = 1024
_FRESH = 15.0
"""An older reading says nothing about the present, as when the driver has stopped answering."""


class GpuWatch:
    """It outlives a launch, because a GPU shows the same under the next engine."""

    def __init__(self, workers: Workers, clock: Callable[[], float]) -> None:
        self._workers, self._now = workers, clock
        self.kernel_log = KernelLog()
        self._baselines: dict[str, Baseline] = {}
        self._readings: dict[str, tuple[float, list[Gpu]]] = {}
        self._faults: dict[str, tuple[float, list[GpuFault]]] = {}

    @property
    def is_blind(self) -> bool:
        """Whether the GPUs have been looked for, and none could be read."""
        return bool(self._readings) and not any(gpus for _, gpus in self._readings.values())

    async def read(self, *, faults: bool = False) -> list[Gpu]:
        hosts = (LOCAL, *self._workers.answering())
        found = await asyncio.gather(*(self._read(host, faults) for host in hosts))
        return [gpu for gpus in found for gpu in gpus]

    async def _read(self, host: str, faults: bool) -> list[Gpu]:
        began = self._now()
        if host == LOCAL:
            found = await asyncio.to_thread(read_host_gpus, self.kernel_log, faults=faults)
        else:
            route = f"{GPUS_ROUTE}?faults={int(faults)}"
            found = await self._workers.ask(host, route, HostGpus) or HostGpus()
        self._readings[host] = began, found.gpus[:MAX_GPUS]
        if found.faults is not None:
            self._faults[host] = began, found.faults[: 2 * MAX_FAULTS]
        return found.gpus[:MAX_GPUS]

    async def follow_kernel_log(self) -> None:
        """A crash is paged within a second, so its Xid line must already have been read."""
        logged = await asyncio.to_thread(self.kernel_log.read)
        others = [f for f in self._faults.get(LOCAL, (NEVER, []))[1] if f.kind != "xid"]
        self._faults[LOCAL] = self._now(), [*logged, *others]

    def learn(self, gpus: list[Gpu]) -> None:
        """Note what these GPUs show while the engine is healthy."""
        for gpu in gpus:
            baseline = self._baselines.pop(gpu.uuid, Baseline())
            self._baselines[gpu.uuid] = baseline.with_reading(gpu)
        for oldest in list(self._baselines)[:-MAX_BASELINES]:
            del self._baselines[oldest]

    def states(
        self, host: str, pids: Mapping[str, int], since: float, starting: bool
    ) -> dict[str, GpuState]:
        """The state of each rank's GPU on one host, by a reading that began after `since`."""
        at, gpus = self._readings.get(host, (NEVER, []))
        gpus = gpus if at >= max(since, self._now() - _FRESH) else []
        states = {gpu.uuid: self._state(gpu, starting) for gpu in gpus}
        return states_by_rank(pids, gpus, states)

    def _state(self, gpu: Gpu, starting: bool = False) -> GpuState:
        return state_of(gpu, self._baselines.get(gpu.uuid, Baseline()), starting=starting)

    def faults(self, pids: Mapping[str, Mapping[str, int]]) -> tuple[GpuFault, ...]:
        """The faults of every host, except those of GPUs that only other programs use."""
        found, now = [], self._now()
        for host, (at, faults) in self._faults.items():
            gpus, ours = self._readings.get(host, (NEVER, []))[1], pids.get(host, {}).values()
            held = {gpu.uuid: not gpu.pids.keys().isdisjoint(ours) for gpu in gpus if gpu.pids}
            for fault in faults:
                if held.get(fault.uuid or "", True) or not any(held.values()):
                    age = fault.age + now - at if fault.kind == "xid" else 0.0
                    found.append(msgspec.structs.replace(fault, age=round(age, 1)))
        return tuple(found)

    def described(self, pids: Mapping[str, Mapping[str, int]]) -> list[dict[str, Any]]:
        """The last readings, beside what the same GPUs showed while the engine served."""
        rows = []
        for host, (_, gpus) in self._readings.items():
            for gpu in gpus:
                ranks = [n for n, pid in pids.get(host, {}).items() if own_gpu(pid, gpus) is gpu]
                baseline = self._baselines.get(gpu.uuid, Baseline())
                rows.append(
                    {
                        "gpu": gpu.index,
                        "host": self._workers.name_of(host) if host else None,
                        "rank": ", ".join(ranks) or None,
                        "state": self._state(gpu).value,
                        "use_percent": gpu.use_percent,
                        "memory_traffic_percent": gpu.memory_traffic_percent,
                        "peak_traffic_percent": baseline.peak_traffic,
                        "power_watts": gpu.power_watts,
                        "serving_power_watts": baseline.serving_power or None,
                        "power_limit_watts": gpu.power_limit_watts,
                        "memory_used_mib": gpu.memory_used_mib,
                        "pids": list(gpu.pids),
                    }
                )
        return rows
