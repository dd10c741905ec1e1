"""Remembers the requests that may have made an engine fail, and those that did.

A request that was at an engine when it crashed or wedged is a suspect. Suspects are known by their
fingerprint, since a client's own retry is a new request. `trials.py` sends them back one at a time.
No I/O; the time is passed in.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...common.culprits import REFUSE_FOR, Culprit, RequestLabel
from ..http.messages import HttpRequest

SUSPECT_FOR = 3600.0
"""Suspects that have not come back are forgotten once the engine has served for this long."""
_RETRIED_WITHIN = 600.0
MAX_SUSPECTS = 10_000
MAX_CULPRITS = 1_000
_MAX_LABEL = 1000
_NOTICED_WITHIN = 120.0
"""Health reports a failure within this time after the requests that it cost."""
_LAST_OUTPUTS = 1.0
"""Output that was on its way may still arrive for this long after an engine has failed."""


class EngineFailure(NamedTuple):
    """A crash or a wedge, as health has reported it."""

    known_at: float
    worked_at: float
    """When the engine last gave any output before that."""
    partly: bool
    """Other ranks went on, so output says nothing about the one that failed."""

    def overtook(self, sent_at: float, ended_at: float) -> bool:
        """Whether a request that got no whole answer was at the engine when it failed."""
        alive_after = not self.partly and self.worked_at > ended_at + _LAST_OUTPUTS
        in_time = sent_at <= self.known_at <= ended_at + _NOTICED_WITHIN
        return in_time and not alive_after


class Loss(NamedTuple):
    """A request was at an engine, and got no whole answer."""

    engine: str
    sent_at: float
    ended_at: float
    streamed_for: float | None
    """From its first output to its last: 0 if it had none, and None for a whole response."""
    events: int = 0


@dataclass(slots=True)
class Suspect:
    request: RequestLabel
    got_as_far_as: float
    """Seconds for which it had been worked on. Once it gets further, it is cleared."""
    distance: float
    """Seconds between its sending and the failure. The nearest is the likeliest cause."""
    events: int = 0
    """Of its stream. A new engine may be slower, and takes longer to get as far."""
    doubted: bool = False
    """It may have caused a second failure too, but that is not certain."""
    rests_until: float = -math.inf
    """Its trial was lost, and health may yet say that the engine has failed."""


def label_of(request: HttpRequest, fingerprint: str) -> RequestLabel:
    given = request.fields.get(b"x-request-id", b"")[:_MAX_LABEL].decode(errors="replace")
    return RequestLabel(fingerprint, request.path[:_MAX_LABEL], request.size, given.strip())


class Suspects:
    """One for each listener, whose requests may go to its engine or to the fallback."""

    def __init__(self) -> None:
        self.on_culprit: Callable[[Culprit], None] = lambda _: None
        self._suspects: dict[str, Suspect] = {}
        self._culprits: dict[str, Culprit] = {}
        self._unexplained: deque[tuple[RequestLabel, Loss]] = deque(maxlen=MAX_SUSPECTS)
        """Losses for which no failure is known yet."""
        self._failures: dict[str, EngineFailure] = {}
        self._troubled_at = -math.inf
        self._recently = False

    @property
    def any(self) -> bool:
        """Whether a new request could be one that is remembered here."""
        return bool(self._suspects or self._culprits)

    @property
    def on_trial(self) -> bool:
        """Whether suspects are likely to come back."""
        return self._recently and bool(self._suspects)

    def suspect(self, fingerprint: str | None) -> Suspect | None:
        return self._suspects.get(fingerprint) if fingerprint else None

    def culprit(self, fingerprint: str | None) -> Culprit | None:
        return self._culprits.get(fingerprint) if fingerprint else None

    def culprits(self) -> list[Culprit]:
        return list(self._culprits.values())

    def note_loss(self, request: RequestLabel, loss: Loss) -> None:
        failure = self._failures.get(loss.engine)
        if failure and failure.overtook(loss.sent_at, loss.ended_at):
            self._add(request, loss, failure)
        else:
            self._unexplained.append((request, loss))

    def note_failure(self, engine: str, failure: EngineFailure) -> None:
        self._failures[engine], self._troubled_at = failure, failure.known_at
        self._recently = True
        for request, loss in self._unexplained:
            if loss.engine == engine and failure.overtook(loss.sent_at, loss.ended_at):
                self._add(request, loss, failure)

    def convict(self, request: RequestLabel, now: float) -> None:
        self.refuse(culprit := Culprit(request, now + REFUSE_FOR))
        self.on_culprit(culprit)

    def refuse(self, culprit: Culprit) -> None:
        self.clear(culprit.request.fingerprint)
        self._culprits[culprit.request.fingerprint] = culprit
        if len(self._culprits) > MAX_CULPRITS:
            del self._culprits[next(iter(self._culprits))]

    def clear(self, fingerprint: str) -> None:
        self._suspects.pop(fingerprint, None)

    def acquit(self, fingerprint: str) -> None:
        """It has been answered in full, so an engine that seemed wedged was only slow over it."""
        self.clear(fingerprint)
        self._culprits.pop(fingerprint, None)

    def forget_old(self, now: float, *, in_trouble: bool) -> None:
        while self._unexplained and self._unexplained[0][1].ended_at < now - _NOTICED_WITHIN:
            self._unexplained.popleft()
        if in_trouble:
            self._troubled_at = now
        elif now > self._troubled_at + SUSPECT_FOR:
            self._suspects.clear()
        self._recently = now < self._troubled_at + _RETRIED_WITHIN
        self._culprits = {key: c for key, c in self._culprits.items() if c.refused_until > now}

    def _add(self, request: RequestLabel, loss: Loss, failure: EngineFailure) -> None:
        fingerprint = request.fingerprint
        if fingerprint in self._culprits or len(self._suspects) >= MAX_SUSPECTS:
            return
        # A crash ends its requests before health reports it. A wedge begins with silence.
        wedged = loss.ended_at > failure.known_at and failure.worked_at > -math.inf
        began_at = failure.worked_at if wedged else min(loss.ended_at, failure.known_at)
        as_far_as = loss.streamed_for
        if as_far_as is None:
            as_far_as = max(began_at - loss.sent_at, 0.0)
        suspect = Suspect(request, as_far_as, abs(began_at - loss.sent_at), loss.events)
        if earlier := self._suspects.get(fingerprint):
            # A trial that was cut short, or a copy that came later, says less than the first loss.
            suspect.got_as_far_as = max(as_far_as, earlier.got_as_far_as)
            suspect.events = max(suspect.events, earlier.events)
            suspect.distance = min(suspect.distance, earlier.distance)
            suspect.doubted, suspect.rests_until = earlier.doubted, earlier.rests_until
        self._suspects[fingerprint] = suspect
