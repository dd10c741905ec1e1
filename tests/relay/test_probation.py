"""Suspects at the gate, before an engine that is played on an injected clock."""

import math
import random
from dataclasses import dataclass

import pytest

from sglang_watchdog.common.culprits import RequestLabel
from sglang_watchdog.relay.backends.admission import TICK, Gate
from sglang_watchdog.relay.backends.orders import RelayOrders
from sglang_watchdog.relay.backends.probation import RequestProgress
from sglang_watchdog.relay.backends.suspects import EngineFailure, Loss
from sglang_watchdog.relay.settings import RelaySettings

FIRST_TOKEN, TOKEN, LOADING, NOTICING_A_WEDGE = 0.2, 0.02, 100.0, 20.0


@dataclass(eq=False)
class Request:
    fingerprint: str
    arrives: float
    takes: float
    streamed: bool = True
    kills_after: float = math.inf
    fate = sent_at = hold_until = trial = world = None
    size, belongs_to_sender = 1, False

    def admit(self):
        self.sent_at = self.world.now

    def refuse(self, error):
        self.fate = error.code

    def progress(self):
        streamed_for = self.world.worked_until - self.sent_at - FIRST_TOKEN * self.world.slowdown
        if streamed_for < 0:
            return RequestProgress(self.sent_at, None, self.streamed)
        events = 1 + int(streamed_for / (TOKEN * self.world.slowdown))
        return RequestProgress(self.sent_at, streamed_for, self.streamed, events)


class World:
    def __init__(self, requests, wedges=False, fails_by_itself_at=(), new_engine_slowdown=1):
        self.gate, self.requests, self.wedges = Gate(RelaySettings()), requests, wedges
        self.now = self.worked_until = 0.0
        self.failures, self.stopped_at, self.back_at = 0, None, None
        self._accidents = list(fails_by_itself_at)
        self.slowdown, self._new_engine_slowdown = 1, new_engine_slowdown
        coming = sorted(requests, key=lambda request: request.arrives)
        self.gate.apply(RelayOrders(failed=False, restart_coming=True), 0)
        while not all(request.fate for request in requests):
            self.now += TICK
            while coming and coming[0].arrives <= self.now:
                coming[0].world = self
                self.gate.enter(coming.pop(0), self.now)
            self._step()
            self.gate.expire(self.now)
            self.gate.release(self.now)

    def _step(self):
        if self.back_at:
            if self.now >= self.back_at:
                self.back_at, self.served_again_at = None, self.now
                self.slowdown = self._new_engine_slowdown
                self.gate.probation.forget_lost()
                self.gate.apply(RelayOrders(failed=False, restart_coming=True), self.now)
        elif self.stopped_at is None:
            self._work()
        elif self.now >= self.stopped_at + NOTICING_A_WEDGE:
            self._report()
            self._lose_all()

    def _work(self):
        accident = self._accidents and self.now >= self._accidents[0] and self._accidents.pop(0)
        deadly_at = (r.sent_at + r.kills_after * self.slowdown for r in self.gate.active)
        if accident or any(self.now >= at for at in deadly_at):
            self.stopped_at, self.failures = self.now, self.failures + 1
            if not self.wedges:
                self.gate.apply(RelayOrders(failed=True, restart_coming=True), self.now)
                self._lose_all()
                self._report()
            return
        self.worked_until = self.gate.probation.worked_at = self.now
        for request in [r for r in self.gate.active if self.now >= r.sent_at + r.takes]:
            request.fate = "answered"
            self._leave(request, lost=False)
            self.gate.probation.suspects.acquit(request.fingerprint)

    def _report(self):
        self.gate.note_failure("engine", EngineFailure(self.now, self.worked_until, partly=False))
        self.gate.apply(RelayOrders(failed=True, restart_coming=True), self.now)
        self.stopped_at, self.back_at = None, self.now + LOADING

    def _lose_all(self):
        for request in sorted(self.gate.active, key=lambda request: request.fingerprint):
            progress, ended_at = request.progress(), self.now + 0.001 * self.wedges
            streamed_for = (progress.streamed_for or 0) if request.streamed else None
            events = progress.events if request.streamed else 0
            loss = Loss("engine", request.sent_at, ended_at, streamed_for, events)
            self._leave(request, lost=True)
            self.gate.probation.suspects.note_loss(
                RequestLabel(request.fingerprint, "", 1, ""), loss
            )
            request.hold_until = None
            self.gate.enter(request, self.now)

    def _leave(self, request, lost):
        if trial := request.trial:
            self.gate.probation.note(trial, request.progress())
            self.gate.probation.end(trial, self.now, lost=lost)
        request.trial = None
        self.gate.leave(request)


def innocents(chance, count, until=40):
    return [
        Request(f"{n}", chance.uniform(0, until), chance.uniform(1, 40), chance.random() < 0.7)
        for n in range(count)
    ]


@pytest.mark.parametrize("wedges", [False, True], ids=["crash", "wedge"])
@pytest.mark.parametrize("seed", range(10))
def test_a_request_that_kills_as_it_begins_is_found_in_two_failures(seed, wedges):
    chance = random.Random(seed)
    others = innocents(chance, chance.choice([0, 10, 80]))
    culprit = Request("it", 30, 60, chance.random() < 0.5, chance.choice([0, 0.1, 0.5, 1]))
    world = World([*others, culprit], wedges)
    assert (culprit.fate, world.failures) == ("quarantined", 2)
    assert {request.fate for request in others} <= {"answered"}


@pytest.mark.parametrize(("streamed", "slowdown"), [(True, 4), (False, 2)])
def test_a_new_engine_that_is_slower_does_not_clear_the_culprit(streamed, slowdown):
    others = [Request(f"{n}", 0, 60) for n in range(3)]
    culprit = Request("it", 30, 60, streamed, kills_after=2)
    world = World([*others, culprit], new_engine_slowdown=slowdown)
    assert culprit.fate == "quarantined" and world.failures <= (2 if streamed else 3)
    assert {request.fate for request in others} == {"answered"}


@pytest.mark.parametrize("wedges", [False, True], ids=["crash", "wedge"])
@pytest.mark.parametrize("seed", range(10))
def test_one_that_kills_late_is_found_within_the_restart_budget(seed, wedges):
    chance = random.Random(seed)
    others = innocents(chance, 10)
    culprit = Request("it", 20, 60, chance.random() < 0.5, chance.uniform(4, 20))
    world = World([*others, culprit], wedges)
    assert culprit.fate == "quarantined" and world.failures <= 3
    assert {request.fate for request in others} == {"answered"}


@pytest.mark.parametrize("wedges", [False, True], ids=["crash", "wedge"])
def test_after_a_failure_that_no_request_caused_all_are_back_within_half_a_minute(wedges):
    others = innocents(random.Random(1), 200, until=100)
    world = World(others, wedges, fails_by_itself_at=[30])
    assert {request.fate for request in others} == {"answered"}
    assert max(request.sent_at for request in others) < world.served_again_at + 32
    newcomers = [request for request in others if request.arrives > 30 + NOTICING_A_WEDGE + 1]
    assert max(request.sent_at for request in newcomers) < world.served_again_at + 5


def test_two_culprits_cost_three_failures():
    culprits = [Request(name, 30, 60, kills_after=0.1) for name in ("one", "another")]
    others = innocents(random.Random(2), 10, until=25)
    world = World([*others, *culprits])
    assert [each.fate for each in culprits] == ["quarantined"] * 2 and world.failures == 3
    assert {request.fate for request in others} == {"answered"}


def test_a_culprit_is_refused_for_an_hour():
    culprit = Request("it", 1, 60, kills_after=0)
    world = World([culprit])
    suspects = world.gate.probation.suspects
    suspects.forget_old(world.now + 3590, in_trouble=False)
    assert suspects.culprit("it")
    suspects.forget_old(world.now + 3601, in_trouble=False)
    assert not suspects.any
