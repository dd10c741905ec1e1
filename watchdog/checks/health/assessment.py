"""The conclusion about an engine's health: a state, a reason and the evidence."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from ...engine.roles import Role


class State(StrEnum):
    STARTING = "starting"
    HEALTHY = "healthy"
    BUSY = "busy"
    SUSPECT = "suspect"
    WEDGED = "wedged"
    DOWN = "down"


FAILED_STATES = (State.WEDGED, State.DOWN)
OUT_STATES = (*FAILED_STATES, State.STARTING)


class HealthReason(StrEnum):
    """Why an engine is in its state. docs/health.md explains each."""

    # starting
    NOT_SERVED_YET = "not_served_yet"
    START_BLOCKED = "start_blocked"
    NOT_THE_HEAD = "not_the_head"
    # healthy
    PROGRESS = "progress"
    IDLE = "idle"
    KEY_REFUSED = "key_refused"
    PROBE_REFUSED = "probe_refused"
    # busy
    LONG_PREFILL = "long_prefill"
    QUEUE_FULL = "queue_full"
    TOOL_CALL = "tool_call"
    COMPILING = "compiling"
    GARBAGE_COLLECTION = "garbage_collection"
    WEIGHT_UPDATE = "weight_update"
    PAUSED = "paused"
    WAITING_FOR_PEER = "waiting_for_peer"
    # wedged, proven
    PROCESS_DEAD = "process_dead"
    PROCESS_STOPPED = "process_stopped"
    RANKS_OUT_OF_STEP = "ranks_out_of_step"
    # suspect, then wedged and unproven
    NO_PROGRESS = "no_progress"
    SCHEDULER_STALLED = "scheduler_stalled"
    OUTPUT_STUCK = "output_stuck"
    FRONT_END_STUCK = "front_end_stuck"
    QUEUE_STALLED = "queue_stalled"
    SLOTS_HELD = "slots_held"
    DECODE_STALLED = "decode_stalled"
    TRANSFER_STALLED = "transfer_stalled"
    CANARY_FAILS = "canary_fails"
    PEER_STUCK = "peer_stuck"
    ENGINES_GONE = "engines_gone"
    STARTUP_TIMEOUT = "startup_timeout"
    STARTUP_STALLED = "startup_stalled"
    # down
    PROCESS_GONE = "process_gone"
    PORT_CLOSED = "port_closed"
    UNREACHABLE = "unreachable"
    PROXY_ANSWERS = "proxy_answers"


@dataclass(frozen=True, slots=True)
class RankAssessment:
    """One data-parallel rank. An engine without data parallelism has only rank 0."""

    dp_rank: int
    state: State
    reason: HealthReason
    summary: str
    proven: bool = False
    stalled_for: float = 0.0
    restartable: bool = True
    still_for: float = 0.0
    may_compute: bool = False
    """It may be in one long step, since its GPUs' readings are missing or say nothing."""


@dataclass(frozen=True, slots=True)
class Assessment:
    state: State
    reason: HealthReason
    summary: str
    """A sentence for people. It holds no prompt, model output or key."""
    proven: bool = False
    """For `wedged` and `down`: waiting cannot help, so a restart need not wait."""
    stalled_for: float = 0.0
    """Seconds for which progress has been due, less the time that a known cause explains."""
    restartable: bool = True
    """False when the evidence does not show that this engine itself has stopped."""
    still_for: float = 0.0
    """Seconds of that stall for which every rank has been seen to do no work."""
    ranks: tuple[RankAssessment, ...] = ()
    trigger: str | None = None
    """The likely trigger of a wedge, such as a cancel storm. `summary` names it too."""
    role: Role = Role.REGULAR
    notes: tuple[str, ...] = ()
    """What the watchdog cannot see or use, and how to fix that."""
    evidence: Mapping[str, Any] = field(default_factory=dict)
    """Ages, counters, processes, stacks, GPUs and log lines, ready for JSON."""
    follows_peer: bool = False
    """It only waits for another engine, whose own incident reports the fault."""
    answered_at: float = -math.inf
    """Every rank has answered a request at or after this reading of `time.monotonic`."""
    unconfirmed: bool = False
    """Some rank has not been seen to work since it failed, or since this watchdog began to look."""
    keeps_clients_waiting: bool = False
    """It is paused, and clients have waited for `wedged_after`."""
    step_limit: float | None = None
    """The engine's own time limit for a step. Set only if every stalled rank `may_compute`."""
    hosts_away: str = ""
    """The hosts whose workers start the engine's ranks, and have stopped answering."""
    hosts_away_for: float = 0.0
    unattended: bool = False
    """It is behind a router, and has no watchdog left that could page for it."""

    @property
    def wedged_ranks(self) -> tuple[int, ...]:
        return tuple(rank.dp_rank for rank in self.ranks if rank.state is State.WEDGED)

    @property
    def partial(self) -> bool:
        """Some data-parallel ranks are wedged while others still work."""
        working = any(rank.state in (State.HEALTHY, State.BUSY) for rank in self.ranks)
        return self.state is State.WEDGED and working

    @property
    def ready(self) -> bool:
        """Whether new traffic should be sent here."""
        return self.state in (State.HEALTHY, State.BUSY, State.SUSPECT)

    @property
    def works(self) -> bool:
        """Whether it is healthy, and each rank has shown that."""
        return self.state is State.HEALTHY and not self.unconfirmed

    @property
    def serves(self) -> bool:
        """Whether any request that is sent here can be answered."""
        return self.ready or self.partial

    @property
    def at_fault(self) -> bool:
        """Whether it has failed, and is not just waiting for an engine that has."""
        return self.state in FAILED_STATES and self.reason is not HealthReason.PEER_STUCK

    def as_json(self) -> dict[str, Any]:
        """In the JSON, `summary` is called `reason`, and `reason` is called `reason_code`."""
        fields = asdict(self)
        del fields["answered_at"]  # Another process could make nothing of this clock's reading.
        for entry in (fields, *fields["ranks"]):
            entry["reason_code"], entry["reason"] = entry["reason"], entry.pop("summary")
            for seconds in ("stalled_for", "still_for"):
                entry[seconds] = round(entry[seconds], 1)
        return fields | {"partial": self.partial, "ready": self.ready}
