"""The known causes of silence, each with the time until which it holds. No I/O and no clock.

In each rule, `due` is the time since which a request has waited at the rank without progress.
"""

from typing import NamedTuple

from ....common.maintenance_routes import PAUSES
from ....engine.logs import LogEvent
from ....engine.roles import Role
from ..assessment import HealthReason
from ..facts import NEVER
from .activity import STILL, Activity
from .group import Group, name_ranks
from .maintenance import Maintenance, awaited_since, latest_maintenance, standing_calls
from .rank_view import RankView

IS_PAUSED = "It has been paused."
_COMPILE_LOG_LEAD = 5.0
"""A line about compiling still counts if it came this many seconds before progress was due."""
_CANCELS_REMEMBERED = 3600.0


class Stall(NamedTuple):
    """What overdue progress means when no known cause explains it."""

    reason: HealthReason
    summary: str
    restartable: bool = True
    not_before: float = NEVER
    """Earlier time does not count, because the canary spent it in the engine's queue."""


class BusyReason(NamedTuple):
    reason: HealthReason
    summary: str
    until: float
    """When it stops explaining the silence."""
    afterwards: Stall | None = None
    """What the silence means after that, if this cause implies anything."""


def by_maintenance(view: RankView, due: float) -> BusyReason | None:
    limits, facts = view.settings.busy_limits, view.facts
    work = latest_maintenance(facts)
    if work and view.stalled_before(work.since):
        return None  # The HTTP server accepts a pause even if the ranks have long stopped.
    if work is None or (work.until is not None and work.until < due):
        if not facts.says_paused or _paused_in_stall(view):
            return None
        work = Maintenance(HealthReason.PAUSED, due, None)
    paused = work.reason is HealthReason.PAUSED
    until = work.since + (limits.paused if paused else limits.weight_update)
    summary = IS_PAUSED if paused else "Its weights are being updated."
    return BusyReason(work.reason, summary, min(until, work.until or until))


def _paused_in_stall(view: RankView) -> bool:
    """A pause that a hung engine never answers still makes it say that it is paused."""
    calls = standing_calls(view.facts)
    return any(call.path in PAUSES and view.stalled_before(call.sent_at) for call in calls)


def update_may_run(view: RankView) -> bool:
    """Whether a caller still waits for an update that the engine got while it worked.

    No answer says that it was accepted, so this puts off the restart, but not the page.
    """
    sent_at = awaited_since(view.facts)
    if sent_at is None or view.stalled_before(sent_at) or view.facts.is_silent:
        return False
    return view.age(sent_at) < view.settings.busy_limits.weight_update


def may_be_full(view: RankView, due: float) -> bool:
    """Whether the canary may only be queued, at an engine whose queue cannot be seen.

    The engine's own check also passes in some hangs, so this puts off the restart, not the page.
    """
    passed_at = view.facts.health_passed_at
    passes = passed_at > max(due, view.facts.health_failed_at) and not view.has_counters
    return passes and view.age(due) < view.settings.busy_limits.queue_full


def by_own_check(view: RankView, due: float) -> BusyReason | None:
    """The engine's own check passes whenever any output reaches its HTTP server."""
    passed_at, limit = view.facts.health_passed_at, due + view.settings.busy_limits.queue_full
    if passed_at <= due or not view.is_blind:
        return None
    summary = "A stream is silent, and the engine's own check passes."
    stall = Stall(HealthReason.NO_PROGRESS, summary, False) if limit < passed_at else None
    return BusyReason(HealthReason.QUEUE_FULL, summary, min(limit, passed_at), stall)


def by_work_seen(view: RankView, group: Group, due: float) -> BusyReason | None:
    """Work that the samples really show, anywhere in the group or the front end."""
    limits = view.settings.busy_limits
    causes = [
        (Activity.COMPILING, HealthReason.COMPILING, limits.compiling, "compiling kernels"),
        (Activity.COMPUTING, HealthReason.LONG_PREFILL, limits.long_prefill, "computing"),
        (Activity.RELEASED, HealthReason.PAUSED, limits.paused, "without its GPU memory"),
    ]
    if not view.heartbeat_is_fresh:  # A scheduler whose loop turns is loading no weights.
        reading = Activity.READING, HealthReason.WEIGHT_UPDATE, limits.weight_update
        causes.append((*reading, "reading weights"))
    found = []
    for activity, reason, limit, phrase in causes:
        if seen := group.last(activity):
            # A GPU's figures are averages over as much as a second, so they lag behind it.
            ended = seen.span.until + view.settings.poll_interval
            until = min(ended, max(due, seen.span.began) + limit)
            found.append(BusyReason(reason, f"It is {phrase}, in {name_ranks(seen.names)}.", until))
    holding = [busy for busy in found if busy.until > view.now]
    return holding[0] if holding else max(found, key=lambda busy: busy.until, default=None)


def by_compile_in_log(view: RankView, group: Group, due: float) -> BusyReason | None:
    """A logged compile explains silence up to that line, or for longer if no rank can be seen."""
    log_events = view.facts.log_events
    logged, stepped = (log_events.get(e, NEVER) for e in (LogEvent.COMPILING, LogEvent.STEP))
    if logged < due - _COMPILE_LOG_LEAD or logged <= max(stepped, view.delivered_at):
        return None
    limit = due + view.settings.busy_limits.compiling
    until = min(logged, limit) if group.is_seen else limit
    return BusyReason(HealthReason.COMPILING, "It is compiling kernels.", until)


def by_garbage_collection(view: RankView, group: Group, due: float) -> BusyReason | None:
    """A garbage collection looks like an endless loop, so it counts only if its limit is set."""
    limit, ranks = view.settings.busy_limits.garbage_collection, group.ranks
    names = [name for name in ranks if ranks[name].activity is Activity.IN_PYTHON]
    waiting = sum(seen.activity in STILL | {Activity.UNKNOWN} for seen in ranks.values())
    if limit is None or not 0 < len(names) <= waiting:
        return None
    summary = f"The other ranks wait while {name_ranks(names)} runs, as in a garbage collection."
    return BusyReason(HealthReason.GARBAGE_COLLECTION, summary, due + limit)


def by_working(view: RankView, due: float) -> BusyReason | None:
    """The scheduler works, so the canary may only be waiting for its turn."""
    rank, limits = view.rank, view.settings.busy_limits
    reason, limit = HealthReason.QUEUE_FULL, due + limits.queue_full
    if rank.worked_at <= due or view.output_is_stuck(due):
        return None
    summary = "It works, and requests wait in its queue."
    # An engine whose counters move has not stopped, so a late canary alone never restarts it.
    stall = Stall(HealthReason.NO_PROGRESS, "It works, and its queue does not move.", False)
    clients_wait = bool(view.all_requests)
    if rank.decode_at <= due and view.facts.role is not Role.PREFILL:
        reason, limit = HealthReason.LONG_PREFILL, due + limits.long_prefill
        summary = "It is prefilling long prompts."
        stalled = "Prefill goes on, and nothing is decoded."
        stall = Stall(HealthReason.DECODE_STALLED, stalled, clients_wait)
    elif _slots_are_held(view, due):
        limit = due + view.settings.limit(limits.slots_held)
        held = "Requests whose clients left hold its slots, and the queue waits."
        stall = Stall(HealthReason.SLOTS_HELD, held, clients_wait)
    elif view.age(view.facts.output_at) < view.settings.wedged_after:
        limit = view.now  # Recent tokens of no known rank may have come from this one.
    if limit < rank.worked_at:
        return BusyReason(reason, summary, limit, afterwards=stall)
    return BusyReason(reason, summary, rank.worked_at)


def _slots_are_held(view: RankView, due: float) -> bool:
    """Whether the running requests seem to be ones that their clients have cancelled."""
    rank, facts = view.rank, view.facts
    if not (rank.running and rank.waiting) or rank.prefill_at > due or view.streams:
        return False
    # Any hang-up can log the line once. A request that runs on logs it again and again.
    logged = facts.log_events.get(LogEvent.LOST_ABORT, NEVER)
    if logged > due and view.age(logged) < view.settings.wedged_after:
        return True
    # One request can fill many slots, so none that is open may have been admitted.
    if any(request.sent_at <= rank.admitted_at for request in facts.traffic.requests):
        return False
    since = max(view.now - _CANCELS_REMEMBERED, facts.launched_at)
    ours = len(facts.traffic.requests) + (rank.canary_due_since is not None)
    all_ours_wait = len(facts.ranks) == 1 and ours <= rank.waiting
    return all_ours_wait and sum(at > since for at in facts.traffic.cancels) >= rank.running
