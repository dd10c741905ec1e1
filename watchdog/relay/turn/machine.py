"""A turn as a state machine: it takes events and returns commands, which `Generation` carries out.

It owns no socket, task or timer, and the time is passed in. The diagram in docs/architecture.md is
made from `TRANSITIONS`.
"""

import math
from collections.abc import Callable
from enum import StrEnum, auto
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from ..backends.admission import held_too_long
from ..http.upstream_connection import UpstreamFailure
from ..steps import BadTurn, NotContinued
from .next_attempt import (
    AskAgain,
    DropSecondAnswer,
    Fail,
    KeepAttempt,
    KeepFirstAnswer,
    Lost,
    Next,
    Refuse,
    Setback,
    Stalled,
    TryAgain,
    TurnFacts,
    TurnHistory,
    Via,
    could_move,
    next_attempt,
)

OWN_WORK = 300.0
"""Seconds for the relay's own work on a request, including the wait behind that on others."""
SECOND_ANSWER_PLANNING = 60.0
"""How long a bad turn's own ending waits for the engine to say how the turn can go on."""
LONGEST_SILENCE = 24 * 3600.0
"""A last resort. Health ends a wedge in seconds, whereas a whole answer may rightly take hours."""


class TurnPhase(StrEnum):
    READING = auto()
    """The relay reads what it needs of the request."""
    QUEUED = auto()
    """It waits at a backend's gate."""
    PLANNING = auto()
    """The relay writes the request for the rest of a stream, or for a second answer."""
    RELAYING = auto()
    """An attempt is at an engine, and its response passes to the client."""
    EXAMINING = auto()
    """After a setback, the relay works out what another attempt could do. The attempt waits."""
    BACKING_OFF = auto()
    """It waits before it goes to the gate again."""
    DONE = auto()


# Looking a member up on an enum is slow, and every request passes through several phases.
READING, QUEUED, PLANNING, RELAYING, EXAMINING, BACKING_OFF, DONE = TurnPhase


# Events, besides the setbacks.


class RequestRead(Struct, frozen=True): ...


class Admitted(Struct, frozen=True): ...


class Planned(Struct, frozen=True): ...


class Examined(Struct, frozen=True): ...


class TimeUp(Struct, frozen=True):
    """The phase's deadline has come."""


class Ended(Struct, frozen=True):
    """The client has the end of its response or a refusal, or it has left."""


TurnEvent = RequestRead | Admitted | Planned | Examined | TimeUp | Ended | Setback


# Commands, besides the decisions of `next_attempt`.


class EnterGate(Struct, frozen=True): ...


class PlanRest(Struct, frozen=True):
    """Write the request that continues the client's stream."""


class SendRequest(Struct, frozen=True): ...


class Examine(Struct, frozen=True):
    setback: Setback


TurnCommand = EnterGate | PlanRest | SendRequest | Examine | Next

_ENTER_GATE, _SEND, _NO_HISTORY = EnterGate(), SendRequest(), TurnHistory()
_SILENT = Lost(UpstreamFailure("stopped answering"))
_UNANSWERED = Lost(UpstreamFailure("stopped answering", delivered=False))
_PHASE_VIA = {Via.SAME_BACKEND: RELAYING, Via.GATE: BACKING_OFF, Via.FALLBACK: QUEUED}

_Result = tuple[TurnPhase, TurnCommand | None]
_Handler = TypeVar("_Handler", bound=Callable[..., _Result])


class Transition(NamedTuple):
    handler: Callable[["Turn", Any, float, Any], _Result]
    leads_to: tuple[TurnPhase, ...]


TRANSITIONS: dict[tuple[TurnPhase, type], Transition] = {}
"""Any other event in a phase is a fault in the relay, and raises `KeyError`."""


def _on(
    phase: TurnPhase, *events: type, to: tuple[TurnPhase, ...]
) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        TRANSITIONS.update({(phase, event): Transition(handler, to) for event in events})
        return handler

    return register


class Turn:
    __slots__ = ("_delay", "_setback", "_since", "held", "past", "phase")

    def __init__(self, now: float) -> None:
        self.phase, self._since = READING, now
        self.past = _NO_HISTORY
        self.held = 0.0
        """Seconds that it has spent at a gate, or waiting to go there again."""

    def handle(
        self, event: TurnEvent, now: float, facts: TurnFacts | None = None
    ) -> TurnCommand | None:
        """`facts` must come with a setback, `Examined` and `TimeUp`."""
        if type(event) is Ended:  # It may come in any phase.
            self._enter(DONE, now)
            return None
        handler, leads_to = TRANSITIONS[self.phase, type(event)]
        phase, command = handler(self, event, now, facts)
        assert phase in leads_to
        if command is not None:
            self._enter(phase, now)
        return command

    def _enter(self, phase: TurnPhase, now: float) -> None:
        if self.phase is QUEUED or self.phase is BACKING_OFF:
            self.held += now - self._since
        self.phase, self._since = phase, now

    def deadline(self, *, heard_at: float, hold_until: float, hold_for: float) -> float:
        """When `TimeUp` is due. `heard_at` is the time of the engine's last output."""
        match self.phase:
            case TurnPhase.READING | TurnPhase.EXAMINING:
                return self._since + OWN_WORK
            case TurnPhase.QUEUED:
                return hold_until
            case TurnPhase.PLANNING:
                return self._since + (
                    SECOND_ANSWER_PLANNING if self.past.second_answer else hold_for
                )
            case TurnPhase.RELAYING:
                return max(self._since, heard_at) + LONGEST_SILENCE
            case TurnPhase.BACKING_OFF:
                return self._since + self._delay
            case TurnPhase.DONE:
                return math.inf

    @_on(READING, RequestRead, TimeUp, to=(QUEUED,))
    @_on(BACKING_OFF, TimeUp, to=(QUEUED,))
    def _queue(self, event: TurnEvent, now: float, facts: object) -> _Result:
        return QUEUED, _ENTER_GATE

    @_on(QUEUED, Admitted, to=(RELAYING, PLANNING))
    def _admitted(self, event: Admitted, now: float, facts: None) -> _Result:
        return (PLANNING, PlanRest()) if self.past.continued else (RELAYING, _SEND)

    @_on(QUEUED, TimeUp, to=(DONE,))
    def _held_too_long(self, event: TimeUp, now: float, facts: TurnFacts) -> _Result:
        return DONE, Refuse(held_too_long)

    @_on(PLANNING, Planned, to=(RELAYING,))
    def _planned(self, event: Planned, now: float, facts: None) -> _Result:
        return RELAYING, _SEND

    @_on(PLANNING, Lost, NotContinued, TimeUp, to=(BACKING_OFF, RELAYING, DONE))
    def _not_planned(self, event: Setback | TimeUp, now: float, facts: TurnFacts) -> _Result:
        return self._decide(_UNANSWERED if isinstance(event, TimeUp) else event, now, facts)

    @_on(RELAYING, Lost, NotContinued, BadTurn, TimeUp, to=(EXAMINING,))
    def _examine(self, event: Setback | TimeUp, now: float, facts: TurnFacts) -> _Result:
        self._setback = _SILENT if isinstance(event, TimeUp) else event
        return EXAMINING, Examine(self._setback)

    @_on(QUEUED, Stalled, to=(QUEUED, DONE))
    @_on(PLANNING, Stalled, to=(QUEUED, PLANNING, RELAYING, DONE))
    @_on(RELAYING, Stalled, to=(EXAMINING, RELAYING, DONE))
    def _stalled(self, event: Stalled, now: float, facts: TurnFacts) -> _Result:
        if self.phase is RELAYING and could_move(self.past, facts, now):
            return self._examine(event, now, facts)
        phase, command = self._decide(event, now, facts)
        return (self.phase, None) if isinstance(command, KeepAttempt) else (phase, command)

    @_on(EXAMINING, Examined, TimeUp, to=(RELAYING, BACKING_OFF, QUEUED, PLANNING, DONE))
    def _examined(self, event: Examined | TimeUp, now: float, facts: TurnFacts) -> _Result:
        return self._decide(self._setback, now, facts)

    def _decide(self, setback: Setback, now: float, facts: TurnFacts) -> _Result:
        command, self.past = next_attempt(setback, self.past, facts, now)
        match command:
            case TryAgain():
                self._delay = command.after
                return _PHASE_VIA[command.via], command
            case AskAgain():
                return PLANNING, command
            case KeepAttempt() | KeepFirstAnswer() | DropSecondAnswer():
                return RELAYING, command
            case Fail() | Refuse():
                return DONE, command
