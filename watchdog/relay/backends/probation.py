"""Sends suspects back to one engine one at a time, so that a second failure shows which it was.

No I/O; the time is passed in.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from .suspects import MAX_SUSPECTS, EngineFailure, Suspect, Suspects

BUDGET = 30.0
"""Seconds of trials after a failure. Most failures are no request's fault, so the suspects that are
left then go back together."""
BUDGET_WHEN_DOUBTED = 300.0
"""The same for those of which one has probably caused two failures."""
OTHERS_WAIT = 3.0
"""Other requests wait for this much of the trials, in which the likeliest suspects have theirs."""
LONGEST = 60.0
"""A suspect that shows no progress keeps the next one waiting no longer than this."""
_SHORT_LIFE = 3.0
"""A suspect that had been worked on for longer is not followed that far before the next one goes.
A continued stream begins where it had stopped, and so does harm at once if it does any."""
_WORKED_WITHIN = 30.0
_EVENTS_IN_FLIGHT = 4
_SLOWER = 2.5
_REST = 5.0
_MARGIN, _LEEWAY = 1.25, 0.25


class RequestProgress(NamedTuple):
    """How an open request is getting on."""

    sent_at: float
    streamed_for: float | None
    """From its first output to its last. None if it has had none."""
    streamed: bool
    events: int = 0
    continued: bool = False
    """It begins where it was cut, so it is at once as far as it was."""


@dataclass(slots=True, eq=False)
class Trial:
    suspect: Suspect
    began_at: float
    alone: bool
    """The next suspect waits for it."""
    got_as_far_as: float = -math.inf
    by_own_output: bool = False
    """Otherwise its progress is inferred from the engine's output for other requests."""
    sent: bool = False
    """Until then only the relay's own questions about continuing are at the engine."""
    continued: bool = False
    share_of_events: float = 1.0
    """Of those that its stream had before."""
    ended_at: float = math.inf

    def note(self, progress: RequestProgress, worked_at: float) -> None:
        self.sent, self.by_own_output = True, progress.streamed
        self.continued, before = progress.continued, self.suspect.events
        if progress.streamed and before and not progress.continued:
            self.share_of_events = progress.events / (before + _EVENTS_IN_FLIGHT)
        if not progress.streamed:
            self.got_as_far_as = worked_at - progress.sent_at
        elif progress.streamed_for is not None:
            self.got_as_far_as = progress.streamed_for

    @property
    def passed(self) -> bool:
        return self.cleared if _goes_whole_way(self.suspect) else self.got_as_far_as >= _LEEWAY

    @property
    def cleared(self) -> bool:
        return self.got_as_far_as >= _beyond(self.suspect) and self.share_of_events >= 1

    def may_have_caused(self, failure: EngineFailure) -> bool:
        """Whether it had not passed, or had come to where it was at the first failure."""
        if not self.sent:
            return False
        if failure.partly and not self.by_own_output:
            return True
        if not self.passed:
            return True
        # Only a stream shows how much slower the new engine is.
        before = self.suspect.got_as_far_as
        past = self.cleared and (self.by_own_output or self.got_as_far_as >= _SLOWER * before)
        return not past and self.got_as_far_as >= before / 2

    def met_a_working_engine(self, failure: EngineFailure) -> bool:
        """An engine that was wedged already takes a request too, and says nothing."""
        crashed = self.ended_at <= failure.known_at
        return crashed or failure.worked_at >= self.began_at - _WORKED_WITHIN


def _beyond(suspect: Suspect) -> float:
    return suspect.got_as_far_as * _MARGIN + _LEEWAY


def _goes_whole_way(suspect: Suspect) -> bool:
    return suspect.doubted or suspect.got_as_far_as <= _SHORT_LIFE


def _length(suspect: Suspect) -> float:
    return _beyond(suspect) if _goes_whole_way(suspect) else _LEEWAY


def likeliest_first(suspect: Suspect) -> tuple[bool, float]:
    return not suspect.doubted, suspect.distance


class Probation:
    def __init__(self, suspects: Suspects) -> None:
        self.suspects = suspects
        self.worked_at = -math.inf
        """When the engine was last seen to give output, for any request or canary."""
        self._open: set[Trial] = set()
        self._lost: deque[Trial] = deque(maxlen=MAX_SUSPECTS)
        self._alone: Trial | None = None
        self._spent = {False: 0.0, True: 0.0}
        """On trials since the last failure, by whether their suspects were doubted."""

    def is_busy(self, now: float) -> bool:
        """Whether a suspect has to wait."""
        trial = self._alone
        if trial and (trial.passed or trial.ended_at <= now or now >= trial.began_at + LONGEST):
            self._spent[trial.suspect.doubted] += min(now, trial.ended_at) - trial.began_at
            self._alone = None
        return self._alone is not None

    def holds_others(self, now: float) -> bool:
        if not (self.is_busy(now) and self._alone):
            return False
        return sum(self._spent.values()) + now - self._alone.began_at < OTHERS_WAIT

    def begin(self, suspect: Suspect, now: float) -> Trial:
        budget = BUDGET_WHEN_DOUBTED if suspect.doubted else BUDGET
        fits = self._spent[suspect.doubted] + _length(suspect) <= budget
        trial = Trial(suspect, now, alone=fits and not self.is_busy(now))
        self._open.add(trial)
        if trial.alone:
            self._alone = trial
        return trial

    def note(self, trial: Trial, progress: RequestProgress | None) -> None:
        if progress is None or trial not in self._open:
            return
        trial.note(progress, self.worked_at)
        if trial.cleared and trial.by_own_output:
            self.suspects.clear(trial.suspect.request.fingerprint)

    def end(self, trial: Trial, now: float, *, lost: bool) -> None:
        trial.ended_at = now
        if lost and trial in self._open:
            self._lost.append(trial)
            if trial.sent and (suspect := self.suspects.suspect(trial.suspect.request.fingerprint)):
                suspect.rests_until = now + _REST
        self._open.discard(trial)

    def forget_lost(self) -> None:
        """Call this when an outage ends. What was sent into it has caused nothing."""
        self._lost.clear()

    def note_failure(self, failure: EngineFailure) -> Suspect | None:
        """The suspect that has caused this failure too, if only one can have."""
        there = [t for t in (*self._open, *self._lost) if failure.overtook(t.began_at, t.ended_at)]
        # What was sent after the first loss met an engine that had already failed.
        first_loss = min((trial.ended_at for trial in there), default=math.inf)
        possible = [t for t in there if t.began_at < first_loss and t.may_have_caused(failure)]
        # A continued stream that has passed is past the point at which it was cut.
        likely = [trial for trial in possible if not (trial.continued and trial.passed)]
        found = {trial.suspect.request.fingerprint: trial for trial in likely or possible}
        self._open.clear()
        self._lost.clear()
        self._alone, self._spent = None, {False: 0.0, True: 0.0}
        match list(found.values()):
            case [trial] if trial.suspect.doubted or trial.met_a_working_engine(failure):
                return trial.suspect
        for fingerprint in found:
            if suspect := self.suspects.suspect(fingerprint):
                suspect.doubted = True
        return None
