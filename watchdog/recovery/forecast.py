"""Says what ends a wait for a restart, and when, by asking the policy about later moments."""

from bisect import bisect_left
from dataclasses import replace

from ..checks.health.assessment import FAILED_STATES
from .history_record import RestartHistory
from .policy import Decision, DecisionReason, Situation, decide
from .settings import RecoverySettings

_TIMED_WAITS = (DecisionReason.TOO_EARLY, DecisionReason.BACKING_OFF)
_HORIZON = 30 * 86400
_NO_RESTART = {
    DecisionReason.GAVE_UP: "The restart budget is spent, so no restart follows.",
    DecisionReason.DRY_RUN: "Dry run, so no restart follows.",
}


def decide_ahead(
    situation: Situation, history: RestartHistory, settings: RecoverySettings, now: float
) -> tuple[Decision, int | None]:
    """The policy's decision, and the seconds until a restart if the failure stays as it is.

    A wait that would end in no restart says so, and promises none.
    """
    decision = decide(situation, history, settings, now)
    if situation.state not in FAILED_STATES or decision.reason not in _TIMED_WAITS:
        return decision, None

    def after(seconds: int) -> Decision:
        later = replace(
            situation,
            stalled_for=situation.stalled_for + seconds,
            still_for=situation.still_for and situation.still_for + seconds,
            down_for=situation.down_for + seconds,
        )
        return decide(later, history, settings, now + seconds)

    # Doubling first keeps the search near the present, where the budget is as it is now.
    limit = 1
    while limit < _HORIZON and after(limit).reason in _TIMED_WAITS:
        limit *= 2
    wait = bisect_left(range(limit), True, key=lambda s: after(s).reason not in _TIMED_WAITS)
    outcome = after(wait)
    if outcome.remedy:
        return decision, wait
    return replace(decision, summary=_NO_RESTART.get(outcome.reason, outcome.summary)), None
