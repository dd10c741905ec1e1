"""What the old and the new process say to each other. The two are of different releases.

    old: Offer                new: Hello, then Ready or Refusal    The old one still owns all.
    old: State                new: Serving or Refusal              Neither acts, and the old relays.
    old: Report, Verdict ...  new: Orders ..., Stop                The new one owns all.

A reader ignores fields and messages that it does not know, so a release may add either, with a
default for each field. Any other change needs a new `VERSION`, and must still accept the old ones.
Times are readings of `time.monotonic`, which all processes share. Files are inherited descriptors.
"""

from msgspec import Struct

from ...common.traffic import RequestMeta
from ...inspection.judge.judgement import Judgement
from ...recovery.child.process import ChildState
from ...relay.overlap import ForwardedOrders, RelayReport

VERSION = 1
CHANNEL_VARIABLE = "SGLANG_WATCHDOG_HANDOVER_FD"


class Message(Struct, frozen=True, tag=True):
    pass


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


class Hello(Message, frozen=True):
    pid: int


class Ready(Message, frozen=True):
    release: str
    code: str = ""
    """A digest of the package's files."""
    settings: dict[str, str] = {}


class Refusal(Message, frozen=True):
    reason: str


class RemedyInForce(Struct, frozen=True):
    remedy: str
    until: float
    limit: int | None = None


class EngineState(Struct, frozen=True):
    """What the state directory does not hold."""

    ready: bool
    has_served: bool
    launch_has_served: bool
    drained: bool
    relay: RelayReport
    remedies: tuple[RemedyInForce, ...] = ()
    child: ChildState | None = None
    fallback_usable: bool = False


class State(Message, frozen=True):
    engines: dict[str, EngineState]
    store_healthy: bool
    pids: tuple[int, ...]
    """The old process, and those before it that are still finishing."""


class Serving(Message, frozen=True):
    pass


class Orders(Message, frozen=True):
    engines: dict[str, ForwardedOrders]


class Stop(Message, frozen=True):
    """The new process is shutting down, and so must the old one."""


class Report(Message, frozen=True):
    engines: dict[str, RelayReport]
    pids: tuple[int, ...]


class Verdict(Message, frozen=True):
    engine: str
    judgement: Judgement
    request: bytes
    meta: RequestMeta


AnyMessage = Hello | Ready | Refusal | State | Serving | Orders | Stop | Report | Verdict
