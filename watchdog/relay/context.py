"""What all the requests on one listener share, whichever backend serves them."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..common.slices import JobQueue
from ..wire.marks import Proofs
from .backends.backend import Backend
from .backends.fallback import Fallback
from .backends.suspects import Suspects
from .inspection_queue import InspectionQueue
from .kept_bodies import KeptBodies
from .metrics import EngineMetrics
from .record import BeginTrace
from .repair.retry_budget import RetryBudget
from .repair.settings import RepairSettings
from .settings import RelaySettings
from .timing import RelayTiming

OwnRoute = Callable[[bytes], tuple[int, bytes]]
"""Takes a request's body, and gives the status and the body of the answer."""


@dataclass(slots=True)
class RelayContext:
    settings: RelaySettings
    metrics: EngineMetrics
    inspection: InspectionQueue
    backend: Backend
    """Where requests go. A request that is held and sent again reads it anew."""
    fallback: Fallback | None = None
    repair: RepairSettings | None = None
    """Set in repair mode."""
    inspects: bool = True
    """False for a prefill server, and for a decode server whose router reads its answers."""
    closing: bool = False
    """The watchdog is shutting down."""
    handed_over: bool = False
    """A newer process accepts the connections, and this one finishes the requests that it has."""
    own_routes: Mapping[str, OwnRoute] = field(default_factory=dict)
    """The paths that the watchdog answers itself."""
    begin_trace: BeginTrace | None = None
    """Set if tracing is on."""
    proofs: Proofs = field(default_factory=Proofs)
    timing: RelayTiming = field(default_factory=RelayTiming)
    retry_budget: RetryBudget = field(default_factory=RetryBudget)
    arrival_work: JobQueue = field(default_factory=JobQueue)
    """For reading a large request before it is sent."""
    loss_work: JobQueue = field(default_factory=JobQueue)
    """For what follows a lost attempt. One crash loses them all at once."""
    room_for_a_prompt: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Searching a large prompt takes several times its size, so repair does one at a time."""
    bodies: KeptBodies = field(init=False)

    def __post_init__(self) -> None:
        self.bodies = KeptBodies(self.settings)
        self.backend.cache_bypass.proofs = self.proofs

    @property
    def suspects(self) -> Suspects:
        return self.backend.gate.probation.suspects

    @property
    def in_service(self) -> bool:
        """Whether routers and load balancers should send new requests here."""
        return self.backend.in_service and not self.closing

    @property
    def backends(self) -> tuple[Backend, ...]:
        return (self.backend, self.fallback.backend) if self.fallback else (self.backend,)

    @property
    def continues_streams(self) -> bool:
        wanted = self.settings.continue_streams
        # A stream that begins while suspects are tried may be cut by the watchdog's own doing.
        usual = self.repair is not None or self.suspects.on_trial
        return self.inspects and (usual if wanted is None else wanted)

    def reconfigure(self, settings: RelaySettings, repair: RepairSettings | None) -> None:
        self.settings = self.inspection.settings = self.bodies.settings = settings
        self.repair = repair
        if repair is None:
            self.backend.cache_bypass.conversations.clear()
        for backend in self.backends:
            backend.reconfigure(settings)
