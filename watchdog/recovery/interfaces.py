"""What recovery needs from the rest of the watchdog, and the events that it reports back."""

import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from ..checks.cache.reads import Corruption, Fault, ReadCounts
from ..checks.health.assessment import State
from ..checks.health.monitor import Monitor
from ..common.traffic import Traffic
from .child.process import Child
from .policy import DecisionReason
from .settings import RestartSettings


class RelayHandle(Protocol):
    def traffic(self) -> Traffic: ...

    def hold(self, on: bool, /) -> None:
        """Keep new generation requests waiting, while open ones go on."""

    def abandon(self, opened_before: float, /) -> None:
        """Cut the exchanges on connections opened before this reading of `time.monotonic`."""

    def drain(self, on: bool, /) -> None:
        """Refuse new generation requests, while open ones go on."""

    def cap(self, limit: int | None, /) -> None:
        """Limit how many requests are open at the engine. None lifts the limit."""

    def bypass_cache(self, on: bool, /) -> None:
        """Give each client's generation request a salt that no other request shares."""

    @property
    def carries_clients(self) -> bool:
        """Whether clients' requests pass a relay at all, which a cap and a bypass need."""

    @property
    def unsalted(self) -> int:
        """How many requests so far a bypass could give no salt."""


class CacheChecks(Protocol):
    """The engine's `Prober`."""

    corruption: Corruption | None

    def tally(self, since: float) -> ReadCounts: ...
    async def burst(self) -> ReadCounts: ...


@dataclass(frozen=True, slots=True)
class PartnerState:
    """The other half of a pair, as its own watchdog reports it."""

    name: str
    state: State
    paused: bool = False
    acting: bool = False
    restarted_at: float = -math.inf
    """When its last restart began, unless that only followed this engine's."""


@dataclass(frozen=True, slots=True)
class EngineHandles:
    name: str
    upstream: str
    restart: RestartSettings
    monitor: Monitor
    relay: RelayHandle
    save_evidence: Callable[[], Coroutine[None, None, None]]
    spiking: Callable[[], bool]
    spike_threshold: Callable[[], float]
    probes: CacheChecks
    fault_behind: Callable[[], Fault | None]
    """For a router, where an engine behind it corrupts data."""
    child: Child | None = None
    """Set under the `run` command, where it replaces any restarter that `restart` names."""
    culprits_found: Callable[[], int] = int
    """How many requests are refused now because they made this engine fail."""
    partner: Callable[[], PartnerState | None] = lambda: None


class EventKind(StrEnum):
    WITHHELD = "withheld"
    """The policy takes no action, or none yet. This is sent whenever its reason changes."""
    RESTART_STARTED = "restart_started"
    """Sent for all members of a group at once. `RECOVERED` or `RESTART_FAILED` always follows."""
    RESTART_DONE = "restart_done"
    """The restarter's action has succeeded, but the engine has not yet been seen to serve."""
    RESTART_FAILED = "restart_failed"
    """The action failed, hung or was never run, or the engine did not recover after it."""
    RECOVERED = "recovered"
    """A canary completed after a restart."""
    GAVE_UP = "gave_up"
    GAVE_UP_ENDED = "gave_up_ended"
    """The engine serves again, so restarts are allowed again."""
    REMEDY_APPLIED = "remedy_applied"
    REMEDY_FAILED = "remedy_failed"
    REMEDY_CHECKED = "remedy_checked"
    """Says whether a remedy has helped. It is sent again if that changes."""
    CAP_LIFTED = "cap_lifted"
    BYPASS_LIFTED = "bypass_lifted"
    PAUSED = "paused"
    RESUMED = "resumed"
    DRAINED = "drained"
    UNDRAINED = "undrained"
    HISTORY_UNSAVED = "history_unsaved"


@dataclass(frozen=True, slots=True)
class RecoveryEvent:
    engine: str
    kind: EventKind
    summary: str
    """Text that is safe to page: it has no key, command argument or output of a hook."""
    reason: DecisionReason | None = None
    """For `RESTART_STARTED`: why the restart was decided."""
    caused_by: str | None = None
    """For `RESTART_STARTED`: the engine that `reason` is about. In a group it may be a partner."""
    output: str = ""
    """The last lines that a failed hook wrote. They go into the timeline, but into no page."""
