"""What became of one generation request. It holds no prompt and no output. No I/O.

Every time is a reading of `time.monotonic`.
"""

from collections.abc import Callable, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from ..inspection.judge.blame import engine_fault
from ..inspection.judge.judgement import Judgement
from ..inspection.verdicts import Cause, Verdict
from ..wire.deltas import Usage
from ..wire.routes import ApiFormat
from .http.messages import HttpRequest
from .metrics import RequestOutcome, TurnResult
from .repair.actions import Action, RepairOutcome

_SECOND_ANSWERS = (Action.RETRY, Action.CONTINUE)


class Purpose(StrEnum):
    """Why an attempt was made."""

    FIRST = auto()
    RESEND = auto()
    CONTINUATION = auto()
    SECOND_ANSWER = auto()


class SentAttempt(NamedTuple):
    at: float
    purpose: Purpose
    to_fallback: bool


class TurnRecord(Struct, gc=False):
    api: ApiFormat
    arrived_at: float
    ended_at: float
    outcome: RequestOutcome
    """As the client sees it."""
    error: str | None
    """The relay's code for it, or else the engine's HTTP status, or `aborted`."""
    streamed: bool
    first_output_at: float | None
    """Of a stream."""
    held: float
    """Seconds for which it waited in the relay."""
    attempts: Sequence[SentAttempt]
    repairs: Sequence[tuple[Action, RepairOutcome]]

    # These describe the engine's first whole answer, and are known once that has been judged.
    verdict: Verdict | None = None
    cause: Cause | None = None
    engines_fault: bool = False
    repaired: bool = False
    usage: Usage = Usage()
    finish_reasons: Sequence[str] = ()

    # Reading these takes time, so they are set only for a trace. A client can choose both.
    request_id: str | None = None
    response_id: str | None = None

    def add(self, judgement: Judgement) -> None:
        self.verdict, self.usage = judgement.verdict, judgement.usage
        self.finish_reasons = [c.finish_reason for c in judgement.choices if c.finish_reason]
        if judgement.bad:
            self.cause = judgement.findings[0].cause
            self.engines_fault = engine_fault(judgement) is not None
            self.repaired = any(
                outcome is RepairOutcome.SUCCEEDED
                and (judgement.repairable or action in _SECOND_ANSWERS)
                for action, outcome in self.repairs
            )

    @property
    def result(self) -> TurnResult | None:
        """None if the client withdrew the request, or was told that the request is at fault."""
        if self.outcome is RequestOutcome.OK:
            if self.verdict is Verdict.CLEAN:
                return TurnResult.CLEAN
            if self.verdict is None:
                return TurnResult.UNINSPECTED
            if self.repaired:
                return TurnResult.REPAIRED
            return TurnResult.BAD if self.engines_fault else TurnResult.EXCUSED
        if self.outcome.is_failure or self.error in ("429", GAVE_UP):
            return TurnResult.FAILED
        return TurnResult.BAD if self.engines_fault else None


GAVE_UP = "client_gave_up"
"""The error of a request whose client hung up while the engine was out."""

EndTrace = Callable[[TurnRecord], None]
BeginTrace = Callable[[HttpRequest, ApiFormat], EndTrace | None]
"""It puts its own `traceparent` into the request. None means that the request is not sampled."""
