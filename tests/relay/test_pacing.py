"""Cancellations, holding and the retry budget, on an injected clock."""

from dataclasses import dataclass

import pytest

from sglang_watchdog.relay.backends.admission import Gate
from sglang_watchdog.relay.backends.cancel_pacing import TICK, CancelPacer, CancelStormDetector
from sglang_watchdog.relay.backends.orders import RelayOrders
from sglang_watchdog.relay.repair.retry_budget import RetryBudget
from sglang_watchdog.relay.settings import RelaySettings


def paced(count):
    pacer, times, now = CancelPacer(RelaySettings()), [], 100.0
    for number in range(count):
        pacer.add(number, now)
    while pacer.waiting:
        times += [now - 100] * len(pacer.due(now))
        now += TICK
    return times


def test_one_cancel_passes_at_once():
    assert paced(1) == [0]


def test_eighty_cancels_come_at_most_twenty_in_a_quarter_second():
    times = paced(80)
    assert min(later - earlier for earlier, later in zip(times, times[20:], strict=False)) > 0.25


@pytest.mark.parametrize("count", [80, 5000])
def test_every_cancel_arrives_within_ten_seconds(count):
    assert max(paced(count)) < 10


def test_a_storm_is_counted_once():
    watch = CancelStormDetector()
    assert sum(watch.add(n * 0.01, 10) for n in range(80)) == 1
    assert watch.last.cancelled == 80
    assert not any(watch.add(10 + n, 10) for n in range(80))


@dataclass(eq=False)
class Request:
    fingerprint = trial = None
    size: int = 1
    belongs_to_sender: bool = False
    hold_until: float | None = None
    fate: str = "held"

    def admit(self):
        self.fate = "sent"

    def refuse(self, refusal):
        self.fate = refusal.code


def outage(*requests, **settings):
    gate = Gate(RelaySettings(**settings))
    gate.apply(RelayOrders(failed=True, restart_coming=True), 0)
    for request in requests:
        gate.enter(request, 0)
    return gate


def test_holding_is_bounded_by_count_bytes_and_time():
    requests = [Request(), Request(size=11), Request(belongs_to_sender=True), Request(), Request()]
    gate = outage(*requests, hold_count=2, hold_bytes=10)
    gate.expire(299)
    assert [r.fate for r in requests] == [
        "held",
        "hold_full",
        "engine_unavailable",
        "held",
        "hold_full",
    ]
    gate.expire(300)
    assert requests[0].fate == "hold_expired"


@pytest.mark.parametrize("restart_coming", [True, False])
def test_with_holding_switched_off_a_failed_engine_gets_no_request(restart_coming):
    gate = Gate(RelaySettings(hold_requests=False))
    gate.apply(RelayOrders(failed=True, restart_coming=restart_coming), 0)
    gate.enter(request := Request(), 0)
    assert request.fate == "engine_unavailable"


def test_release_is_paced_and_in_order():
    requests = [Request() for _ in range(500)]
    gate = outage(*requests)
    gate.apply(RelayOrders(failed=False, restart_coming=True), 50)
    for _ in range(50):
        gate.release(51)
    assert [r.fate for r in requests] == ["sent"] * 20 + ["held"] * 480
    for _ in range(50):
        gate.release(60)
    assert not gate.held


def test_a_cap_queues_the_rest():
    gate, requests = Gate(RelaySettings()), [Request() for _ in range(3)]
    gate.apply(RelayOrders(cap=1), 0)
    for request in requests:
        gate.enter(request, 0)
    gate.leave(requests[0])
    gate.release(1)
    assert [r.fate for r in requests] == ["sent", "sent", "held"]


def test_the_retry_budget_is_a_share_of_the_last_minute():
    budget = RetryBudget()
    for _ in range(100):
        budget.note_request(0)
    for now, allowed in (1, 20), (70, 3):
        for _ in range(allowed):
            assert budget.allows(now, 0.2, 3)
            budget.spend(now)
        assert not budget.allows(now, 0.2, 3)
