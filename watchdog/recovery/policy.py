"""Decides what to do about an engine now. It does no I/O, and the time is passed in."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto

from ..checks.health.assessment import FAILED_STATES, State
from ..common.durations import format_duration
from .history_record import RestartHistory
from .remedies.trouble import Trouble
from .settings import RecoverySettings, Remedy

_RESTART_AFTER = 120.0
_STILL_SHARE = 0.25
"""The part of `restart_after` that is waited when every rank is seen to do no work."""
_HOST_WAIT = 300.0
"""After this long without one of the engine's hosts, requests no longer wait for a restart."""
_FOLLOW_WITHIN = 60.0
"""Later than this, a second restart would lengthen the outage by more than it is likely to help."""
_NEWS_TAKES = 5.0
"""A very quick restart may be over before the partner has heard of it."""
_LEAD, _LEAD_SHARE = 1.0, 0.01
"""A restart begins this much early, to save its evidence and still act within the limit."""


class DecisionReason(StrEnum):
    # Reasons to act
    WEDGED = "wedged"
    DOWN = "down"
    LEAK_SPIKE = "leak_spike"
    CORRUPTION = "corruption"
    MANUAL = "manual"
    PARTNER = "partner"
    # Reasons not to act
    NOTHING_WRONG = "nothing_wrong"
    STARTING = "starting"
    UNDER_WAY = "under_way"
    NO_RESTARTER = "no_restarter"
    PAUSED = "paused"
    SUPERVISOR_RESTARTING = "supervisor_restarting"
    STOPPED_ON_PURPOSE = "stopped_on_purpose"
    FAULT_ELSEWHERE = "fault_elsewhere"
    PARTNER_STARTING = "partner_starting"
    HOST_AWAY = "host_away"
    TOO_EARLY = "too_early"
    BACKING_OFF = "backing_off"
    GAVE_UP = "gave_up"
    REMEDY_HOLDS = "remedy_holds"
    REMEDIES_SPENT = "remedies_spent"
    HISTORY_UNSAVED = "history_unsaved"
    DRY_RUN = "dry_run"


REMEDY_REASONS = (DecisionReason.LEAK_SPIKE, DecisionReason.CORRUPTION)


class SupervisorStatus(StrEnum):
    """The engine, as its own supervisor (such as systemd or Docker) sees it."""

    UNKNOWN = "unknown"
    RUNNING = "running"
    RESTARTING = "restarting"
    STOPPED = "stopped"
    """Someone stopped it on purpose."""
    DEAD = "dead"
    """It has ended, and nothing else will start it."""


@dataclass(frozen=True, slots=True)
class Situation:
    state: State
    proven: bool = False
    stalled_for: float = 0.0
    still_for: float = 0.0
    down_for: float = 0.0
    restartable: bool = True
    supervisor: SupervisorStatus = SupervisorStatus.UNKNOWN
    has_restarter: bool = True
    under_way: bool = False
    """An action on this engine or its group has not ended."""
    partner_starting: bool = False
    partner_paused: bool = False
    follows_partner: bool = False
    """The other half of its pair has just been restarted by its own watchdog, and it has not."""
    trouble: Trouble | None = None
    history_saved: bool = True
    hosts_away: str = ""
    """Those whose workers would have to start their ranks again, and do not answer."""
    hosts_away_for: float = 0.0
    culprits_found: int = 0
    step_limit: float | None = None
    """The engine's own time limit for a step, if its ranks may be in the middle of one."""


@dataclass(frozen=True, slots=True)
class Decision:
    reason: DecisionReason
    summary: str
    remedy: Remedy | None = None
    """What to do now, or None to do nothing."""


class _Effect(Enum):
    """What a veto means for requests that could wait for a new engine."""

    DELAYS = auto()
    """The veto ends by itself, so a new engine is still coming."""
    BLOCKS = auto()
    """The watchdog will not act, but it still waits for an engine that something else restarts."""
    DISABLES = auto()
    """The watchdog neither acts nor waits for a new engine."""


_Vetoes = Iterator[tuple[_Effect, DecisionReason, str]]


def decide(
    situation: Situation, history: RestartHistory, settings: RecoverySettings, now: float
) -> Decision:
    if situation.under_way:
        return Decision(DecisionReason.UNDER_WAY, "An action is under way.")
    wanted = _wanted(situation, history, settings)
    for _, reason, summary in _vetoes(wanted, situation, history, settings, now):
        return Decision(reason, summary)
    return wanted


def follows_partner(
    restarted_at: float, under_way: bool, serving_since: float, history: RestartHistory, now: float
) -> bool:
    """Whether an engine is older than its partner's restart, and that has only just begun."""
    last = history.last(Remedy.RESTART)
    is_older = max(serving_since, last.ended_at if last else serving_since) < restarted_at
    return is_older and now - restarted_at < (_FOLLOW_WITHIN if under_way else _NEWS_TAKES)


def restart_coming(
    situation: Situation, history: RestartHistory, settings: RecoverySettings, now: float
) -> bool:
    """Whether waiting brings a new engine if this one has failed, or were to fail now."""
    failed = situation if situation.state in FAILED_STATES else replace(situation, state=State.DOWN)
    wanted = _wanted(failed, history, settings)
    effects = {effect for effect, _, _ in _vetoes(wanted, failed, history, settings, now)}
    if situation.state is State.STARTING or situation.supervisor is SupervisorStatus.RESTARTING:
        return _Effect.DISABLES not in effects
    return effects <= {_Effect.DELAYS}


def _wanted(situation: Situation, history: RestartHistory, settings: RecoverySettings) -> Decision:
    """What the engine's state calls for, before any veto is considered."""
    if situation.follows_partner:
        summary = "The other half of its pair is being restarted, which calls for a restart."
        return Decision(DecisionReason.PARTNER, summary, Remedy.RESTART)
    if situation.state in FAILED_STATES:
        summary = f"The engine is {situation.state}, which calls for a restart."
        return Decision(DecisionReason(situation.state), summary, Remedy.RESTART)
    if situation.state is State.STARTING:
        return Decision(DecisionReason.STARTING, "The engine is starting, and is left alone.")
    trouble = situation.trouble
    if trouble is None or not settings.spike_remedies:
        return Decision(DecisionReason.NOTHING_WRONG, "There is nothing to do.")
    if trouble.holding:
        return Decision(DecisionReason.REMEDY_HOLDS, trouble.holding)
    tried = trouble.in_force | {old.remedy for old in history.attempts if old.at >= trouble.since}
    for remedy in settings.spike_remedies:
        if remedy not in tried and trouble.fits(remedy, settings):
            reason = DecisionReason.LEAK_SPIKE if trouble.spiking else DecisionReason.CORRUPTION
            return Decision(reason, f"The {trouble.name} calls for the remedy {remedy}.", remedy)
    return Decision(DecisionReason.REMEDIES_SPENT, trouble.why_no_more(settings))


def _vetoes(
    wanted: Decision,
    situation: Situation,
    history: RestartHistory,
    settings: RecoverySettings,
    now: float,
) -> _Vetoes:
    """Every reason not to apply the wanted remedy now. The first one is reported."""
    if wanted.remedy is None:
        return
    # As in one process, only the engine that is the cause needs evidence and a budget.
    if follows := wanted.reason is DecisionReason.PARTNER:
        situation = replace(situation, restartable=True, partner_starting=False)
    if history.is_paused(now) or situation.partner_paused:
        effect = _Effect.DISABLES if history.is_paused(now) else _Effect.BLOCKS
        yield effect, DecisionReason.PAUSED, "Recovery is paused, so nothing is done."
    if wanted.remedy is Remedy.RESTART:
        yield from _restart_vetoes(situation, history)
    if not follows:
        if summary := _too_early(situation, history, settings, wanted.remedy, now):
            yield _Effect.DELAYS, DecisionReason.TOO_EARLY, summary
        yield from _budget_vetoes(situation, history, settings, wanted.remedy, now)
    if settings.dry_run:
        summary = f"Dry run, so nothing is done. {wanted.summary}"
        yield _Effect.DISABLES, DecisionReason.DRY_RUN, summary
    if settings.require_history and not situation.history_saved:
        summary = "Nothing is done until the history can be saved."
        yield _Effect.BLOCKS, DecisionReason.HISTORY_UNSAVED, summary


def _restart_vetoes(situation: Situation, history: RestartHistory) -> _Vetoes:
    """The vetoes that apply to a restart, but not to the milder remedies."""
    if not situation.has_restarter:
        summary = "No way to restart is configured, so nothing is done."
        yield _Effect.DISABLES, DecisionReason.NO_RESTARTER, summary
    if history.gave_up and situation.state in FAILED_STATES:
        summary = "Restarts did not help, so no more are tried."
        yield _Effect.DISABLES, DecisionReason.GAVE_UP, summary
    if situation.supervisor is SupervisorStatus.RESTARTING:
        summary = "Its own supervisor is restarting it."
        yield _Effect.DELAYS, DecisionReason.SUPERVISOR_RESTARTING, summary
    if situation.supervisor is SupervisorStatus.STOPPED:
        summary = "It was stopped on purpose, and is left so."
        yield _Effect.DISABLES, DecisionReason.STOPPED_ON_PURPOSE, summary
    if not situation.restartable and situation.supervisor is not SupervisorStatus.DEAD:
        summary = "No restart: nothing shows that this engine itself has stopped."
        yield _Effect.DISABLES, DecisionReason.FAULT_ELSEWHERE, summary
    if situation.hosts_away:
        effect = _Effect.DELAYS if situation.hosts_away_for < _HOST_WAIT else _Effect.DISABLES
        summary = f"It is restarted once the worker on {situation.hosts_away} answers again."
        yield effect, DecisionReason.HOST_AWAY, summary
    if situation.partner_starting:
        summary = "No restart while one of its group is starting."
        yield _Effect.DELAYS, DecisionReason.PARTNER_STARTING, summary


def _too_early(
    situation: Situation,
    history: RestartHistory,
    settings: RecoverySettings,
    remedy: Remedy,
    now: float,
) -> str | None:
    restart_after = _RESTART_AFTER if settings.restart_after is None else settings.restart_after
    if situation.state not in FAILED_STATES:
        trouble = situation.trouble
        assert trouble is not None
        # While a cache is known to be faulty, each minute of waiting gives clients wrong answers.
        urgent = trouble.fault is not None and (trouble.refuted or remedy is Remedy.BYPASS_CACHE)
        last = history.attempts[-1] if history.attempts and not urgent else None
        if last and now < last.ended_at + settings.remedy_interval:
            return (
                f"{remedy} is next, once recovery.remedy_interval has passed since the last action."
            )
    elif not situation.proven and situation.supervisor is not SupervisorStatus.DEAD:
        lead = min(_LEAD, restart_after * _LEAD_SHARE)
        if_still = restart_after * _STILL_SHARE
        still = situation.still_for > 0
        limit, due = restart_after, situation.stalled_for + lead >= restart_after
        if settings.restart_after is None and situation.step_limit:
            limit, due = situation.step_limit, situation.stalled_for >= situation.step_limit
        if not (due or (still and situation.still_for + lead >= if_still)):
            if still:
                return f"It is restarted if no rank has worked for {format_duration(if_still)}."
            return f"It is restarted if the stall reaches {format_duration(limit)}."
    elif situation.state is State.DOWN and situation.supervisor is not SupervisorStatus.DEAD:
        grace = min(settings.down_grace, restart_after)
        if situation.down_for < grace:
            return f"It is restarted unless something else does so in {format_duration(grace)}."
    return None


def _budget_vetoes(
    situation: Situation,
    history: RestartHistory,
    settings: RecoverySettings,
    remedy: Remedy,
    now: float,
) -> _Vetoes:
    failed = situation.state in FAILED_STATES
    recent = history.count(remedy, since=now - settings.window)
    count = max(recent, history.uncured if failed else 0)
    # Each request that crashed the engine, and is now refused, allows one more restart.
    explained = min(situation.culprits_found, settings.max_restarts) if failed else 0
    spent = count >= settings.max_restarts + explained
    # With the budget spent, the last restart still gets its time to work before anyone is paged.
    gap = settings.min_interval * (1 if spent else 2 ** max(recent - 1, 0))
    if (last := history.last(remedy)) and now - last.ended_at < gap:
        summary = f"The last {remedy} was less than {format_duration(gap)} ago, so it waits."
        yield _Effect.DELAYS, DecisionReason.BACKING_OFF, summary
    if spent and failed:
        span = f"in {format_duration(settings.window)}" if recent == count else "in a row"
        restarts = "1 restart" if count == 1 else f"{count} restarts"
        summary = f"Gave up after {restarts} {span}: the engine is {situation.state} again."
        yield _Effect.BLOCKS, DecisionReason.GAVE_UP, summary
    elif spent:
        summary = f"The budget for the remedy {remedy} is spent."
        yield _Effect.DELAYS, DecisionReason.BACKING_OFF, summary
