"""The interface between the relay and repair."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from ...inspection.judge.judgement import Judgement
from ...inspection.judge.transcript import JudgedRequest, Transcript
from ...inspection.output import Finish
from ..steps import BadTurn, Ending, Step
from .actions import Action, RepairOutcome
from .choice import RepairedChoice


class Repairer(ABC):
    """Repairs one response. Its methods are those of a `ResponseFilter`."""

    def __init__(self, request: JudgedRequest) -> None:
        self.judgement: Judgement | None = None
        """Of the response as the engine gave it. `end` sets it."""
        self.actions: list[tuple[Action, RepairOutcome]] = []
        self.sent_content = False
        """It has released content, and not only reasoning."""
        self._request = request

    @abstractmethod
    def feed(self, data: bytes) -> Step: ...

    def catch_up(self, batch: bytes) -> Step:
        """Only a repairer that asks for the fast path needs this."""
        raise NotImplementedError

    @abstractmethod
    def end(self, *, complete: bool) -> Step: ...

    @abstractmethod
    def ending(self) -> Ending: ...

    def for_retry(self) -> "Repairer":
        """The repairer of a retry's response. Only one that reports a `BadTurn` needs this."""
        raise NotImplementedError

    @abstractmethod
    def abandon(self) -> bytes:
        """Gives up repair and returns everything held, unrepaired. It never raises."""

    def _judge(
        self, transcript: Transcript, repaired: Mapping[int, RepairedChoice]
    ) -> BadTurn | None:
        choices, parsed = repaired.values(), self._request.parsed
        reports = {index: choice.report for index, choice in repaired.items()}
        self.judgement = judgement = transcript.judge(reports)
        if not judgement.unusable or any(each.finish is Finish.INTERRUPTED for each in choices):
            return None
        return BadTurn(
            repeatable=bool(parsed and not (parsed.paired or parsed.dense) and len(choices) <= 1),
            begun=self.sent_content,
            degenerate=any(each.released_degenerate_text for each in choices),
            loop_period=max((each.loop_period for each in choices), default=0),
        )

    def _note_actions(self, repaired: Mapping[int, RepairedChoice]) -> None:
        done = [action for choice in repaired.values() for action in choice.actions]
        self.actions += [(action, RepairOutcome.SUCCEEDED) for action in dict.fromkeys(done)]
