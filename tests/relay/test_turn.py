"""A turn's state machine, as scripts of events and the commands that answer them."""

import math
from random import Random

import pytest

from sglang_watchdog.relay.backends.admission import held_too_long, out_of_service
from sglang_watchdog.relay.client_response import ClientHas
from sglang_watchdog.relay.continuation.obstacles import Obstacle
from sglang_watchdog.relay.http.upstream_connection import UpstreamFailure
from sglang_watchdog.relay.repair.actions import Action, RepairOutcome
from sglang_watchdog.relay.steps import BadTurn, NotContinued
from sglang_watchdog.relay.turn.machine import (
    BACKING_OFF,
    DONE,
    EXAMINING,
    LONGEST_SILENCE,
    PLANNING,
    QUEUED,
    READING,
    RELAYING,
    TRANSITIONS,
    Admitted,
    Ended,
    EnterGate,
    Examine,
    Examined,
    Planned,
    PlanRest,
    RequestRead,
    SendRequest,
    TimeUp,
    Turn,
    TurnPhase,
)
from sglang_watchdog.relay.turn.next_attempt import (
    MAX_REFUSALS,
    MAX_RESENDS,
    AskAgain,
    DropSecondAnswer,
    Fail,
    KeepAttempt,
    KeepFirstAnswer,
    Lost,
    Refuse,
    Stalled,
    TryAgain,
    TurnFacts,
    Via,
)

DIED = Lost(UpstreamFailure("died"))
UNREACHABLE = Lost(UpstreamFailure("refused", delivered=False))
STALE = Lost(UpstreamFailure("closed", stale=True))
STALE_UNREAD = Lost(UpstreamFailure("closed", delivered=False, stale=True))
TURNED_AWAY = Lost(UpstreamFailure("503", delivered=False, refused=True))
HOLD_FOR = 600.0
USUAL = {
    "client_has": ClientHas.NOTHING,
    "engine_finished": False,
    "can_continue": False,
    "obstacle": None,
    "body_kept": True,
    "abridged": False,
    "paired": False,
    "moved_here": False,
    "movable": True,
    "sender_retries": False,
    "at_fallback": False,
    "fallback_usable": False,
    "engine_failed": False,
    "gate_closed": False,
    "holds": True,
    "hold_until": HOLD_FOR,
    "resend_delay": 1.0,
    "may_retry": True,
}
BEGUN = {"client_has": ClientHas.STREAM_OUTPUT, "can_continue": True}


class Script:
    """A turn, a clock, and the facts as they stand. Each step returns the turn's command."""

    def __init__(self, **facts):
        self.now, self.facts = 0.0, USUAL | facts
        self.turn = Turn(self.now)

    def on(self, event, **changed):
        self.facts |= changed
        return self.turn.handle(event, self.now, TurnFacts(**self.facts))

    def sent(self):
        assert self.on(RequestRead()) == EnterGate()
        assert self.on(Admitted()) == SendRequest()
        return self

    def after(self, setback, **changed):
        """The decision on a setback of the attempt."""
        assert self.on(setback, **changed) == Examine(setback)
        return self.on(Examined())

    def deadline(self, heard_at=0.0):
        hold_until = self.facts["hold_until"]
        return self.turn.deadline(heard_at=heard_at, hold_until=hold_until, hold_for=HOLD_FOR)

    def hang(self):
        self.now = self.deadline()
        return self.on(TimeUp())

    def readmitted(self):
        assert self.hang() == EnterGate()
        return self.on(Admitted())


def test_a_healthy_turn_is_sent_once():
    script = Script().sent()
    assert script.on(Ended()) is None
    assert (script.turn.phase, script.deadline()) == (DONE, math.inf)


def test_a_lost_request_waits_a_moment_and_goes_through_the_gate_again():
    script = Script().sent()
    assert script.after(DIED) == TryAgain(Via.GATE, after=1.0, was_read=True)
    assert script.readmitted() == SendRequest() and script.now == 1.0


def test_a_lost_stream_is_continued_and_stays_so_after_a_second_loss():
    script = Script().sent()
    assert script.after(DIED, gate_closed=True, **BEGUN) == TryAgain(Via.GATE, 0.0, True)
    assert script.readmitted() == PlanRest()
    assert script.on(Planned()) == SendRequest()
    assert script.after(STALE, gate_closed=False) == TryAgain(Via.GATE, 1.0, True)
    assert script.readmitted() == PlanRest()


def test_a_request_that_kills_its_engine_is_sent_a_limited_number_of_times():
    script = Script().sent()
    for _ in range(MAX_RESENDS):
        assert script.after(DIED).via is Via.GATE
        script.readmitted()
    assert script.after(UNREACHABLE).via is Via.GATE, "an engine that never read it does not count"
    script.readmitted()
    assert script.after(DIED) == Fail(DIED.failure)
    assert script.turn.past.obstacle is Obstacle.TOO_OFTEN


@pytest.mark.parametrize("outage_known", [False, True])
def test_a_router_s_refusals_are_waited_out_for_longer_each_time(outage_known):
    script, waits = Script().sent(), []
    for _ in range(MAX_REFUSALS):
        waits.append(script.after(TURNED_AWAY).after)
        script.readmitted()
    last = script.after(TURNED_AWAY, gate_closed=outage_known)
    assert waits == [1, 2, 4, 8]
    assert last == (TryAgain(Via.GATE) if outage_known else Fail(TURNED_AWAY.failure))


@pytest.mark.parametrize(
    ("lost", "facts", "via"),
    [
        (DIED, {"client_has": ClientHas.STREAM_PREAMBLE}, Via.GATE),
        (DIED, {"holds": False, "fallback_usable": True}, Via.GATE),
        (STALE, {"holds": False}, Via.SAME_BACKEND),
        (STALE, {"gate_closed": True}, Via.GATE),
        (STALE_UNREAD, {"paired": True}, Via.SAME_BACKEND),
    ],
)
def test_a_loss_that_can_be_made_good(lost, facts, via):
    assert Script(**facts).sent().after(lost).via is via


@pytest.mark.parametrize(
    ("lost", "facts", "obstacle"),
    [
        (DIED, {"client_has": ClientHas.STREAM_OUTPUT}, Obstacle.UNSUPPORTED),
        (DIED, {"client_has": ClientHas.BODY}, Obstacle.UNSUPPORTED),
        (DIED, BEGUN | {"can_continue": False, "obstacle": Obstacle.REFUSED}, Obstacle.REFUSED),
        (DIED, BEGUN | {"engine_finished": True}, Obstacle.FINISHED),
        (DIED, {"holds": False}, Obstacle.NO_ENGINE),
        (TURNED_AWAY, {"holds": False}, Obstacle.NO_ENGINE),
        (DIED, {"body_kept": False}, Obstacle.UNSUPPORTED),
        (STALE_UNREAD, {"body_kept": False}, Obstacle.UNSUPPORTED),
        (UNREACHABLE, {"paired": True}, Obstacle.UNSUPPORTED),
        (STALE, {"paired": True}, Obstacle.UNSUPPORTED),
        (DIED, {"moved_here": True}, Obstacle.UNSUPPORTED),
    ],
)
def test_a_loss_that_cannot(lost, facts, obstacle):
    script = Script(**facts).sent()
    assert script.after(lost) == Fail(lost.failure)
    assert (script.turn.phase, script.turn.past.obstacle) == (DONE, obstacle)


def test_a_proxy_s_own_error_reaches_the_client_if_nothing_better_can():
    script = Script(holds=False).sent()
    assert script.after(Lost(DIED.failure, answered=True)) == KeepAttempt()
    assert script.turn.phase is RELAYING


def test_a_stalled_stream_moves_to_the_fallback_and_returns_if_that_cannot_continue_it():
    script = Script(fallback_usable=True, **BEGUN).sent()
    assert script.after(Stalled(sent=True)) == TryAgain(Via.FALLBACK, was_read=True)
    assert script.on(Admitted(), at_fallback=True) == PlanRest()
    assert script.on(NotContinued(Obstacle.REFUSED)).via is Via.GATE
    assert script.readmitted() == PlanRest()
    assert script.on(Stalled(sent=False), at_fallback=False) is None, "it does not move again"


def test_a_request_s_last_try_is_kept_for_its_own_engine():
    script = Script(fallback_usable=True).sent()
    for _ in range(MAX_RESENDS):
        script.after(DIED)
        script.readmitted()
    assert script.on(Stalled(sent=True)) is None


def test_a_stream_that_cannot_be_continued_stays_at_its_stalled_engine():
    script = Script(fallback_usable=True, client_has=ClientHas.STREAM_OUTPUT).sent()
    assert script.after(Stalled(sent=True)) == KeepAttempt()


def test_a_request_is_handed_back_only_once_its_engine_has_failed():
    script = Script(sender_retries=True).sent()
    assert script.on(Stalled(sent=True)) is None
    assert script.on(Stalled(sent=True), engine_failed=True) == Refuse(out_of_service)


@pytest.mark.parametrize(
    ("bad", "facts", "command"),
    [
        (BadTurn(), {}, AskAgain(Action.RETRY)),
        (BadTurn(begun=True), BEGUN, AskAgain(Action.CONTINUE)),
        (BadTurn(begun=True, loop_period=9), BEGUN, AskAgain(Action.CONTINUE, after_loop=True)),
        (BadTurn(repeatable=False), {}, KeepFirstAnswer(Action.RETRY, RepairOutcome.NOT_ALLOWED)),
        (BadTurn(begun=True), {}, KeepFirstAnswer(Action.RETRY, RepairOutcome.TOO_LATE)),
        (
            BadTurn(begun=True, degenerate=True),
            BEGUN,
            KeepFirstAnswer(Action.RETRY, RepairOutcome.TOO_LATE),
        ),
        (BadTurn(), {"may_retry": False}, KeepFirstAnswer(Action.RETRY, RepairOutcome.NO_BUDGET)),
        (BadTurn(), {"paired": True}, KeepFirstAnswer(Action.RETRY, RepairOutcome.NO_BUDGET)),
    ],
)
def test_what_follows_a_bad_turn(bad, facts, command):
    assert Script(**facts).sent().after(bad) == command


def test_a_second_answer_is_neither_moved_nor_resent():
    script = Script(fallback_usable=True).sent()
    assert script.after(BadTurn()) == AskAgain(Action.RETRY)
    assert script.on(Planned()) == SendRequest()
    assert script.on(Stalled(sent=True)) is None
    assert script.after(DIED) == DropSecondAnswer(DIED.failure)


@pytest.mark.parametrize("sent", [False, True])
def test_a_second_answer_is_given_up_once_its_engine_has_failed(sent):
    script = Script().sent()
    script.after(BadTurn())
    if sent:
        script.on(Planned())
    assert isinstance(script.on(Stalled(sent), engine_failed=True), DropSecondAnswer)


def reach(phase):
    script = Script(**BEGUN)
    events = [RequestRead(), Admitted(), DIED, Examined(), TimeUp(), Admitted()]
    while script.turn.phase is not phase:
        script.on(events.pop(0))
    return script


@pytest.mark.parametrize(
    ("phase", "then"),
    [
        (READING, EnterGate()),
        (QUEUED, Refuse(held_too_long)),
        (RELAYING, Examine(Lost(UpstreamFailure("stopped answering")))),
        (EXAMINING, TryAgain(Via.GATE, 1.0, was_read=True)),
        (BACKING_OFF, EnterGate()),
        (PLANNING, Refuse(held_too_long)),
    ],
)
def test_a_hang_in_any_phase_ends_at_its_deadline(phase, then):
    script = reach(phase)
    assert script.deadline() < math.inf and script.hang() == then


def test_a_bad_turn_gets_its_own_ending_if_the_engine_does_not_say_how_to_go_on():
    script = Script(**BEGUN).sent()
    script.after(BadTurn(begun=True))
    assert isinstance(script.hang(), DropSecondAnswer) and script.now <= 60


def test_output_puts_off_the_deadline():
    assert Script().sent().deadline(heard_at=50.0) == 50.0 + LONGEST_SILENCE


@pytest.mark.parametrize("phase", [phase for phase in TurnPhase if phase is not DONE])
def test_the_client_may_leave_in_any_phase(phase):
    script = reach(phase)
    assert script.on(Ended()) is None and script.turn.phase is DONE


def test_an_event_that_a_phase_does_not_expect_is_a_fault():
    with pytest.raises(KeyError):
        Script().sent().on(Admitted())


EVENTS = [
    *(RequestRead(), Admitted(), Planned(), Examined(), TimeUp()),
    *(DIED, UNREACHABLE, STALE, STALE_UNREAD, TURNED_AWAY, Lost(DIED.failure, answered=True)),
    *(Stalled(sent=True), Stalled(sent=False), NotContinued(Obstacle.REFUSED)),
    *(BadTurn(), BadTurn(begun=True)),
]


def test_random_turns_take_every_arrow_of_the_diagram_and_repeat_a_request_only_so_often():
    dice, taken = Random(1), set()
    usual = USUAL | {"can_continue": True, "fallback_usable": True}
    switches = [name for name, value in usual.items() if isinstance(value, bool)]
    for _ in range(6000):
        script, reads = Script(), 0
        while (phase := script.turn.phase) is not DONE:
            event = dice.choice([each for each in EVENTS if (phase, type(each)) in TRANSITIONS])
            changed = {name: usual[name] ^ (dice.random() < 0.25) for name in switches}
            script.now += dice.uniform(0, 30)
            command = script.on(event, **changed)
            reads += isinstance(command, TryAgain) and command.was_read
            taken.add((TRANSITIONS[phase, type(event)].handler.__name__, phase, script.turn.phase))
            if isinstance(command, DropSecondAnswer | KeepFirstAnswer):
                script.on(Ended())
        assert reads <= MAX_RESENDS
    listed = {
        (way.handler.__name__, phase, to)
        for (phase, _), way in TRANSITIONS.items()
        for to in way.leads_to
    }
    assert taken == listed
