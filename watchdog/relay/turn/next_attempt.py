"""Chooses what follows a setback: another attempt, or how the turn ends without one.

Resending, holding, moving, handing back, continuing and repair's second answer are all decided
here. No I/O; the time is passed in.
"""

import math
from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from ..backends.admission import held_too_long, out_of_service
from ..client_response import ClientHas
from ..continuation.obstacles import Obstacle
from ..http.messages import RelayError
from ..http.upstream_connection import UpstreamFailure
from ..repair.actions import Action, RepairOutcome
from ..steps import BadTurn, NotContinued

MAX_RESENDS = 2
"""How often a request that the engine may have read is sent again. It may be what kills it."""
MAX_REFUSALS = 4
"""How often a router's refusal is waited out while no outage is known."""
_MAX_DOUBLINGS = 5


class Lost(Struct, frozen=True):
    """The engine did not answer the attempt to its end."""

    failure: UpstreamFailure
    answered: bool = False
    """A proxy has said so in its response, which the client can get if nothing better comes."""
    dropped: bool = False
    """The engine serves others, so another attempt need not wait for a restart."""


class Stalled(Struct, frozen=True):
    """The request waits at an engine that makes no progress."""

    sent: bool
    """The engine has the request."""


Setback = Lost | Stalled | NotContinued | BadTurn


class TurnFacts(Struct, frozen=True, kw_only=True):
    """How the request and its engines stand at the time of a decision."""

    client_has: ClientHas
    engine_finished: bool
    """The engine has given its finish reason, or the client has the engine's own error."""
    can_continue: bool
    """Another attempt would go on from what the client has, and not begin anew."""
    obstacle: Obstacle | None
    """Why it cannot, if that has been examined."""

    body_kept: bool
    abridged: bool
    paired: bool
    """It is one half of a pair's work, which only the router may repeat."""
    moved_here: bool
    """Another watchdog has sent it to its fallback, and resends it by itself."""
    movable: bool
    """Another engine could answer it, and the relay is free to send it there."""
    sender_retries: bool
    """If it gets an error now, a router or a watchdog in front tries another engine."""

    at_fallback: bool
    fallback_usable: bool
    engine_failed: bool
    """All of the request's own engine is wedged or down."""
    gate_closed: bool
    """The request's own engine takes no requests."""
    holds: bool
    """Requests wait for their own engine if it fails."""
    hold_until: float
    resend_delay: float
    may_retry: bool
    """Repair's budget has room, and the engine is there to give a second answer."""


class TurnHistory(Struct, frozen=True, kw_only=True):
    """What earlier decisions leave for later ones."""

    resends: int = 0
    """How often an engine has lost the request, after it may have read it."""
    refusals: int = 0
    """How often a router has refused it while no outage was known."""
    fallback_failures: int = 0
    fallback_at: float = -math.inf
    """It does not go to the fallback before this time."""
    continued: bool = False
    """Since a loss, each attempt continues the client's stream."""
    second_answer: bool = False
    """Repair has asked for one. It is asked for once, and is neither held nor moved."""
    obstacle: Obstacle = Obstacle.FINISHED
    """Why the stream was not continued, should it end in an error now."""

    def may_move(self, now: float) -> bool:
        """A request's last try is kept for its own engine, so that a fallback cannot fail it."""
        return self.resends < MAX_RESENDS and now >= self.fallback_at and not self.second_answer


class Via(Enum):
    SAME_BACKEND = auto()
    """At once, on a new connection."""
    GATE = auto()
    """After a delay, through the gate, which holds the request if the engine is out."""
    FALLBACK = auto()


class TryAgain(Struct, frozen=True):
    """Drop the attempt and its response, and make another."""

    via: Via
    after: float = 0.0
    was_read: bool = False
    """The engine may have read the request."""


class AskAgain(Struct, frozen=True):
    """Ask the same engine for a second answer, with a fresh salt, and keep the first meanwhile."""

    action: Action
    after_loop: bool = False


class KeepAttempt(Struct, frozen=True):
    """Go on with the attempt as it is."""


class KeepFirstAnswer(Struct, frozen=True):
    """End a bad turn as it is, and count why it got no second answer."""

    action: Action
    outcome: RepairOutcome


class DropSecondAnswer(Struct, frozen=True):
    """End with the first answer, or with this failure if the client has some of the second."""

    failure: UpstreamFailure


class Fail(Struct, frozen=True):
    failure: UpstreamFailure


class Refuse(Struct, frozen=True):
    error: Callable[[], RelayError]


Next = TryAgain | AskAgain | KeepAttempt | KeepFirstAnswer | DropSecondAnswer | Fail | Refuse


def next_attempt(
    setback: Setback, past: TurnHistory, facts: TurnFacts, now: float
) -> tuple[Next, TurnHistory]:
    match setback:
        case Lost():
            return _after_loss(setback, past, facts, now)
        case Stalled():
            return _after_stall(setback, past, facts, now)
        case BadTurn():
            return _after_bad_turn(setback, past, facts)
        case NotContinued(obstacle):
            cause = f"lost this stream, and could not continue it ({obstacle})"
            lost = Lost(UpstreamFailure(cause, delivered=False))
            if facts.at_fallback or past.second_answer:  # Its own engine may still be able to.
                step, after = _after_loss(lost, replace(past, fallback_at=math.inf), facts, now)
                if not isinstance(step, Fail):
                    return step, after
            return Fail(lost.failure), replace(past, obstacle=obstacle)


def could_move(past: TurnHistory, facts: TurnFacts, now: float) -> bool:
    """Whether the request may go to the fallback, provided that its stream can be continued."""
    return facts.movable and facts.fallback_usable and not facts.at_fallback and past.may_move(now)


def _after_loss(
    lost: Lost, past: TurnHistory, facts: TurnFacts, now: float
) -> tuple[Next, TurnHistory]:
    failure = lost.failure
    if past.second_answer:
        return DropSecondAnswer(failure), past
    if obstacle := _obstacle_to_repeating(lost, past, facts):
        return KeepAttempt() if lost.answered else Fail(failure), replace(past, obstacle=obstacle)
    past, delay = _repeated(past, facts, was_read=failure.delivered), facts.resend_delay
    waits_for_engine = facts.gate_closed and not facts.at_fallback
    if failure.stale and not (waits_for_engine or past.continued):
        return TryAgain(Via.SAME_BACKEND, was_read=failure.delivered), past
    if now >= facts.hold_until:
        return Refuse(held_too_long), past
    if facts.at_fallback:
        failures = past.fallback_failures + 1
        again_at = max(past.fallback_at, now + delay * 2 ** min(failures, _MAX_DOUBLINGS))
        past = replace(past, fallback_failures=failures, fallback_at=again_at)
    elif failure.refused and not facts.gate_closed:
        past, delay = replace(past, refusals=past.refusals + 1), delay * 2**past.refusals
    # The delay lets health notice a failed engine. At a closed gate it has done so.
    return TryAgain(Via.GATE, 0.0 if facts.gate_closed else delay, failure.delivered), past


def _after_stall(
    stalled: Stalled, past: TurnHistory, facts: TurnFacts, now: float
) -> tuple[Next, TurnHistory]:
    if could_move(past, facts, now):
        obstacle = _obstacle_to_resuming(past, facts)
        if obstacle is None:
            past = _repeated(past, facts, was_read=stalled.sent)
            return TryAgain(Via.FALLBACK, was_read=stalled.sent), past
        past = replace(past, fallback_at=math.inf, obstacle=obstacle)
    if facts.engine_failed and facts.sender_retries:
        return Refuse(out_of_service), past
    if facts.engine_failed and past.second_answer:
        return DropSecondAnswer(UpstreamFailure("stopped answering")), past
    return KeepAttempt(), past


def _after_bad_turn(bad: BadTurn, past: TurnHistory, facts: TurnFacts) -> tuple[Next, TurnHistory]:
    action = Action.CONTINUE if bad.begun else Action.RETRY
    if not bad.repeatable:
        return KeepFirstAnswer(Action.RETRY, RepairOutcome.NOT_ALLOWED), past
    if bad.begun and (bad.degenerate or facts.abridged or not facts.can_continue):
        return KeepFirstAnswer(Action.RETRY, RepairOutcome.TOO_LATE), past
    if facts.paired or facts.abridged or not facts.may_retry:
        return KeepFirstAnswer(action, RepairOutcome.NO_BUDGET), past
    after_loop = bad.begun and bad.loop_period > 0
    return AskAgain(action, after_loop), replace(past, second_answer=True)


def _obstacle_to_repeating(lost: Lost, past: TurnHistory, facts: TurnFacts) -> Obstacle | None:
    """Why a lost attempt cannot be followed by another."""
    failure = lost.failure
    if facts.engine_finished:
        return Obstacle.FINISHED
    still_serves = failure.stale or lost.dropped
    if not (still_serves or facts.holds or facts.fallback_usable or facts.at_fallback):
        return Obstacle.NO_ENGINE
    never_read = failure.stale and not failure.delivered
    if not facts.body_kept or ((facts.paired or facts.moved_here) and not never_read):
        return Obstacle.UNSUPPORTED
    if failure.delivered and past.resends >= MAX_RESENDS:
        return Obstacle.TOO_OFTEN
    outage_known = facts.gate_closed or facts.at_fallback
    if failure.refused and past.refusals >= MAX_REFUSALS and not outage_known:
        return Obstacle.TOO_OFTEN
    return _obstacle_to_resuming(past, facts)


def _obstacle_to_resuming(past: TurnHistory, facts: TurnFacts) -> Obstacle | None:
    """Why no attempt can give the client the rest, by continuing or by beginning anew."""
    if facts.engine_finished:
        return Obstacle.FINISHED
    if facts.can_continue or (facts.client_has.allows_resend and not past.continued):
        return None
    return facts.obstacle or Obstacle.UNSUPPORTED


def _repeated(past: TurnHistory, facts: TurnFacts, *, was_read: bool) -> TurnHistory:
    resends, continued = past.resends + was_read, facts.can_continue
    return replace(past, resends=resends, continued=continued, obstacle=Obstacle.NO_ENGINE)
