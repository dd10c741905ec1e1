"""Decides an engine's state and the reason for it. No I/O and no clock."""

from dataclasses import replace

from ....common.durations import format_duration
from ....common.http import ConnectionFailure
from ....engine.processes import SERVER
from ....engine.roles import Role
from ..assessment import FAILED_STATES, Assessment, HealthReason, RankAssessment, State
from ..facts import NEVER, Facts
from ..settings import HealthSettings
from .group import Group
from .maintenance import lasting_maintenance, may_have_released
from .rank import judge_rank
from .rank_view import RankView
from .router import unattended_outage

_MISPLACED = (
    " Its own command line has the port {}, but the watchdog expects it on {}."
    " A script that starts it must be given --port, and pass its arguments on."
)

_WORST_FIRST = (State.WEDGED, State.SUSPECT, State.BUSY, State.HEALTHY)
_PORT_GRACE = 0.4
"""How long the port must stay closed, since one refused connection may be a passing fault."""
_STORM_LEAD = 60.0
"""A cancel storm that ended this soon before a wedge is named as its likely trigger."""
_FAULT_LEAD = 600.0
"""A GPU fault that was logged this soon before a failure is named with it."""
_MAX_FAULTS_NAMED = 3
_STEP_LIMIT = 300.0
"""SGLang's default for `watchdog_timeout`, for an engine that does not tell its own."""
_FOLLOWER = Assessment(
    State.STARTING,
    HealthReason.NOT_THE_HEAD,
    "This is not the engine's first host, so it serves no API. Run a worker here, as "
    "`run --take-port` does if --nnodes and --node-rank are in its command and not in a script.",
)


def assess(facts: Facts, settings: HealthSettings, now: float) -> Assessment:
    if facts.is_follower:
        found = _down(facts, settings, now) or _FOLLOWER
    elif facts.has_served:
        found = (
            _down(facts, settings, now)
            or unattended_outage(facts, settings, now)
            or _running(facts, settings, now)
        )
    else:
        found = unattended_outage(facts, settings, now) or _starting(facts, settings, now)
    answers = (max(r.answered_at, facts.output_at_rank(n)) for n, r in facts.ranks.items())
    kept = _keeps_clients_waiting(facts, settings, found, now)
    views = (RankView(facts, number, settings, now) for number in facts.ranks)
    seen = facts.ranks_known and all(view.has_worked_since(facts.launched_at) for view in views)
    away = {host.name: host.away_for for host in facts.hosts if host.away_for is not None}
    causes = _missing_hosts(facts, found) + _gpu_faults(facts, found)
    return replace(
        found,
        role=facts.role,
        summary=found.summary + causes + " Clients wait for it." * kept,
        hosts_away=", ".join(away),
        hosts_away_for=round(max(away.values(), default=0.0), 1),
        follows_peer=_follows_peer(facts, found),
        unconfirmed=bool(facts.failures) or not seen,
        keeps_clients_waiting=kept,
        answered_at=min(answers, default=NEVER),
    )


def is_under_maintenance(facts: Facts, found: Assessment) -> bool:
    """Whether it is paused or updates its weights. A router counts if it waits for a pause."""
    if found.reason is HealthReason.WAITING_FOR_PEER and facts.role is Role.ROUTER:
        return any(peer.reason is HealthReason.PAUSED for peer in facts.peers.values())
    updated = found.reason is HealthReason.WEIGHT_UPDATE and lasting_maintenance(facts) is not None
    return updated or found.reason is HealthReason.PAUSED


def _keeps_clients_waiting(
    facts: Facts, settings: HealthSettings, found: Assessment, now: float
) -> bool:
    """This turns false a while after the last client has left, so that readiness returns.

    A new request can then show whether the pause is over.
    """
    if facts.clients_kept is None or not is_under_maintenance(facts, found):
        return False
    first, last = facts.clients_kept
    # A router waits longer than the engine behind it, so that one pause gives one page.
    limit = settings.wedged_after + settings.suspect_time * (facts.role is Role.ROUTER)
    return facts.age(first, last) >= limit and facts.age(last, now) < settings.limit(None)


def _follows_peer(facts: Facts, found: Assessment) -> bool:
    """A prefill or decode server that stands still beside a ready peer has a fault of its own."""
    if facts.role is Role.ROUTER and found.reason is HealthReason.WAITING_FOR_PEER:
        return any(peer.keeps_clients_waiting for peer in facts.peers.values())
    has_other = facts.role is not Role.ROUTER and any(p.ready for p in facts.peers.values())
    return found.reason is HealthReason.PEER_STUCK and not has_other


def _missing_hosts(facts: Facts, found: Assessment) -> str:
    if found.state not in (*FAILED_STATES, State.SUSPECT):
        return ""
    return "".join(f" {each}" for each in facts.missing_workers[:8] if each not in found.summary)


def _gpu_faults(facts: Facts, found: Assessment) -> str:
    recent = [fault for fault in facts.gpu_faults if fault.age < found.stalled_for + _FAULT_LEAD]
    if found.state not in FAILED_STATES or not recent:
        return ""
    return f" GPU faults: {'; '.join(fault.text for fault in recent[:_MAX_FAULTS_NAMED])}."


def _starting(facts: Facts, settings: HealthSettings, now: float) -> Assessment:
    ended = [f" On {host.name} it {host.ended}." for host in facts.hosts if host.ended]
    if facts.launch_failed or ended:
        summary = f"It ended before it had served.{''.join(ended[:8])}"
        return Assessment(State.DOWN, HealthReason.PROCESS_GONE, summary, proven=True)
    # A port that drops every request may be a proxy's, or that of a healthy engine in gRPC mode.
    restartable = facts.connection_failure is not ConnectionFailure.DROPPED
    group = Group(facts, None, facts.launched_at)
    blocks = "".join([f" {host.blocks}" for host in facts.hosts if host.blocks][:8])
    if facts.misplaced and facts.connection_failure is ConnectionFailure.REFUSED:
        # It may well serve on that other port, and a restart would change nothing.
        blocks, restartable = blocks + _MISPLACED.format(*facts.misplaced), False
    where = blocks + group.whereabouts()
    # A router cannot serve before its engines do.
    able_from = facts.peers_out_at if facts.role is Role.ROUTER else NEVER
    waited, limit = facts.age(max(facts.launched_at, able_from), now), settings.startup_limit
    still = facts.age(max(group.still_since() or now, facts.launched_at), now)
    stopped = facts.age(facts.stopped_since or now, now)
    if stopped >= settings.wedged_after:  # It may be of an earlier launch, and holds its place.
        summary = f"It cannot start.{blocks}"
        return Assessment(State.WEDGED, HealthReason.STARTUP_STALLED, summary, True, stopped)
    if waited >= limit:
        reason, stalled = HealthReason.STARTUP_TIMEOUT, waited
        summary = f"It has not served in the {format_duration(limit)} since its launch.{where}"
    elif still >= settings.limit(None):
        reason, stalled = HealthReason.STARTUP_STALLED, still
        summary = f"It has not served since its launch, and no rank does any work.{where}"
    elif blocks:
        return Assessment(State.STARTING, HealthReason.START_BLOCKED, f"It cannot start.{blocks}")
    else:
        return Assessment(State.STARTING, HealthReason.NOT_SERVED_YET, "It has not served yet.")
    return Assessment(State.WEDGED, reason, summary, False, stalled, restartable)


def _down(facts: Facts, settings: HealthSettings, now: float) -> Assessment | None:
    failure, dead = facts.connection_failure, facts.died_first
    if facts.launch_failed and facts.is_child and not failure:
        summary = "Its process has exited, and another program answers on its port."
        return Assessment(State.DOWN, HealthReason.PROCESS_GONE, summary, proven=True)
    lasted = facts.age(max(facts.failing_since, facts.delivered_at), now)
    if failure is ConnectionFailure.UNREACHABLE and lasted >= settings.wedged_after:
        summary = "Its host cannot be reached."
        return Assessment(State.DOWN, HealthReason.UNREACHABLE, summary, False, lasted)
    by_proxy = failure is ConnectionFailure.DROPPED and lasted >= settings.suspect_time
    if not by_proxy and (failure is not ConnectionFailure.REFUSED or lasted < _PORT_GRACE):
        return None
    if by_proxy and not dead:
        summary = "Something in front of it answers with errors, or drops every connection."
        return Assessment(State.DOWN, HealthReason.PROXY_ANSWERS, summary, False, lasted, False)
    if not dead:
        return Assessment(State.DOWN, HealthReason.PORT_CLOSED, "Its port is closed.", True, lasted)
    followed = f"{facts.placed(dead[:8])} died, and the server followed."
    where = f" on {host}" if (host := facts.host_of.get(SERVER)) else ""
    summary = f"Its process{where} has exited." if SERVER in dead else followed
    return Assessment(State.DOWN, HealthReason.PROCESS_GONE, summary, True, lasted)


def _running(facts: Facts, settings: HealthSettings, now: float) -> Assessment:
    ranks = tuple(judge_rank(RankView(facts, n, settings, now)) for n in sorted(facts.ranks))
    worst = min(ranks, key=_severity)
    if facts.dp_ranks_tied and worst.state is State.WEDGED:
        # Ranks that step together stop together. Their stalls were only noticed at other times.
        ranks = tuple(
            replace(r, state=worst.state) if r.state is State.SUSPECT else r for r in ranks
        )
    canaries_ended = (max(r.canary_ok_at, r.canary_refused_at) for r in facts.ranks.values())
    heard = facts.traffic.last_output or max(canaries_ended) > NEVER
    probed = facts.canary_usable and not (facts.releases_memory or may_have_released(facts))
    if worst.state is State.HEALTHY and probed and not heard:
        # Only its counters show that it once served. It may be hung, and calling it healthy would
        # resolve the open incident.
        summary = "It has not answered a probe yet."
        return Assessment(State.STARTING, HealthReason.NOT_SERVED_YET, summary)
    summary = worst.summary
    alike = [str(rank.dp_rank) for rank in ranks if rank.state is worst.state]
    if len(alike) < len(ranks):
        summary = f"DP rank {', '.join(alike[:16])} of {len(ranks)}: {summary}"
    trigger = None
    storm = facts.traffic.last_storm
    if worst.state is State.WEDGED and storm and storm.began_at > facts.launched_at:
        began = now - worst.stalled_for
        if storm.ended_at > began - _STORM_LEAD and storm.began_at < began + settings.suspect_time:
            trigger = f"a storm of {storm.cancelled} cancellations"
            summary += f" The likely trigger is {trigger} just before."
    return Assessment(
        worst.state,
        worst.reason,
        summary,
        worst.proven,
        worst.stalled_for,
        worst.restartable,
        max((rank.still_for for rank in ranks if rank.restartable), default=0.0),
        ranks,
        trigger,
        step_limit=(facts.step_limit or _STEP_LIMIT) if worst.may_compute else None,
    )


def _severity(rank: RankAssessment) -> tuple[int, bool, bool, bool, float]:
    doubts = not rank.proven, not rank.restartable, rank.may_compute
    return _WORST_FIRST.index(rank.state), *doubts, -rank.stalled_for
