"""What the old and the new process say to each other. The two are of different releases.

    The old process     The new process
    Offer               Hello, then Ready or Refusal    The old one still owns all.
    Handover            Serving or Refusal              Neither acts, and the old one relays.
    Remaining           Orders                          The new one owns all.

A reader ignores fields and messages that it does not know, so a release may add either, with a
default for each field. Any other change needs a new `VERSION`, and must still accept the old ones.
Times are readings of `time.monotonic`, which all processes share. Files are inherited descriptors.
"""

from msgspec import Struct

from ...checks.health.probes.workers import WorkersState
from ...engine.client import Identity
from ...engine.processes import ProcessTree
from ...recovery.child.process import ChildState
from ...relay.overlap import ForwardedOrders, RelayReport
from ..worker.agent import WorkerState

VERSION = 1
CHANNEL_VARIABLE = "SGLANG_WATCHDOG_HANDOVER_FD"


class Message(Struct, frozen=True, tag=True):
    """It is known on the wire by its `tag`, or else by its class's name."""


class Versioned(Struct):
    """The part of an `Offer` that no release may change."""

    version: int


class Offer(Message, frozen=True):
    version: int
    fixed: dict[str, str]
    """The settings that both processes must share."""
    lock: int
    stderr: int
    connections: int
    """A socket of packets, each an engine's name with a client's idle connection."""
    admin: int
    relays: dict[str, int]
    children: dict[str, ChildState] = {}
    supervisor: int | None = None
    """The socket to the first supervisor."""
    hosts: int | None = None

    @property
    def lasting(self) -> list[int]:
        """The files that a supervisor keeps, for each serving process."""
        files = (self.lock, self.admin, self.supervisor, self.hosts, *self.relays.values())
        return [file for file in files if file is not None]

    @property
    def passing(self) -> list[int]:
        return [self.connections, *(f for child in self.children.values() for f in child.files)]


class Hello(Message, frozen=True):
    pid: int
    """That of the new supervisor."""


class Ready(Message, frozen=True):
    release: str
    code: str = ""
    """A digest of the package's files."""
    settings: dict[str, str] = {}
    pid: int = 0


class Refusal(Message, frozen=True):
    reason: str


class RemedyInForce(Struct, frozen=True):
    remedy: str
    until: float
    limit: int | None = None
    by_hand: bool = False


class LastKnown(Struct, frozen=True):
    """What cannot be found out again about an engine that is down."""

    identity: Identity | None = None
    processes: ProcessTree = ProcessTree()


class EngineState(Struct, frozen=True):
    """What the state directory does not hold."""

    ready: bool = False
    has_served: bool = False
    launch_has_served: bool = False
    drained: bool = False
    relay: RelayReport = RelayReport()
    remedies: tuple[RemedyInForce, ...] = ()
    child: ChildState | None = None
    fallback_usable: bool = False
    workers: WorkersState = WorkersState()
    as_worker: WorkerState = WorkerState()
    last_known: bytes = b""
    """A `LastKnown` in JSON. One that this release cannot read costs nothing else."""
    members: bytes = b""
    """The same for a router's engines that are out."""


class Handover(Message, frozen=True, tag="State"):
    engines: dict[str, EngineState]
    store_healthy: bool
    pids: tuple[int, ...]
    """It holds the old process's id."""
    reloaded: bool = False
    """Its settings are no longer those that its supervisor has."""

    @property
    def files(self) -> list[int]:
        return [file for each in self.engines.values() if each.child for file in each.child.files]


class Serving(Message, frozen=True):
    pass


class Orders(Message, frozen=True):
    engines: dict[str, ForwardedOrders]


class Remaining(Message, frozen=True, tag="Report"):
    """The requests that the old process has yet to finish. With the first, it has let go."""

    engines: dict[str, RelayReport]
    uninspected: dict[str, int] = {}
    """How many responses have ended since its last message. Their verdicts do not leave it."""


AnyMessage = Hello | Ready | Refusal | Handover | Serving | Orders | Remaining
