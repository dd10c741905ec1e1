"""Decides when to ask the engine something. No I/O and no clock.

Every probe is a line in the engine's log. So an engine that is idle, or whose tokens flow, is
asked seldom, and it is asked closely only while there is doubt.
"""

from collections.abc import Iterable

from ....common.maintenance_routes import PAUSES
from ....common.traffic import LONG_SILENCE
from ....engine.roles import Role
from ..assessment import Assessment, HealthReason, State
from ..facts import NEVER
from . import busy_reasons
from .maintenance import is_paused, may_have_released
from .rank_view import RankView
from .router import can_serve

_NEEDS_NO_CLOSE_WATCH = (HealthReason.PAUSED, HealthReason.WEIGHT_UPDATE, HealthReason.COMPILING)


def poll_is_due(views: Iterable[RankView], assessment: Assessment, last_began: float) -> bool:
    """Whether to read the engine's statistics now."""
    return any(view.now - last_began >= _poll_gap(view, assessment, last_began) for view in views)


def _poll_gap(view: RankView, assessment: Assessment, last_began: float) -> float:
    facts, rank, soon = view.facts, view.rank, view.settings.poll_interval
    if not facts.has_served or facts.connection_failure:
        return soon / 2 if facts.connection_failure else soon
    if assessment.reason in _NEEDS_NO_CLOSE_WATCH:
        return view.settings.suspect_time
    failed = max(facts.traffic.last_failure or NEVER, rank.canary_refused_at) > last_began
    # If its requests pass no relay, only its statistics can show that their tokens have stopped.
    unrelayed = rank.running and not view.all_requests and facts.router_stalled_for is None
    doubt = max(assessment.stalled_for, facts.router_stalled_for or 0) >= soon
    if assessment.state is not State.HEALTHY or doubt or failed or unrelayed:
        return soon
    only_transfers = rank.transferring and not rank.running
    awaited = (view.all_requests or only_transfers) and view.age(facts.output_at) >= soon
    if view.has_faulty_process or (awaited and view.age(_first_sent_at(view)) >= soon):
        return 1.5 * soon
    return 1.5 * soon if _may_have_lost_one(view) else view.settings.calm_interval


def _may_have_lost_one(view: RankView) -> bool:
    """Whether a request is silent, and the last counts fall short of those that are open."""
    counts = [rank.count for rank in view.facts.ranks.values() if rank.count]
    if not counts or view.number != min(view.facts.ranks):
        return False
    requests = view.all_requests
    if all(view.now - (r.last_output or r.sent_at) < LONG_SILENCE for r in requests):
        return False
    return sum(count.running + count.waiting for count in counts) < len(requests)


def _first_sent_at(view: RankView) -> float:
    """When the oldest open request was sent, so that a quick one causes no poll."""
    return min((request.sent_at for request in view.all_requests), default=NEVER)


def canary_is_safe(view: RankView, *, after_restart: bool) -> bool:
    """A request to an engine that has released its memory can crash it."""
    facts = view.facts
    busy = busy_reasons.by_maintenance(view, view.now)
    if is_paused(facts) or (busy and busy.until > view.now):
        return False
    # A release that bypasses the relay cannot be seen in time. Only an idle engine is released.
    is_told = any(call.accepted and call.path in PAUSES for call in facts.traffic.admin_calls)
    unseen = facts.releases_memory and facts.has_served and not (is_told or after_restart)
    behind = facts.peers.values() if facts.role is Role.ROUTER else ()
    if unseen or may_have_released(facts) or any(e.reason is HealthReason.PAUSED for e in behind):
        # If a client's request has not crashed the engine, a canary will not either.
        return any(view.age(r.sent_at) >= view.settings.poll_interval for r in view.all_requests)
    return True


def call_needs_canary(view: RankView) -> bool:
    """Whether a maintenance call waits, and nothing has shown yet that the rank works."""
    since = view.facts.call_waits_since
    if since is None or not (view.facts.has_served and view.canary_usable):
        return False
    return max(view.rank.canary_sent_at, view.facts.output_at) < since


def canary_is_due(view: RankView, last_ended: float) -> bool:
    """Whether to send a canary now. The more doubt there is about the rank, the sooner."""
    facts, rank, soon = view.facts, view.rank, view.settings.poll_interval
    if facts.call_waits_since is not None:
        return call_needs_canary(view) and view.now - max(last_ended, facts.output_at) >= soon / 4
    if not facts.has_served:
        return view.now - last_ended >= (view.settings.suspect_time if rank.canary_status else soon)
    if facts.canary_wanted_after is not None:
        return view.now - last_ended >= soon
    waiting_since = view.waiting_since() or rank.waiting_since
    waits = waiting_since is not None and view.age(max(waiting_since, rank.worked_at)) >= 2 * soon
    frozen = view.frozen_for >= 2 * soon and rank.read_at > last_ended
    troubled = view.has_faulty_process or facts.connection_failure or rank.canary_due_since
    in_doubt = troubled or (view.canary_usable and (view.has_plain_stream or waits or frozen))
    calm = view.settings.calm_interval
    gap = soon if in_doubt or view.number in facts.failures else calm
    # Only a client's pin ties output to one of several ranks, so each rank also gets canaries.
    is_unchecked = len(facts.ranks) > 1 and view.now - last_ended >= calm
    return is_unchecked or view.now - max(last_ended, view.output_at) >= gap


def canary_is_lost(view: RankView, sent_at: float, state: State) -> bool:
    """Whether to cancel an open canary, because waiting for it could hide that the engine serves.

    One that may be in a live scheduler's queue is never cancelled.
    """
    rank, waited = view.rank, view.age(sent_at)
    if sent_at < (view.facts.canary_wanted_after or NEVER) and view.is_overdue(sent_at):
        return True  # It went to engines that have failed since, and its answer would not count.
    if waited < view.settings.wedged_after / 2:
        return False
    if view.facts.role is Role.ROUTER and _engines_have_overtaken(view, sent_at):
        return True
    if view.heartbeat_is_fresh:
        return not (rank.waiting or rank.running)
    overtaken = view.output_at > sent_at and not (view.requests or rank.waiting)
    stuck = state in (State.WEDGED, State.STARTING) and waited >= view.settings.wedged_after
    return overtaken or stuck


def _engines_have_overtaken(view: RankView, sent_at: float) -> bool:
    """Whether each engine that could hold a router's canary in its queue has served a later one."""
    engines = [peer for peer in view.facts.peers.values() if peer.ready]
    later = (peer.state is State.HEALTHY and peer.answered_at > sent_at for peer in engines)
    return bool(engines) and can_serve(view.facts.peers) and all(later)
