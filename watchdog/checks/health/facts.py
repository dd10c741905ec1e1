"""The evidence about one engine at one moment. Times are readings of `time.monotonic`."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.http import ConnectionFailure
from ...common.traffic import RankCount, Traffic
from ...engine.gpu_faults import GpuFault
from ...engine.logs import LogEvent
from ...engine.processes import ProcessStatus
from ...engine.roles import Role
from .assessment import Assessment, HealthReason
from .samples import Samples

_MAX_EXCLUDED = 32
NEVER = -math.inf


class DecodeSteps(NamedTuple):
    """The means of a rank's decode steps between two readings of its statistics."""

    at: float
    seconds: float
    batch: float
    context: int
    """The tokens that its requests held."""


class StalledRank(NamedTuple):
    """How a rank was when it was last found stalled."""

    at: float
    reason: HealthReason
    stalled_for: float
    still_for: float


class RemoteHost(NamedTuple):
    """Another host of the engine, by what its worker has said."""

    name: str
    missing: str = ""
    """A sentence, if its worker does not answer or has never been heard."""
    away_for: float | None = None
    """For how long, if it has joined and starts its ranks itself."""
    blocks: str = ""
    """A sentence, if the engine cannot start because of it."""
    ended: str = ""
    """How the engine's command has ended there, in the present launch."""


@dataclass(slots=True)
class Rank:
    """One data-parallel rank. Each time is when the watchdog noticed the event."""

    heartbeat_at: float | None = None
    """None if the engine offers no heartbeat."""
    read_at: float = NEVER
    """When its statistics were last read."""
    prefill_at: float = NEVER
    decode_times: tuple[float, ...] = ()
    """The last three times that its decode counter rose."""
    decode_steps: DecodeSteps | None = None
    count: RankCount | None = None
    running: int | None = None
    batch_grew_at: float = NEVER
    waiting: int | None = None
    waiting_since: float | None = None
    transferring: int = 0
    transferring_since: float | None = None
    """Since when its transfer queues have held requests and never shrunk."""
    transfer_growths: int = 0
    """How often those queues have been seen to grow since then."""
    canary_sent_at: float = NEVER
    canary_due_since: float | None = None
    """When the first of the canaries that are still unanswered was sent."""
    canary_admitted_at: float | None = None
    """When the queue was first seen empty after that, so the canary was no longer waiting in it."""
    canary_ok_at: float = NEVER
    answered_at: float = NEVER
    """When the last canary that passed was sent."""
    busy_at: float = NEVER
    """When a known cause last explained its silence. It is kept because the evidence may expire."""
    stalled_since: float | None = None
    """When its present stall began. It is kept because the requests that showed it may leave."""
    suspect_since: float | None = None
    """When that stall was first noticed."""
    output_stuck_at: float = NEVER
    """When it was last seen to decode tokens that did not reach the relay."""
    canary_status: int | None = None
    """The HTTP status with which the last canary was refused, or 0 if its connection broke."""
    canary_refused_since: float = NEVER
    canary_refused_at: float = NEVER

    @property
    def canary_errs(self) -> bool:
        """Whether the last canary got a server error."""
        return (self.canary_status or 0) >= 500

    @property
    def decode_at(self) -> float:
        return self.decode_times[-1] if self.decode_times else NEVER

    @property
    def admitted_at(self) -> float:
        """When its scheduler was last seen to begin a request. A decode server has no prefill."""
        return max(self.prefill_at, self.batch_grew_at)

    @property
    def worked_at(self) -> float:
        return max(self.prefill_at, self.decode_at)


@dataclass(slots=True)
class Facts:
    launched_at: float
    role: Role = Role.REGULAR
    has_served: bool = False
    starting_until: float = NEVER
    """The last time at which it had not yet served. No stall begins earlier."""
    launch_failed: bool = False
    is_child: bool = False
    """The watchdog has started it, so no other engine can take its place unasked."""
    misplaced: tuple[int, int] | None = None
    """The port in such an engine's command and the one at which it is asked, if they differ."""
    ranks: dict[int, Rank] = field(default_factory=lambda: {0: Rank()})
    traffic: Traffic = field(default_factory=Traffic)
    connection_failure: ConnectionFailure | None = None
    """Why the HTTP server has not answered since `failing_since`."""
    failing_since: float = NEVER
    key_refused: bool = False
    canary_usable: bool = True
    """False if no canary can be sent. One that is sent and refused shows in its `Rank`."""
    says_paused: bool = False
    """The engine shows a pause, which may have been ordered without going through the relay."""
    releases_memory: bool = False
    """It was started so that it can hand its GPU memory to a trainer."""
    calls_count_from: float = NEVER
    """Earlier maintenance calls are ignored: they went to another launch, or tokens came since."""
    call_waits_since: float | None = None
    """A maintenance call waits in the relay, until the engine has shown that it works."""
    clients_kept: tuple[float, float] | None = None
    """When clients were first and last seen to wait during the present maintenance."""
    health_passed_at: float = NEVER
    health_failed_at: float = NEVER
    """When the engine's own check last passed and failed. It is asked if it has no counters."""
    failures: dict[int, StalledRank] = field(default_factory=dict)
    """The ranks that have stalled, and have not been seen to work since."""
    earlier_failures: dict[int, StalledRank] = field(default_factory=dict)
    """Those of them whose stall began under the watchdog process before this one."""
    ranks_known: bool = True
    on_cpu: bool = False
    step_limit: float | None = None
    dp_ranks_tied: bool = False
    processes: Mapping[str, ProcessStatus] = field(default_factory=dict)
    hosts: tuple[RemoteHost, ...] = ()
    host_of: Mapping[str, str] = field(default_factory=dict)
    """The host of each process. It is empty for an engine on one host."""
    blocked_at: float = NEVER
    """When another host last kept it from starting."""
    stopped_since: float | None = None
    """Since when a process on another host has been stopped."""
    is_follower: bool = False
    """What is watched is a further host of an engine, which serves no API."""
    died_first: tuple[str, ...] = ()
    """The processes that were first seen dead. The others soon follow, but are not the cause."""
    died_at: float = NEVER
    samples: Samples = field(default_factory=Samples)
    gpu_faults: tuple[GpuFault, ...] = ()
    log_events: dict[LogEvent, float] = field(default_factory=dict)
    """When each event was last seen in the log."""
    peer_occupied_at: float = NEVER
    """When a prefill or decode peer last had something else to do."""
    peer_suspect_at: float = NEVER
    """When a peer was last `suspect`."""
    peers_out_at: float = NEVER
    """When its peers last could not serve, because a needed engine was out."""
    canary_wanted_after: float | None = None
    """Clients' requests wait until a canary that is sent after this has passed."""
    peers: Mapping[str, Assessment] = field(default_factory=dict)
    has_unwatched_peers: bool = False
    router_stalled_for: float | None = None
    """The longest `stalled_for` of the routers before this engine. None if there is no router."""
    excluded: list[tuple[float, float]] = field(default_factory=list)
    """Intervals in which the watchdog itself was stalled or could not probe, oldest first."""

    @property
    def output_at(self) -> float:
        """When a token last came through the relay."""
        return self.traffic.last_output or NEVER

    @property
    def delivered_at(self) -> float:
        """When a token or a canary's answer last arrived, from any rank."""
        return max(self.output_at, *(rank.canary_ok_at for rank in self.ranks.values()))

    @property
    def missing_workers(self) -> list[str]:
        """Sentences. The hosts for which none is set up share one."""
        return list(dict.fromkeys(host.missing for host in self.hosts if host.missing))

    @property
    def is_silent(self) -> bool:
        """Whether its HTTP server accepts connections, and answers none of them."""
        return self.connection_failure is ConnectionFailure.SILENT

    def output_at_rank(self, number: int) -> float:
        """When a token last came for a request that is pinned to this rank.

        The engine may ignore the pin, so such tokens do not count while the rank is in doubt.
        """
        if len(self.ranks) == 1:
            return self.output_at
        rank, at = self.ranks[number], self.traffic.last_output_by_rank.get(number, NEVER)
        if rank.canary_due_since is not None:
            return min(at, rank.canary_due_since)
        if rank.running and (rank.canary_status or not self.canary_usable):
            return min(at, max(rank.worked_at, rank.heartbeat_at or NEVER))
        return at

    @property
    def answered_at(self) -> float:
        """When the last canary that passed was sent."""
        return max(rank.answered_at for rank in self.ranks.values())

    def placed(self, names: Iterable[str], join: Callable[[list[str]], str] = ", ".join) -> str:
        """List processes, with their hosts if there are several."""
        by_host: dict[str, list[str]] = {}
        for name in names:
            by_host.setdefault(self.host_of.get(name, ""), []).append(name)
        return " and ".join(join(each) + (host and f" on {host}") for host, each in by_host.items())

    def served_after_death(self, seconds: float) -> bool:
        """Whether a process has died, and the engine still answered this many seconds later."""
        return bool(self.died_first) and self.delivered_at > self.died_at + seconds

    def exclude_interval(self, start: float, end: float) -> None:
        """Leave an interval out of every `age`."""
        if self.excluded and self.excluded[-1][1] >= start:
            start = self.excluded.pop()[0]
        self.excluded[:] = [*self.excluded[-_MAX_EXCLUDED:], (start, end)]

    def age(self, since: float, now: float) -> float:
        """The seconds from `since` to `now`, less the excluded intervals."""
        blind = sum(max(0.0, min(end, now) - max(start, since)) for start, end in self.excluded)
        return max(0.0, now - since - blind)
