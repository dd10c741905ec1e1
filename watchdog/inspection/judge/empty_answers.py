"""Finds an engine that keeps ending its turns at once. One empty answer may be meant."""

from collections import deque

from msgspec.structs import replace

from ..verdicts import Cause, Excerpt, Finding, Place, Report, Verdict
from .judgement import JudgedChoice, Judgement

WINDOW, NEEDED = 10, 5


class EmptyAnswers:
    def __init__(self) -> None:
        self._recent: deque[bool] = deque(maxlen=WINDOW)

    def rejudge(self, judgement: Judgement) -> Judgement:
        """Take the next judgement of a route that has a chat template, and return the final one."""
        if judgement.verdict is None:
            return judgement
        empty = all(map(_is_empty, judgement.choices))
        self._recent.append(empty)
        if not empty or judgement.bad or (count := sum(self._recent)) < NEEDED:
            return judgement
        detail = f"{count} of the last {len(self._recent)} answers were empty"
        report = Report((Finding(Cause.EMPTY_ANSWERS, Place.CONTENT, 0, Excerpt(), detail),))
        choices = tuple(replace(choice, report=report) for choice in judgement.choices)
        return replace(judgement, verdict=Verdict.SWALLOWED, choices=choices)


def _is_empty(choice: JudgedChoice) -> bool:
    output = choice.output
    said = output.calls or output.content.strip() or choice.has_other_output
    return not said and output.finish.normal
