"""What the head and a worker on another of the engine's hosts say to each other.

The two may be of different releases, so a field that is added needs a default.
"""

from typing import Annotated

from msgspec import Meta, Struct

from ....engine.gpu import Gpu, read_gpus
from ....engine.gpu_faults import GpuFault, KernelLog, read_card_faults
from ....engine.processes import ProcessStatus
from ....engine.stacks import Stack

JOIN_ROUTE = "/api/workers"
NODE_ROUTE = "/api/node"
STACKS_ROUTE = "/api/stacks"
GPUS_ROUTE = "/api/gpus"
MAX_PROCESSES = 256
OUTLIVED_AFTER = 20.0
"""A process whose death the engine has outlived by this long is no longer counted as dead."""

_Name = Annotated[str, Meta(max_length=255, pattern=r"\A[ -~]*\Z")]


class WorkerJoins(Struct, frozen=True):
    """A worker sends it for as long as the head asks it nothing."""

    node_rank: int
    host: _Name
    port: Annotated[int, Meta(gt=0, lt=65536)]
    rendezvous: _Name
    """As its own command spells it. It takes only orders that repeat this."""
    instance: _Name = ""
    """It outlasts a crash and an upgrade, as the worker's ranks do."""


class NodeOrder(Struct, frozen=True):
    """The head sends it every second. It says what should be, so a lost one does no harm."""

    launch: _Name = ""
    """It changes whenever the head's watchdog starts the engine. Empty if it never has."""
    rendezvous: _Name = ""
    starting: bool = False
    has_served: bool = False
    """This launch has served, so no rank is to be ended for it."""
    serving: bool = False
    has_requests: bool = False


class NodeProcess(Struct, frozen=True):
    name: _Name
    pid: int
    status: ProcessStatus
    dead_for: float | None = None


class NodeReport(Struct, frozen=True):
    host: _Name
    launch: _Name | None
    """The one that these processes belong to."""
    processes: Annotated[list[NodeProcess], Meta(max_length=MAX_PROCESSES)] = []
    ended: _Name = ""
    """How the engine's command has ended, if the worker started it."""
    problem: _Name = ""
    """Why it has not yet replaced its ranks."""
    leaving: bool = False
    """This is its last report. It was told to stop, and now ends these ranks."""


class HostStacks(Struct, frozen=True):
    stacks: list[Stack]


class HostGpus(Struct, frozen=True):
    gpus: list[Gpu] = []
    faults: list[GpuFault] | None = None
    """None if they were not asked for."""


def read_host_gpus(kernel_log: KernelLog, *, faults: bool) -> HostGpus:
    """This call blocks."""
    gpus = read_gpus()
    found = [*kernel_log.read(urgent=True), *read_card_faults()] if faults else None
    return HostGpus(gpus, found)
