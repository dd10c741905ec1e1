"""Tells a working GPU from a waiting one, by what the same GPU showed while it served. No I/O.

Use alone proves nothing, since a deadlocked kernel reads as 100%. Memory traffic and power tell
the two apart. docs/health.md has the readings and the reports from which the thresholds come.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from ....engine.gpu import Gpu

POWER_READINGS = 15
_IN_USE = 50.0
"""A GPU with this much use, in percent, has a kernel running."""
_AT_REST = 1.0
"""A GPU with less use than this, in percent, runs no kernel."""
_CLEAR_TRAFFIC = 5.0
"""This much memory traffic, in percent, is work, and shows that the card reports its traffic."""
_NO_TRAFFIC = 2.0
_SHARE_OF_PEAK_TRAFFIC = 0.1
_SHARE_OF_SERVING_POWER = 0.65
_SHARE_OF_POWER_LIMIT = 0.5
_SHARE_OF_LIMIT_WHILE_SPINNING = 0.3
"""A large card that waits in a collective draws less. Work in its cache draws little more."""
_SHARE_OF_FULL_SERVING_POWER = 0.9
_TIMES_LOWEST_POWER = 2.0
_SHARE_OF_MEMORY_KEPT = 0.5


class GpuState(StrEnum):
    WORKING = "working"
    SPINNING = "spinning"
    """A kernel runs and does no work, as one that waits for another GPU does."""
    IDLE = "idle"
    RELEASED = "released"
    """It is idle, and most of the memory that it held while it served has been freed."""
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Baseline:
    """What one GPU has shown while its engine was healthy."""

    peak_traffic: float = 0.0
    powers: tuple[float, ...] = ()
    """The latest readings of its power while it was in use."""
    lowest_power: float = math.inf
    memory_mib: float = 0.0
    peak_use: float = 0.0

    @property
    def serving_power(self) -> float:
        return statistics.median_high(self.powers or [0.0])

    def with_reading(self, gpu: Gpu) -> "Baseline":
        learnt = replace(self, peak_traffic=max(self.peak_traffic, gpu.memory_traffic_percent or 0))
        learnt = replace(learnt, peak_use=max(self.peak_use, gpu.use_percent or 0))
        if power := gpu.power_watts:
            learnt = replace(learnt, lowest_power=min(self.lowest_power, power))
            if _in_use(gpu):
                learnt = replace(learnt, powers=(*self.powers, power)[-POWER_READINGS:])
        return replace(learnt, memory_mib=gpu.memory_used_mib or 0.0) if _in_use(gpu) else learnt


def state_of(gpu: Gpu, baseline: Baseline, *, starting: bool = False) -> GpuState:
    """An engine that is `starting` has no baseline, so there its readings are taken as they are."""
    state = _by_traffic_and_power(gpu, baseline, starting)
    if gpu.vendor == "nvidia" or state is GpuState.WORKING:
        return state
    # Nobody has measured how little traffic and power the work of an AMD card may show. So only a
    # card that runs no kernel at all is known not to work, and only if it can show one that runs.
    at_rest = gpu.use_percent is not None and gpu.use_percent < _AT_REST
    if not (at_rest and baseline.peak_use >= _IN_USE):
        return GpuState.UNKNOWN
    return state if state is GpuState.RELEASED else GpuState.IDLE


def _by_traffic_and_power(gpu: Gpu, baseline: Baseline, starting: bool) -> GpuState:
    traffic, power = gpu.memory_traffic_percent, gpu.power_watts
    traffic_tells = traffic is not None and baseline.peak_traffic >= _CLEAR_TRAFFIC
    needed = baseline.peak_traffic * _SHARE_OF_PEAK_TRAFFIC if traffic_tells else _CLEAR_TRAFFIC
    if (traffic or 0) >= max(needed, _NO_TRAFFIC):
        return GpuState.WORKING

    # A kernel that spins can draw twice the idle power, so that measure is only the last resort.
    high = (gpu.power_limit_watts or math.inf) * _SHARE_OF_POWER_LIMIT
    if not traffic_tells and baseline.powers:
        high = min(high, min(baseline.lowest_power, power or math.inf) * _TIMES_LOWEST_POWER)
    serving = baseline.serving_power
    as_served = (power or 0) >= serving * _SHARE_OF_SERVING_POWER
    if power and power >= high and as_served and _in_use(gpu):
        return GpuState.WORKING
    limit = gpu.power_limit_watts
    may_work = (power or 0) >= limit * _SHARE_OF_LIMIT_WHILE_SPINNING if limit else as_served
    if power and serving and may_work and _in_use(gpu):
        in_full = limit and power >= serving * _SHARE_OF_FULL_SERVING_POWER
        return GpuState.WORKING if in_full else GpuState.UNKNOWN

    freed = (gpu.memory_used_mib or math.inf) < baseline.memory_mib * _SHARE_OF_MEMORY_KEPT
    if freed and not (starting or _in_use(gpu)):
        return GpuState.RELEASED
    power_fell = power is not None and serving >= high and not as_served
    if (traffic or 0) < _NO_TRAFFIC and (traffic_tells or power_fell or starting):
        return GpuState.SPINNING if _in_use(gpu) else GpuState.IDLE
    return GpuState.UNKNOWN


def _in_use(gpu: Gpu) -> bool:
    return gpu.use_percent is None or gpu.use_percent >= _IN_USE


def own_gpu(pid: int, gpus: Sequence[Gpu]) -> Gpu | None:
    """A process may touch several GPUs. Its own is the one on which it holds the most memory.

    `amd-smi` may list it alike on every GPU, and then none is known to be its own.
    """
    most = max((gpu.pids[pid] for gpu in gpus if pid in gpu.pids), default=-1)
    found = [gpu for gpu in gpus if gpu.pids.get(pid) == most]
    return found[0] if len(found) == 1 else None


def states_by_rank(
    pids: Mapping[str, int], gpus: Sequence[Gpu], states: Mapping[str, GpuState]
) -> dict[str, GpuState]:
    """The state of each rank's own GPU, on one host. `states` has each GPU's, by its UUID."""
    owned = {name: own_gpu(pid, gpus) for name, pid in pids.items()}
    if any(owned.values()):
        return {name: states[gpu.uuid] if gpu else GpuState.UNKNOWN for name, gpu in owned.items()}
    # In a container the driver may list the host's process ids, or none. The engine's GPUs are
    # then some of those that are held, and a state is certain only where counting shows it.
    held = [states[gpu.uuid] for gpu in [gpu for gpu in gpus if gpu.pids] or gpus]
    working = held.count(GpuState.WORKING)
    if working and len(held) - working < len(pids):
        state = GpuState.WORKING
    else:
        state = held[0] if len(set(held)) == 1 else GpuState.UNKNOWN
    return dict.fromkeys(pids, state)
