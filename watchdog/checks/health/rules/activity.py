"""Says what one process did between two readings, from its usage and its GPU. No I/O."""

from dataclasses import dataclass
from enum import StrEnum

from ....engine.sites import CallSite, site_of
from ....engine.stacks import Stack
from ....engine.usage import ProcessUsage
from .gpu_work import GpuState

_BUSY_CPU_SHARE = 0.25
_READ_RATE = 8 * 1024
"""Bytes a second, from a disk, a file or the network."""
_BULK_RATE = 1024 * 1024
"""The same from any other source. A thread that only watches `/proc` reads far less."""
_DOWNLOAD_RATIO = 10
"""A download receives at least this many times what it sends. Ranks that talk send as much."""


class Activity(StrEnum):
    """The values complete the sentence "The rank is ..."."""

    # Work that is really seen.
    COMPILING = "compiling"
    COMPUTING = "computing"
    READING = "reading weights"
    # It may be working, or looping for ever.
    IN_PYTHON = "holding the GIL"
    USING_CPU = "using CPU"
    AWAKE = "waking and sleeping"
    # No work.
    ASLEEP = "asleep"
    WAITING_FOR_GPU = "waiting for its GPU"
    RELEASED = "without its GPU memory"
    UNKNOWN = "not known to work"


STILL = frozenset({Activity.ASLEEP, Activity.WAITING_FOR_GPU})


@dataclass(frozen=True, slots=True)
class Observation:
    activity: Activity
    site: CallSite | None = None
    """None if its stack could not be read."""
    slept: bool = False
    """Its main thread did not wake once, and none of its threads used a CPU or waited for one."""
    gpu: GpuState | None = GpuState.UNKNOWN
    """None if it has no GPU."""

    @property
    def is_still(self) -> bool:
        known = self.gpu is not GpuState.UNKNOWN and self.site is not None
        return known and self.activity in STILL


@dataclass(frozen=True, slots=True)
class _Change:
    uses_cpu: bool
    slept: bool
    reads: bool


def _change(before: ProcessUsage, after: ProcessUsage) -> _Change:
    seconds = max(after.at - before.at, 1e-3)
    gets_cpu = after.cpu_seconds - before.cpu_seconds >= _BUSY_CPU_SHARE * seconds
    # On a crowded host a thread gets little CPU time, but it still never goes to sleep.
    wants_cpu = not before.running.items().isdisjoint(after.running.items())
    sent = max(0, after.bytes_sent - before.bytes_sent)
    downloaded = after.bytes_received - before.bytes_received - _DOWNLOAD_RATIO * sent
    by_calls = after.bytes_read_by_calls - before.bytes_read_by_calls
    loaded = after.bytes_read - before.bytes_read + (by_calls if after.reads_a_file else 0)
    return _Change(
        uses_cpu=gets_cpu or wants_cpu,
        slept=after.sleeps is not None and after.sleeps == before.sleeps,
        reads=by_calls >= _BULK_RATE * seconds or max(loaded, downloaded) >= _READ_RATE * seconds,
    )


def observe(
    before: Stack, after: Stack, gpu: GpuState | None, *, is_rank: bool, serves_http: bool = False
) -> Observation:
    """`gpu` is None for a process that has none, such as a rank of an engine that runs on CPUs.

    A process that `serves_http` reads requests and metrics, so not all that it reads is weights.
    """
    site = site_of(after.frames) if after.frames else None
    if before.usage is None or after.usage is None or before.pid != after.pid:
        return Observation(Activity.UNKNOWN, site, gpu=gpu)
    change, usage = _change(before.usage, after.usage), after.usage
    moved = bool(before.frames and after.frames) and before.frames != after.frames
    slept = change.slept and not (change.uses_cpu or moved)
    holds_gil = before.holds_gil or after.holds_gil
    in_python = holds_gil or bool(before.other_threads and after.other_threads)
    # A wait for the GPU spins in native code, and can do so inside a compiler's package too.
    may_wait_for_gpu = gpu in (GpuState.SPINNING, GpuState.UNKNOWN) and not moved
    main_computes = usage.sleeps is None and (
        not may_wait_for_gpu or (holds_gil and gpu is GpuState.UNKNOWN)
    )
    compiles = change.uses_cpu and (
        bool(site and site.in_compiler and (main_computes or usage.helper_runs))
        or any(site_of(frames).in_compiler for frames in after.other_threads)
    )
    steps_on_cpu = is_rank and gpu is None and moved and site is not None and site.in_step

    if usage.compiler or compiles:
        activity = Activity.COMPILING
    elif gpu is GpuState.WORKING or steps_on_cpu:
        activity = Activity.COMPUTING
    elif change.reads and (usage.has_weights_open or not serves_http):
        activity = Activity.READING
    elif gpu is GpuState.RELEASED:
        activity = Activity.RELEASED
    elif change.uses_cpu and in_python:
        activity = Activity.IN_PYTHON
    elif slept:
        activity = Activity.ASLEEP
    elif may_wait_for_gpu and not (in_python or usage.helper_runs):
        seen = gpu is GpuState.SPINNING and site is not None
        activity = Activity.WAITING_FOR_GPU if seen else Activity.UNKNOWN
    else:
        activity = Activity.USING_CPU if change.uses_cpu else Activity.AWAKE
    return Observation(activity, site, slept, gpu)
