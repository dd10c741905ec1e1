"""What the old and the new process say to each other. The two are of different releases.

    The old process           The new process
    Offer                     Hello, then Ready or Refusal    The old one still owns all.
    Handover                  Serving or Refusal              Neither acts, and the old relays.
    Remaining, Uninspected    Orders, Stop                    The new one owns all.

A reader ignores fields and messages that it does not know, so a release may add either, with a
default for each field. Any other change needs a new `VERSION`, and must still accept the old ones.
Times are readings of `time.monotonic`, which all processes share. Files are inherited descriptors.
"""

from msgspec import Struct

from ...recovery.child.process import ChildState
from ...relay.overlap import ForwardedOrders, RelayReport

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
    by_hand: bool = False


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


class Handover(Message, frozen=True, tag="State"):
    engines: dict[str, EngineState]
    store_healthy: bool
    pids: tuple[int, ...]
    """It holds the old process's id."""


class Serving(Message, frozen=True):
    pass


class Orders(Message, frozen=True):
    engines: dict[str, ForwardedOrders]


class Stop(Message, frozen=True):
    """The new process is shutting down, and so must the old one."""


class Remaining(Message, frozen=True, tag="Report"):
    """The requests that the old process has yet to finish."""

    engines: dict[str, RelayReport]
    pids: tuple[int, ...]


class Uninspected(Message, frozen=True, tag="Verdict"):
    """The old process has finished responses. Their verdicts do not leave it."""

    engine: str
    responses: int = 1


AnyMessage = Hello | Ready | Refusal | Handover | Serving | Orders | Stop | Remaining | Uninspected
