"""What repair did to a response, as metric labels."""

from enum import StrEnum


class Action(StrEnum):
    SALVAGE = "salvage"
    """Leaked markup was turned into tool calls."""
    TIDY = "tidy"
    """Markup was removed from the text, or thinking was moved to its field. No call was added."""
    DROP_CALL = "drop_call"
    """An unusable call from the engine was withheld."""
    STOP_RUNAWAY = "stop_runaway"
    RETRY = "retry"
    CONTINUE = "continue"
    """The engine was asked to go on from the clean text that the client already had."""


class RepairOutcome(StrEnum):
    SUCCEEDED = "succeeded"
    BAD_AGAIN = "bad_again"
    """The second answer was no more usable than the first."""
    FAILED = "failed"
    """The engine refused the second request, or did not finish it."""
    NO_BUDGET = "no_budget"
    TOO_LATE = "too_late"
    """The client had already received content, and the turn could not be continued from it."""
    NOT_ALLOWED = "not_allowed"
    """The request is split over prefill and decode, has several choices, or cannot be rewritten."""


PAIRS = (
    *((action, RepairOutcome.SUCCEEDED) for action in Action if action is not Action.RETRY),
    (Action.SALVAGE, RepairOutcome.NOT_ALLOWED),
    (Action.CONTINUE, RepairOutcome.BAD_AGAIN),
    (Action.CONTINUE, RepairOutcome.FAILED),
    (Action.CONTINUE, RepairOutcome.NO_BUDGET),
    *((Action.RETRY, outcome) for outcome in RepairOutcome),
)
"""Every combination of action and outcome that can occur."""
