"""Judges one data-parallel rank. No I/O and no clock."""

from dataclasses import replace

from ....engine.processes import ProcessStatus
from ....engine.roles import Role
from ..assessment import HealthReason, RankAssessment, State
from ..facts import NEVER
from . import busy_reasons, router
from .activity import Activity
from .busy_reasons import BusyReason, Stall
from .group import Group
from .maintenance import is_paused
from .rank_view import RankView
from .transfer import judge_transfer

_PROCESS_FAULTS = {
    ProcessStatus.DEAD: HealthReason.PROCESS_DEAD,
    ProcessStatus.STOPPED: HealthReason.PROCESS_STOPPED,
}
_IN_A_STEP = (HealthReason.SCHEDULER_STALLED, HealthReason.NO_PROGRESS)


def judge_rank(view: RankView) -> RankAssessment:
    due = view.due_since()
    if transfer := judge_transfer(view, due):
        return transfer
    if due is None or not view.is_overdue(due):
        waited = view.age(due) if due else 0.0
        if due is not None and (earlier := view.facts.earlier_failures.get(view.number)):
            summary = "It had stalled under the last watchdog, and has not answered since."
            return RankAssessment(view.number, State.SUSPECT, earlier.reason, summary)
        return _fails_everyone(view) or RankAssessment(view.number, *_on_time(view), False, waited)
    for status, reason in _PROCESS_FAULTS.items():
        if names := view.processes_that_are(status):
            names = [name for name in names if name in view.facts.died_first] or names
            verb = "is" if len(names) == 1 else "are"
            summary = f"{view.facts.placed(names[:8])} {verb} {status}, and no token comes."
            return RankAssessment(view.number, State.WEDGED, reason, summary, True, view.age(due))
    return _judge_silence(view, due)


def _judge_silence(view: RankView, due: float) -> RankAssessment:
    """A request is overdue. Work that is seen outranks a proof, and a proof outranks the rest."""
    rank, group = view.rank, Group(view.facts, view.number, due)
    work = busy_reasons.by_work_seen(view, group, due)
    # The GPU of a scheduler that steps and delivers nothing is at work too. That puts off the
    # restart, but it explains nothing, so it does not put off the page.
    steps = view.heartbeat_is_fresh and rank.worked_at > due
    causes = [
        busy_reasons.by_maintenance(view, due),
        None if steps and work and work.reason is HealthReason.LONG_PREFILL else work,
        busy_reasons.by_compile_in_log(view, group, due),
    ]
    stopped = Group(view.facts, view.number, max(due, rank.worked_at, rank.heartbeat_at or NEVER))
    stall = _name_stall(view, stopped, due)
    may_update = busy_reasons.update_may_run(view)
    if stopped.is_out_of_step:
        summary = stopped.whereabouts(": the ranks are out of step").strip()
        stall = Stall(HealthReason.RANKS_OUT_OF_STEP, summary)
        if not (work or may_update or any(busy and busy.until > view.now for busy in causes)):
            age = view.age(due)
            return RankAssessment(view.number, State.WEDGED, stall.reason, summary, True, age)
    causes += [
        busy_reasons.by_garbage_collection(view, group, due),
        router.by_engines(view, due),
        busy_reasons.by_working(view, due),
        busy_reasons.by_own_check(view, due),
    ]
    found = router.require_evidence(view, due, _busy_or_stalled(view, due, stall, causes))
    stalled = min(found.stalled_for, view.age(work.until if work else due))
    still_since = NEVER if stopped.is_out_of_step else stopped.still_since()
    still = 0.0 if still_since is None else min(stalled, view.age(still_since))
    in_step = found.reason in _IN_A_STEP and not (view.facts.on_cpu or stopped.gpus_are_read)
    found = replace(found, stalled_for=stalled, still_for=still, may_compute=in_step)
    if found.state is State.BUSY:
        return found
    released = any(seen.activity is Activity.RELEASED for seen in group.ranks.values())
    doubts = {
        "It is paused": released or is_paused(view.facts),
        "A call that may be at work has had no answer yet": may_update,
        "Its own check passes, so its queue may only be full": busy_reasons.may_be_full(view, due),
    }
    if why := next(filter(doubts.get, doubts), None):
        found = replace(found, summary=f"{found.summary} {why}.", restartable=False)
    return _with_earlier_stall(view, found)


def _with_earlier_stall(view: RankView, found: RankAssessment) -> RankAssessment:
    """The stall goes on from where the last watchdog process left it."""
    if not (earlier := view.facts.earlier_failures.get(view.number)):
        return found
    stalled = found.stalled_for + earlier.stalled_for
    state = State.WEDGED if stalled >= view.settings.wedged_after else found.state
    still = found.still_for and found.still_for + earlier.still_for
    return replace(found, state=state, stalled_for=stalled, still_for=still)


def _busy_or_stalled(
    view: RankView, due: float, stall: Stall, causes: list[BusyReason | None]
) -> RankAssessment:
    """Busy while any cause holds. Otherwise the stall counts from when the last one ended."""
    since = max(due, stall.not_before, view.rank.busy_at - view.settings.suspect_time)
    for busy in filter(None, causes):
        if not view.is_overdue(busy.until) and not (busy.afterwards and busy.until < view.now):
            return RankAssessment(view.number, State.BUSY, busy.reason, busy.summary)
        since, stall = max(since, busy.until), busy.afterwards or stall
    stalled = view.age(since)
    state = State.WEDGED if stalled >= view.settings.wedged_after else State.SUSPECT
    return RankAssessment(
        view.number, state, stall.reason, stall.summary, False, stalled, stall.restartable
    )


def _fails_everyone(view: RankView) -> RankAssessment | None:
    """An engine that gives canaries and clients errors needs a person, but has not stopped."""
    rank = view.rank
    since = max(rank.canary_refused_since, view.delivered_at, view.facts.output_at)
    if view.facts.role is Role.ROUTER:
        since = max(since, view.facts.peers_out_at)  # It passes on the errors of a failed engine.
    clients_fail = (view.facts.traffic.last_failure or NEVER) > since
    if not (rank.canary_errs and clients_fail) or view.age(since) < view.settings.wedged_after:
        return None
    summary = f"Canaries fail with HTTP {rank.canary_status}, and clients' requests fail too."
    reason, stalled = HealthReason.CANARY_FAILS, view.age(since)
    return RankAssessment(view.number, State.WEDGED, reason, summary, False, stalled, False)


def _on_time(view: RankView) -> tuple[State, HealthReason, str]:
    """The state, reason and summary of a rank whose progress is not overdue."""
    busy = busy_reasons.by_maintenance(view, view.now)
    if busy and busy.until > view.now:
        return State.BUSY, busy.reason, busy.summary
    if is_paused(view.facts):
        return State.BUSY, HealthReason.PAUSED, busy_reasons.IS_PAUSED
    if view.facts.key_refused:
        summary = "It refuses the watchdog's probes: set api_key."
        return State.HEALTHY, HealthReason.KEY_REFUSED, summary
    if view.rank.canary_status is not None and view.is_overdue(view.output_at):
        summary = "Its canaries are refused, and nothing shows a stall."
        return State.HEALTHY, HealthReason.PROBE_REFUSED, summary
    silent = view.is_overdue(view.output_at)
    tool_streams = [request for request in view.requests if request.has_tools and request.streamed]
    if silent and any(view.is_overdue(r.last_output or r.sent_at) for r in tool_streams):
        oldest = min(max(request.sent_at, view.output_at) for request in view.requests)
        if view.age(oldest) < view.settings.busy_limits.tool_call:
            summary = (
                "It answers canaries while a stream with tools is silent: the parser is buffering "
                "a call."
            )
            return State.BUSY, HealthReason.TOOL_CALL, summary
    if view.requests or view.rank.running or not silent:
        return State.HEALTHY, HealthReason.PROGRESS, "It is making progress."
    return State.HEALTHY, HealthReason.IDLE, "It is idle, and alive."


def _name_stall(view: RankView, group: Group, due: float) -> Stall:
    """The most specific description of the stall that the facts support."""
    rank, facts = view.rank, view.facts
    where = group.whereabouts()
    if group.still_since() is not None:
        where += " No rank does any work."
    if facts.is_silent and view.is_overdue(facts.failing_since):
        return Stall(HealthReason.FRONT_END_STUCK, f"Its HTTP server does not answer.{where}")
    if facts.role is Role.ROUTER:
        return router.name_stall(view)
    if blamed := router.blame_peers(view):
        return blamed
    if view.output_is_stuck(due) or (view.heartbeat_is_fresh and rank.waiting == 0):
        summary = "The scheduler turns, but its output does not arrive: suspect the detokenizer."
        sent, admitted = rank.canary_due_since, rank.canary_admitted_at
        if sent and admitted and admitted - sent > view.settings.suspect_time:
            return Stall(HealthReason.OUTPUT_STUCK, summary, not_before=admitted)
        return Stall(HealthReason.OUTPUT_STUCK, summary)
    if view.heartbeat_is_fresh and rank.waiting:
        summary = f"The scheduler turns, but admits none of the {rank.waiting} requests that wait."
        return Stall(HealthReason.QUEUE_STALLED, summary)
    if view.is_blind and rank.canary_due_since is None:
        # Its client may have asked for the silence, so something else must show a stop.
        shown = facts.health_failed_at > due or group.still_since() is not None
        return Stall(HealthReason.NO_PROGRESS, f"A stream has stopped.{where}", shown)
    if rank.heartbeat_at is None:
        summary = f"No token comes, and a canary does not return.{where}"
        return Stall(HealthReason.NO_PROGRESS, summary)
    return Stall(HealthReason.SCHEDULER_STALLED, f"The scheduler's heartbeat has stopped.{where}")
