"""Puts a second answer in the place of a bad turn, if it is any better.

It is a retry of the whole request, or the rest of a turn whose beginning the client has. The first
response keeps the verdict, so that repair never hides a spike.
"""

from ...common.traffic import RequestMeta
from ...inspection.judge.judgement import Judgement
from ...inspection.output import Finish
from ...wire.cache_use import CacheReporting
from ...wire.decoding import MAX_DOCUMENT
from ...wire.preamble import carries_output
from ...wire.routes import ApiFormat
from ..continuation.cut import Cut
from ..inspection_queue import Judged
from ..metrics import EngineMetrics
from ..repair.actions import Action, RepairOutcome
from ..steps import Ending, FastPath, Step, StopEngine
from .filters import ResponseFilter


class SecondAnswerFilter(ResponseFilter):
    def __init__(
        self,
        first: ResponseFilter,
        metrics: EngineMetrics,
        api: ApiFormat,
        cut: Cut | None,
        *,
        is_stream: bool,
        after_loop: bool,
    ) -> None:
        """`cut` is None for a retry."""
        assert first.repairer
        self.repairer = self._first_repairer = first.repairer
        self._first, self._metrics = first, metrics
        self._api, self._is_stream = api, is_stream
        self._action = Action.CONTINUE if cut else Action.RETRY
        self._begun = len(cut.turn.answer) if cut else 0
        self._second: ResponseFilter | None = None
        self._unjudged = bytearray() if after_loop else None
        """After a loop, the rest waits here for its verdict. If it loops too, the model may mean
        to, and the client must not get the same copies again."""
        self._has_added = False
        """The client has content of the second answer, so the first one's ending no longer fits."""
        self._stopped = False
        self._winner: ResponseFilter | None = first

    def begin(self, continued: ResponseFilter | None) -> None:
        """The engine has accepted the request. `continued` is the filter for the rest of a turn."""
        self._second = second = continued or self._first.for_retry()
        if second.repairer:
            second.repairer.actions = self._first_repairer.actions

    def feed(self, data: bytes) -> Step:
        assert self._second
        step = self._second.feed(data)
        self._stopped = isinstance(step.then, StopEngine)
        then = None if isinstance(step.then, FastPath) else step.then
        return Step(self._release(step.data), then, holding=True, finished=step.finished)

    def end(self, *, complete: bool) -> Step:
        second = self._second if complete or self._stopped else None
        data = self._release(second.end(complete=complete).data) if second else b""
        judgement = second.repairer.judgement if second and second.repairer else None
        outcome = self._outcome(judgement)
        self._first_repairer.actions.append((self._action, outcome))
        if outcome is RepairOutcome.SUCCEEDED or self._has_added:
            self._winner, data = second, bytes(self._unjudged or b"") + data
        return Step(data)

    def ending(self) -> Ending:
        return self._winner.ending() if self._winner else Ending(whole=False)

    def close(self, meta: RequestMeta, then: Judged, *, complete: bool) -> None:
        self._first.close(meta, then, complete=complete)

    def _release(self, data: bytes) -> bytes:
        if not self._is_stream:
            return b""  # A whole answer is used only once it has been judged.
        if self._unjudged is not None:
            self._unjudged += data
            if len(self._unjudged) < MAX_DOCUMENT:
                return b""
            data, self._unjudged = bytes(self._unjudged), None
        repairer = self._second.repairer if self._second else None
        if data and not self._has_added and (repairer is None or repairer.sent_content):
            self._has_added = carries_output(self._api, data)
        return data

    def _outcome(self, second: Judgement | None) -> RepairOutcome:
        first = self._first_repairer.judgement
        if not (first and second and second.verdict) or _broke_off(second):
            return RepairOutcome.FAILED
        reporting = CacheReporting()
        reporting.read(self._api, first.usage)
        self._metrics.retry_bypasses[reporting.read(self._api, second.usage)].inc()
        # An empty answer looks clean, but would pass a lost turn off as a whole one.
        if second.unusable or not _says_more(second, self._begun):
            return RepairOutcome.BAD_AGAIN
        return RepairOutcome.SUCCEEDED


def _says_more(answer: Judgement, begun: int) -> bool:
    """Whether it has a call, or anything after the first `begun` characters of its content."""
    return any(
        choice.output.content[begun:].strip()
        or choice.output.calls
        or choice.report.salvaged
        or choice.has_other_output
        or choice.truncated
        for choice in answer.choices
    )


def _broke_off(answer: Judgement) -> bool:
    """Whether the engine stopped in the middle of it. Such an answer may still have a verdict."""
    return any(
        choice.output.finish is Finish.INTERRUPTED and not choice.report.runaway
        for choice in answer.choices
    )
