"""Judges one data-parallel rank. No I/O and no clock."""

from dataclasses import dataclass

from ..common.traffic import OpenRequest
from ..engine.client import Trouble
from ..engine.logs import Sign
from ..engine.processes import Status, dp_rank_of
from ..engine.roles import Role
from . import desync
from .assessment import RankAssessment, Reason, State
from .facts import NEVER, Facts, Sample
from .maintenance import Maintenance, latest_maintenance
from .settings import HealthSettings

_FAILED = (State.WEDGED, State.DOWN)
_COMPILE_LOG_LEAD = 5.0
_CANCELS_REMEMBERED = 3600.0


@dataclass(frozen=True, slots=True)
class Stall:
    """Progress is overdue. `since` leaves out the time that a known cause explains."""

    reason: Reason
    summary: str
    since: float
    restartable: bool = True


@dataclass(frozen=True, slots=True)
class Excuse:
    reason: Reason
    summary: str
    until: float
    """When it stops explaining the silence."""
    then: Stall | None = None
    """What the silence means after that, if the excuse itself says."""


class RankView:
    """The facts as they bear on one rank."""

    def __init__(self, facts: Facts, number: int, settings: HealthSettings, now: float) -> None:
        self.facts, self.number, self.settings, self.now = facts, number, settings, now
        self.rank = facts.ranks[number]
        traffic, alone = facts.traffic, len(facts.ranks) == 1
        output_at = traffic.last_output if alone else traffic.last_output_by_rank.get(number)
        self.output_at = NEVER if output_at is None else output_at
        self.delivered_at = max(self.output_at, self.rank.canary_ok_at, facts.launched_at)
        self.requests = [
            request
            for request in traffic.requests
            if not request.client_blocked and (alone or request.dp_rank == number)
        ]
        self.streams = [r for r in self.requests if r.streamed and r.last_output is not None]
        self.maintenance = latest_maintenance(traffic.admin_calls, facts.launched_at)

    def age(self, since: float) -> float:
        return self.facts.age(since, self.now)

    @property
    def heartbeat_is_fresh(self) -> bool:
        beat = self.rank.heartbeat_at
        return beat is not None and self.age(beat) < self.settings.suspect_time

    def faulty(self, status: Status) -> list[str]:
        return [
            name
            for name, seen in self.facts.processes.items()
            if seen is status and (dp_rank_of(name) in (None, self.number))
        ]

    def due_since(self) -> float | None:
        """Since when progress is owed; None if nothing is asked of the rank."""
        rank = self.rank
        marks = [] if rank.canary_due_since is None else [rank.canary_due_since]
        # A long whole answer, or a long queue, is silent too. Only a canary can tell.
        if marks or not self.facts.canary_usable:
            marks += [NEVER for stream in self.streams if not stream.has_tools]
            if rank.heartbeat_at is not None and not self.heartbeat_is_fresh:
                marks.append(max(rank.heartbeat_at, rank.worked_at))
        if rank.canary_due_since is not None:
            marks += [max(request.sent_at, rank.worked_at) for request in self.requests]
        elif not self.facts.canary_usable and rank.waiting_since is not None and not rank.running:
            marks.append(max(rank.waiting_since, rank.worked_at))
        return max(min(marks), self.delivered_at) if marks else None


def judge_rank(view: RankView) -> RankAssessment:
    due = view.due_since()
    if transfer := _transfer(view):
        return transfer
    if due is None or view.age(due) < view.settings.suspect_time:
        return _unremarkable(view, due)
    for status, reason in (
        (Status.DEAD, Reason.PROCESS_DEAD),
        (Status.STOPPED, Reason.PROCESS_STOPPED),
    ):
        if names := view.faulty(status):
            names = [name for name in names if name in view.facts.died_first] or names
            summary = (
                f"{', '.join(names[:8])} {'is' if len(names) == 1 else 'are'} {status}, and no "
                "token comes."
            )
            return RankAssessment(view.number, State.WEDGED, reason, summary, True, view.age(due))
    quiet_since = max(due, view.rank.worked_at, view.rank.heartbeat_at or NEVER)
    samples = [sample for sample in view.facts.samples if sample.at > quiet_since]
    excuses = [_maintenance(view, view.maintenance, due), _compiling(view, samples, due)]
    if not any(excuse and excuse.until > view.now for excuse in excuses):
        if proof := desync.out_of_step(samples, view.number):
            reason = Reason.RANKS_OUT_OF_STEP
            return RankAssessment(view.number, State.WEDGED, reason, proof, True, view.age(due))
        excuses += [_straggler(view, samples, due), _peer(view, due), _working(view, due)]
    return _weigh(view, _stall(view, samples, due), [excuse for excuse in excuses if excuse])


def _weigh(view: RankView, stall: Stall, excuses: list[Excuse]) -> RankAssessment:
    since = stall.since
    for excuse in excuses:
        if view.age(excuse.until) < view.settings.suspect_time and not (
            excuse.then and excuse.until < view.now
        ):
            return RankAssessment(view.number, State.BUSY, excuse.reason, excuse.summary)
        since, stall = max(since, excuse.until), excuse.then or stall
    stalled = view.age(since)
    state = State.WEDGED if stalled >= view.settings.wedged_after else State.SUSPECT
    return RankAssessment(
        view.number, state, stall.reason, stall.summary, False, stalled, stall.restartable
    )


def _unremarkable(view: RankView, due: float | None) -> RankAssessment:
    def verdict(state: State, reason: Reason, summary: str) -> RankAssessment:
        return RankAssessment(
            view.number, state, reason, summary, False, view.age(due) if due else 0.0
        )

    if view.facts.key_refused:
        return verdict(
            State.HEALTHY, Reason.KEY_REFUSED, "It refuses the watchdog's probes: set api_key."
        )
    going_on = view.maintenance and view.maintenance.until is None
    if (
        going_on
        and (excuse := _maintenance(view, view.maintenance, view.now))
        and excuse.until > view.now
    ):
        return verdict(State.BUSY, excuse.reason, excuse.summary)
    silence, limit = view.age(view.output_at), view.settings.busy_limits.tool_call
    if (
        any(r.has_tools and r.streamed and _silent(view, r) for r in view.requests)
        and silence >= view.settings.suspect_time
    ):
        oldest = min(max(r.sent_at, view.output_at) for r in view.requests)
        if view.age(oldest) < limit:
            summary = (
                "It answers canaries while a stream with tools is silent: the parser is buffering "
                "a call."
            )
            return verdict(State.BUSY, Reason.TOOL_CALL, summary)
    if view.requests or view.rank.running or silence < view.settings.suspect_time:
        return verdict(State.HEALTHY, Reason.PROGRESS, "It is making progress.")
    return verdict(State.HEALTHY, Reason.IDLE, "It is idle, and alive.")


def _silent(view: RankView, request: OpenRequest) -> bool:
    return view.age(request.last_output or request.sent_at) >= view.settings.suspect_time


def _maintenance(view: RankView, work: Maintenance | None, due: float) -> Excuse | None:
    limits = view.settings.busy_limits
    if work is None or (work.until is not None and work.until < due):
        work = Maintenance(Reason.PAUSED, due, None) if view.facts.says_paused else None
    if work is None:
        return None
    paused = work.reason is Reason.PAUSED
    # A resume may have gone straight to the engine, so a later token ends a pause too.
    resumed = view.delivered_at > work.since + view.settings.suspect_time
    if paused and work.until is None and resumed and not view.facts.says_paused:
        return None
    until = work.since + (limits.paused if paused else limits.weight_update)
    summary = "It has been paused." if paused else "Its weights are being updated."
    return Excuse(work.reason, summary, min(until, work.until or until))


def _compiling(view: RankView, samples: list[Sample], due: float) -> Excuse | None:
    limit, signs = due + view.settings.busy_limits.compiling, view.facts.signs
    seen = [sample for sample in samples if desync.compiling(sample, view.number)]
    if seen:
        names = desync.name_ranks(desync.compiling(seen[-1], view.number))
        until = limit if seen[-1] is samples[-1] else min(limit, seen[-1].at)
        return Excuse(Reason.COMPILING, f"It is compiling kernels, in {names}.", until)
    logged = signs.get(Sign.COMPILING, NEVER)
    if logged >= due - _COMPILE_LOG_LEAD and logged > max(
        signs.get(Sign.STEP, NEVER), view.delivered_at
    ):
        return Excuse(Reason.COMPILING, "It is compiling kernels.", limit)
    return None


def _straggler(view: RankView, samples: list[Sample], due: float) -> Excuse | None:
    if not samples or not (names := desync.stragglers(samples[-1], view.number)):
        return None
    settings = view.settings
    summary = (
        f"The other ranks wait while {desync.name_ranks(names)} works, as in a garbage collection."
    )
    until = due + settings.limit(settings.busy_limits.garbage_collection)
    return Excuse(Reason.GARBAGE_COLLECTION, summary, until)


def _peer(view: RankView, due: float) -> Excuse | None:
    waited_for = [
        n for n, peer in view.facts.peers.items() if peer.state in (State.STARTING, State.BUSY)
    ]
    if view.facts.role is not Role.ROUTER or not waited_for:
        return None
    summary = f"It waits for {', '.join(waited_for)}, which is starting or busy."
    return Excuse(Reason.WAITING_FOR_PEER, summary, due + view.settings.startup_limit)


def _working(view: RankView, due: float) -> Excuse | None:
    """The scheduler works, so the canary may only be waiting for its turn."""
    rank, limits = view.rank, view.settings.busy_limits
    if rank.canary_status == 429 and rank.heartbeat_at is None:
        return Excuse(
            Reason.QUEUE_FULL, "It turns requests away as overloaded.", due + limits.queue_full
        )
    if rank.worked_at <= due or _output_is_stuck(view, due):
        return None
    if rank.decode_at <= due and view.facts.role is not Role.PREFILL:
        summary, limit = "It is prefilling long prompts.", due + limits.long_prefill
        then = Stall(Reason.DECODE_STALLED, "Prefill goes on, and nothing is decoded.", limit)
        reason = Reason.LONG_PREFILL
    else:
        summary, limit = "It works, and requests wait in its queue.", due + limits.queue_full
        then = Stall(Reason.NO_PROGRESS, "It works, and finishes nothing.", limit)
        reason = Reason.QUEUE_FULL
        if _slots_are_held(view, due):
            limit = due + view.settings.limit(limits.slots_held)
            then = Stall(
                Reason.SLOTS_HELD,
                "Requests whose clients left hold its slots, and the queue waits.",
                limit,
            )
        elif view.age(view.facts.traffic.last_output or NEVER) < view.settings.wedged_after:
            limit = view.now  # Tokens of no known rank may be this one's.
    return Excuse(
        reason, summary, min(limit, rank.worked_at), then if limit < rank.worked_at else None
    )


def _output_is_stuck(view: RankView, due: float) -> bool:
    """Tokens are decoded and do not arrive. One move of the counter may only be a late report."""
    rank = view.rank
    decoding = len(rank.decode_times) == 3 and rank.decode_times[0] > due
    unheard = any(not stream.has_tools for stream in view.streams)
    return decoding and (rank.canary_admitted_at is not None or unheard)


def _slots_are_held(view: RankView, due: float) -> bool:
    rank, facts = view.rank, view.facts
    if not (rank.running and rank.waiting) or rank.prefill_at > due or view.streams:
        return False
    left = sum(
        at > max(view.now - _CANCELS_REMEMBERED, facts.launched_at) for at in facts.traffic.cancels
    )
    all_ours_wait = len(facts.ranks) == 1 and len(view.requests) <= rank.waiting
    return facts.signs.get(Sign.LOST_ABORT, NEVER) > due or (all_ours_wait and left >= rank.running)


def _stall(view: RankView, samples: list[Sample], due: float) -> Stall:
    rank, facts = view.rank, view.facts
    if (
        facts.trouble is Trouble.SILENT
        and view.age(facts.trouble_since) >= view.settings.suspect_time
    ):
        return Stall(Reason.FRONT_END_STUCK, "Its HTTP server does not answer.", due)
    if failed := [f"{name} is {p.state}" for name, p in facts.peers.items() if p.state in _FAILED]:
        return Stall(Reason.PEER_STUCK, f"No token comes, and {' and '.join(failed)}.", due, False)
    if facts.role is Role.ROUTER:
        alone = " Each engine answers alone, so suspect the KV transfer or the router." * bool(
            facts.peers
        )
        return Stall(
            Reason.NO_PROGRESS, f"A canary through the router does not return.{alone}", due, False
        )
    if rank.canary_status:
        return Stall(Reason.CANARY_FAILS, f"Canaries fail with HTTP {rank.canary_status}.", due)
    if _output_is_stuck(view, due) or (view.heartbeat_is_fresh and rank.waiting == 0):
        admitted = rank.canary_admitted_at
        queued = (
            admitted
            and rank.canary_due_since
            and admitted - rank.canary_due_since > view.settings.suspect_time
        )
        summary = "The scheduler turns, but its output does not arrive: suspect the detokenizer."
        return Stall(
            Reason.OUTPUT_STUCK, summary, max(due, admitted) if admitted and queued else due
        )
    if view.heartbeat_is_fresh and rank.waiting:
        summary = f"The scheduler turns, but admits none of the {rank.waiting} requests that wait."
        return Stall(Reason.QUEUE_STALLED, summary, due)
    sites = desync.group(samples[-1], view.number) if samples else {}
    where = f" {desync.describe(sites)}." if sites else ""
    if rank.heartbeat_at is not None:
        return Stall(
            Reason.SCHEDULER_STALLED, f"The scheduler's heartbeat has stopped.{where}", due
        )
    return Stall(Reason.NO_PROGRESS, f"No token comes, and a canary does not return.{where}", due)


def _transfer(view: RankView) -> RankAssessment | None:
    """A half's own canary skips the KV transfer, so it passes while real requests pile up."""
    rank, facts, settings = view.rank, view.facts, view.settings
    if rank.transferring_since is None or rank.running or not view.heartbeat_is_fresh:
        return None
    waited = view.age(max(rank.transferring_since, facts.traffic.last_output or NEVER))
    if waited < settings.suspect_time or view.faulty(Status.DEAD) or view.faulty(Status.STOPPED):
        return None
    summary = f"{rank.transferring} requests wait for KV transfer, and none gets through."
    stalled = waited - settings.limit(settings.busy_limits.transfer)
    occupied = (Reason.PROGRESS, Reason.LONG_PREFILL, Reason.QUEUE_FULL, Reason.NOT_SERVED_YET)
    if stalled < 0 or any(peer.reason in occupied for peer in facts.peers.values()):
        return RankAssessment(view.number, State.BUSY, Reason.WAITING_FOR_PEER, summary)
    failed = [n for n, p in facts.peers.items() if p.state in _FAILED and p.reason not in _BETWEEN]
    if failed:
        summary = f"{summary} The fault is in {', '.join(failed)}."
    reason = Reason.PEER_STUCK if failed else Reason.TRANSFER_STALLED
    # With the other half out of sight, it may be the one at fault, or only busy.
    return RankAssessment(
        view.number, State.WEDGED, reason, summary, False, stalled, bool(facts.peers) and not failed
    )


_BETWEEN = (Reason.TRANSFER_STALLED, Reason.PEER_STUCK)
