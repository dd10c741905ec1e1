"""The Prometheus metrics of engine health and canaries."""

from enum import StrEnum

from prometheus_client import CollectorRegistry

from ...common.metrics import Families
from ...engine.roles import Role
from .assessment import Assessment, HealthReason, State
from .facts import Facts
from .rules.router import can_serve

_WEDGE_REASONS = (
    HealthReason.PROCESS_DEAD,
    HealthReason.PROCESS_STOPPED,
    HealthReason.RANKS_OUT_OF_STEP,
    HealthReason.NO_PROGRESS,
    HealthReason.SCHEDULER_STALLED,
    HealthReason.OUTPUT_STUCK,
    HealthReason.FRONT_END_STUCK,
    HealthReason.QUEUE_STALLED,
    HealthReason.SLOTS_HELD,
    HealthReason.DECODE_STALLED,
    HealthReason.TRANSFER_STALLED,
    HealthReason.CANARY_FAILS,
    HealthReason.PEER_STUCK,
    HealthReason.ENGINES_GONE,
    HealthReason.STARTUP_TIMEOUT,
    HealthReason.STARTUP_STALLED,
)


class CanaryOutcome(StrEnum):
    OK = "ok"
    FAILED = "failed"
    REJECTED = "rejected"
    """It was refused: for its API key, its form, or the load."""
    ABANDONED = "abandoned"


class HealthMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        make = Families(registry, "engine")
        self._state = make.gauge(
            "engine_state", "1 for the engine's state, 0 for the others.", "state"
        )
        self._reason = make.gauge("engine_reason", "1 for the reason for that state.", "reason")
        self._stall = make.gauge("seconds_without_progress", "How long progress has been overdue.")
        self._key = make.gauge(
            "engine_key_refused", "1 while the engine refuses the probes' API key."
        )
        self._refused = make.gauge(
            "engine_probes_refused", "1 while canaries get an error, which is no wedge by itself."
        )
        self._missing = make.gauge(
            "workers_missing", "How many of the engine's other hosts have no worker that answers."
        )
        self._rank_state = make.gauge(
            "rank_state", "1 for each DP rank's state.", "dp_rank", "state"
        )
        self._rank_stall = make.gauge(
            "rank_seconds_without_progress",
            "How long a DP rank's progress has been overdue.",
            "dp_rank",
        )
        self._heartbeat = make.gauge(
            "rank_heartbeat_age_seconds",
            "Time since a DP rank's scheduler last reported.",
            "dp_rank",
        )
        self._wedges = make.counter("wedges", "Times that the engine became wedged.", "reason")
        self.canaries = make.counter("canaries", "One-token probes that have ended.", "outcome")
        self.canary_duration = make.histogram(
            "canary_duration_seconds",
            "How long good canaries took.",
            (0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120),
        )
        self._shown: dict[str, tuple[object, ...]] = {}
        self._ranks: dict[str, set[int]] = {}

    def add_engine(self, engine: str) -> None:
        for reason in _WEDGE_REASONS:
            self._wedges.labels(engine, reason)
        for outcome in CanaryOutcome:
            self.canaries.labels(engine, outcome)
        self.canary_duration.labels(engine)

    def show(self, engine: str, assessment: Assessment, facts: Facts, now: float) -> None:
        ranks = {rank.dp_rank: (rank.state, rank.stalled_for) for rank in assessment.ranks}
        ranks = ranks or dict.fromkeys(facts.ranks, (assessment.state, assessment.stalled_for))
        self._stall.labels(engine).set(assessment.stalled_for)
        self._key.labels(engine).set(facts.key_refused)
        self._missing.labels(engine).set(sum(bool(host.missing) for host in facts.hosts))
        refused = any(rank.canary_status is not None for rank in facts.ranks.values())
        if facts.role is Role.ROUTER and not can_serve(facts.peers):
            refused = False  # Its errors are those of a failed engine, which has its own alert.
        self._refused.labels(engine).set(facts.key_refused or (refused and facts.has_served))
        for number in self._ranks.get(engine, set()) - ranks.keys():
            self._rank_stall.labels(engine, number).set(0)
            self._heartbeat.labels(engine, number).set(float("nan"))
        for number, (_, stalled_for) in ranks.items():
            beat = facts.ranks[number].heartbeat_at
            self._rank_stall.labels(engine, number).set(stalled_for)
            self._heartbeat.labels(engine, number).set(float("nan") if beat is None else now - beat)
        shown = (assessment.state, assessment.reason, [(n, rank[0]) for n, rank in ranks.items()])
        before, self._shown[engine] = self._shown.get(engine, (None,)), shown
        if shown == before:
            return
        # A wedge that was blamed on a peer is counted again once it turns out to be its own.
        became_own = HealthReason.PEER_STUCK in before and assessment.at_fault
        if assessment.state is State.WEDGED and (before[0] is not State.WEDGED or became_own):
            self._wedges.labels(engine, assessment.reason).inc()
        for reason in HealthReason:
            self._reason.labels(engine, reason).set(reason is assessment.reason)
        for state in State:
            self._state.labels(engine, state).set(state is assessment.state)
            for number in self._ranks.setdefault(engine, set()) | ranks.keys():
                self._rank_state.labels(engine, number, state).set(
                    ranks.get(number, (None,))[0] is state
                )
        self._ranks[engine] |= ranks.keys()
