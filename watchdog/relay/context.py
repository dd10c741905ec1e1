"""What all the requests on one listener share, whichever backend serves them."""

from dataclasses import dataclass, field

from ..repair.retry_budget import RetryBudget
from ..repair.settings import RepairSettings
from .backend import Backend
from .fallback import Fallback
from .inspection_queue import InspectionQueue
from .metrics import EngineMetrics
from .settings import RelaySettings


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
    """False for a prefill server, whose responses hold no answer."""
    closing: bool = False
    """The watchdog is shutting down."""
    handed_over: bool = False
    """A newer process accepts the connections, and this one finishes the requests that it has."""
    kept_bytes: int = 0
    """The size of the request bodies that are in memory."""
    retry_budget: RetryBudget = field(default_factory=RetryBudget)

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
        return self.inspects and (self.repair is not None if wanted is None else wanted)

    def reconfigure(self, settings: RelaySettings, repair: RepairSettings | None) -> None:
        self.settings = self.inspection.settings = settings
        self.repair = repair
        for backend in self.backends:
            backend.reconfigure(settings)
