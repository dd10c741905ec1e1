"""The interface between the relay and repair, and the decision to retry a request."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from ...inspection.judge.judgement import Judgement
from ...inspection.judge.transcript import JudgedRequest, Transcript
from ...inspection.output import Finish
from ...wire.cache_salt import Bypass, judge_bypass, with_fresh_salt
from ...wire.request import with_fields
from ...wire.text_batching import TextBatcher
from .actions import Action, Ending, RepairOutcome
from .choice import RepairedChoice

MayRetry = Callable[[], bool]
CanContinue = Callable[[int], bool]
"""Whether the turn can go on from what the client has. It is given the period of the loop in
which that text ends, or 0."""


class Repairer(ABC):
    """Repairs the response to one request. If `end` asks for a retry, that is fed in too."""

    def __init__(self, request: JudgedRequest, request_body: bytes) -> None:
        self.judgement: Judgement | None = None
        """The judgement of the engine's first response, so that repair never hides a spike."""
        self.actions: list[tuple[Action, RepairOutcome]] = []
        self.bypass: Bypass | None = None
        """Whether the retry bypassed the prefix cache. None until a retry has been answered."""
        self.runaway = False
        """When this is True, the relay should close the engine's connection and call `end`."""
        self.batcher: TextBatcher | None = None
        """While this is set, a frame that it accepts needs no call to `feed`."""
        self._can_continue: CanContinue | None = None
        self._request = request
        self._request_body = request_body
        self._retrying = False

    @property
    def holding(self) -> bool:
        return False

    @property
    def holds_finish(self) -> bool:
        """Whether the engine has given its finish reason, and the client does not have it yet."""
        return False

    def allow_continuation(self, can_continue: CanContinue) -> None:  # noqa: B027 (only streams)
        """Call this before the first `feed`, if the relay is able to continue the stream."""

    def catch_up(self, batch: bytes) -> None:  # noqa: B027 (only streams are batched)
        """Inspects what was drained from `batcher`."""

    @abstractmethod
    def feed(self, data: bytes) -> bytes:
        """Returns what to send to the client now: `data` itself if nothing is held or changed."""

    @abstractmethod
    def end(self, *, complete: bool, may_retry: MayRetry) -> Ending:
        """Call this when the engine's response has ended, `complete` or not."""

    @abstractmethod
    def abandon(self) -> bytes:
        """Gives up repair and returns everything held, unrepaired. It never raises."""

    def retry_failed(self) -> Ending:
        """Ends the response when the retry did not get a complete answer."""
        raise NotImplementedError

    def note_second_answer(
        self, action: Action, second: Judgement | None, *, empty: bool = False
    ) -> RepairOutcome:
        """Counts a retry or a continuation. The first response's judgement stands.

        One that is `empty` looks clean, but would pass a lost turn off as a whole one.
        """
        outcome = RepairOutcome.FAILED
        if second and second.verdict and self.judgement and not _broke_off(second):
            counts = self.judgement.usage.cached_tokens is not None
            self.bypass = judge_bypass(second.usage, engine_counts=counts)
            bad = second.unusable or empty
            outcome = RepairOutcome.BAD_AGAIN if bad else RepairOutcome.SUCCEEDED
        self.actions.append((action, outcome))
        return outcome

    def first_ending(self) -> bytes:
        """Ends the response as the engine did, when the continuation has given nothing better."""
        raise NotImplementedError

    def _retry_body(
        self,
        transcript: Transcript,
        repaired: Mapping[int, RepairedChoice],
        may_retry: MayRetry,
        *,
        late: bool,
    ) -> bytes | None:
        """Judges the response, and returns the request body if a second answer is due.

        If it is `late` for a retry, that is the body whose answer is to be continued.
        """
        judgement = transcript.judge({index: choice.report for index, choice in repaired.items()})
        if self._retrying:
            self.note_second_answer(Action.RETRY, judgement, empty=not _has_answer(judgement))
            return None
        self.judgement = judgement
        parsed = self._request.parsed
        interrupted = any(choice.finish is Finish.INTERRUPTED for choice in repaired.values())
        if interrupted or not judgement.unusable:
            return None
        action = Action.RETRY
        if parsed is None or parsed.paired or parsed.dense or len(repaired) > 1:
            outcome = RepairOutcome.NOT_ALLOWED
        elif late and not all(map(self._has_sound_beginning, repaired.values())):
            outcome = RepairOutcome.TOO_LATE
        elif not may_retry():
            action, outcome = Action.CONTINUE if late else action, RepairOutcome.NO_BUDGET
        elif late:
            return self._request_body
        else:
            self._retrying = True
            # The first request's id may still be live at the engine, which refuses a duplicate.
            body = with_fields(self._request_body, {"rid": None, "request_id": None})
            return with_fresh_salt(body)
        self.actions.append((action, outcome))
        return None

    def _has_sound_beginning(self, choice: RepairedChoice) -> bool:
        if self._can_continue is None or choice.released_degenerate_text:
            return False
        return self._can_continue(choice.loop_period)

    def _note_actions(self, repaired: Mapping[int, RepairedChoice]) -> None:
        done = [action for choice in repaired.values() for action in choice.actions]
        self.actions += [(action, RepairOutcome.SUCCEEDED) for action in dict.fromkeys(done)]


def _has_answer(answer: Judgement) -> bool:
    return any(
        choice.output.content.strip()
        or choice.output.calls
        or choice.has_other_output
        or choice.report.salvaged
        for choice in answer.choices
    )


def _broke_off(answer: Judgement) -> bool:
    """Whether the engine stopped in the middle of it. Such an answer may still have a verdict."""
    return any(
        choice.output.finish is Finish.INTERRUPTED and not choice.report.runaway
        for choice in answer.choices
    )
