"""Lost requests and their healthy look-alikes, on an injected clock."""

import math
from dataclasses import dataclass
from random import Random

import pytest

from sglang_watchdog.checks.health.facts import Facts
from sglang_watchdog.checks.health.probes.scheduler_stats import SchedulerStats
from sglang_watchdog.checks.pace.lost import LostFinder
from sglang_watchdog.common.traffic import RankCount, Stay
from sglang_watchdog.engine.client import Answer
from sglang_watchdog.wire.decoding import encode

NEVER = math.inf


@dataclass
class Request:
    """It is counted from `runs` to `ends`. A stream has output in that time, until `silent`."""

    sent: float = 0.0
    runs: float = NEVER
    ends: float = NEVER
    streamed: bool = False
    silent: float = NEVER
    dropped: float = NEVER
    unseen: bool = False
    relayed: bool = True
    lag: float = 0.0
    """Its last output takes this long from the scheduler."""

    def stay(self, now):
        ended, output = self.ends <= now, None
        if self.streamed and self.runs <= now:
            output = self.runs, min(now, self.ends, self.silent, self.dropped)
        elif ended:
            output = self.ends, self.ends
        quiet = output[1] if output else self.sent
        at = self.ends if ended else NEVER
        return Stay(self.sent, quiet, output, self.streamed, 100, self.unseen, at)


def traffic(seed, rate, seconds=120, lasts=3.0, prepares=0.03, **fields):
    random, now, requests = Random(seed), 0.0, []
    while (now := now + random.expovariate(rate)) < seconds:
        runs = now + prepares * random.uniform(0.5, 1.5)
        requests.append(Request(now, runs, runs + random.expovariate(1 / lasts), **fields))
    return requests


def watch(requests, seconds=120, queue=(0, 0), held=(0, 0), frozen_at=NEVER, prefill=0.0):
    """When the first request was found gone, or None; and the most that were missing.

    No canary that is sent while requests are `held` is answered before that ends.
    """
    finder, missing = LostFinder(), 0
    for now in range(20, seconds, 2):
        at = min(now - 0.3, frozen_at)
        running = sum(r.runs <= at < min(r.ends - r.lag, r.dropped) for r in requests)
        count = RankCount(at, at, running, 0, queue[0] <= at < queue[1], prefill * at)
        finder.add([count], held[0] if held[0] <= now < held[1] else now - now % 10 - 1)
        stays = [r.stay(now) for r in requests if r.relayed and r.sent <= now]
        still_open = [stay for stay in stays if stay.ended_at == NEVER]
        losses = finder.judge(still_open, [stay for stay in stays if stay.ended_at < NEVER])
        missing = max(missing, losses.missing)
        if losses.gone:
            assert all(requests[place].ends == NEVER for place in losses.gone)
            return now, missing
    return None, missing


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "rate", [0.001, pytest.param(3, marks=pytest.mark.slow)], ids=["idle", "busy"]
)
@pytest.mark.parametrize("lost", [Request(), Request(0, 1, streamed=True, dropped=2)])
def test_a_lost_request_is_found(lost, rate, streamed):
    assert 30 <= watch([lost, *traffic(0, rate, streamed=streamed)])[0] <= 100


@pytest.mark.parametrize(
    ("silent", "engine"),
    [
        pytest.param(Request(runs=1), {}, id="a long whole answer"),
        pytest.param(Request(0, 1, streamed=True, silent=2), {}, id="a buffered call"),
        pytest.param(Request(), {"queue": (0, NEVER)}, id="queued, or in a chunked prefill"),
        pytest.param(
            Request(0, 1, streamed=True, dropped=2), {"queue": (2, NEVER)}, id="retracted"
        ),
        pytest.param(Request(runs=80.5), {"held": (-1, 80)}, id="a pause or a weight update"),
        pytest.param(Request(runs=110, unseen=True), {}, id="an image, a grammar or an adapter"),
        pytest.param(Request(runs=25), {}, id="slow to be tokenized"),
        pytest.param(Request(runs=1, dropped=60), {"held": (59, NEVER)}, id="output on its way"),
        pytest.param(Request(runs=1), {"frozen_at": 0.5}, id="stale counts"),
    ],
)
def test_a_request_that_may_be_alive_is_left_alone(silent, engine):
    assert watch([silent] * 3, **engine) == (None, 0)


def test_one_that_needs_preparation_is_found_later():
    assert 300 < watch([Request(unseen=True)], 400)[0] < 330


def test_if_one_of_the_silent_is_alive_none_is_cut_until_it_has_ended():
    found_at, missing = watch([*[Request()] * 5, Request(runs=1, ends=90)])
    assert (found_at, missing) == (90, 5)


def test_requests_that_pass_no_relay_hide_which_are_gone():
    assert watch([*[Request()] * 20, *[Request(runs=0, relayed=False)] * 2]) == (None, 18)


@pytest.mark.parametrize(
    ("others", "prefill"),
    [({"unseen": True, "prepares": 2}, 0.0), ({"prepares": 0.5}, 0.4)],
    ids=["fetching images", "in prefill"],
)
def test_whole_requests_that_are_not_counted_yet_do_not_stand_in_for_a_quiet_one(others, prefill):
    requests = [Request(runs=1), *traffic(0, 2, lasts=0.3, **others)]
    assert watch(requests, prefill=prefill) == (None, 0)


@pytest.mark.parametrize("streamed", [False, True])
def test_output_that_lags_does_not_stand_in_for_a_quiet_one(streamed):
    assert watch([Request(runs=1), *traffic(1, 3, lag=0.3, streamed=streamed)]) == (None, 0)


def test_counts_that_leave_out_live_streams_show_nothing():
    finder = LostFinder()
    for now in range(20, 100, 2):
        finder.add([RankCount(now - 1, now - 1, now % 4 // 2)], now - 2)
        stays = [Request().stay(now), Request(0, 1, streamed=True).stay(now)]
        assert not finder.judge(stays, []).gone


def counted(*entries, sent_at="1970-01-01T00:01:40.5+00:00"):
    facts, clock = Facts(0.0), [0.0]
    stats = SchedulerStats(facts, lambda: clock[0])
    for entry in {"timestamp": 90}, *entries:
        clock[0] += 10
        load = {"timestamp": 100, "num_running_reqs": 2, "num_waiting_reqs": 0} | entry
        stats.note_loads(Answer(200, encode({"timestamp": sent_at, "loads": [load]})))
    return facts.ranks[0].count


def test_a_count_is_dated_by_its_age_and_is_not_renewed_by_the_same_figures():
    assert counted({}) == counted({}, {}) == RankCount(19.5, 19.5, 2)
    assert counted({}, sent_at=None) == RankCount(10, 20, 2)
    assert counted({"num_waiting_reqs": None}) is None


@pytest.mark.parametrize(
    "entry",
    [
        {"num_waiting_reqs": 1},
        {"num_waiting_uncached_tokens": 9000},
        *({"queues": {name: 1}} for name in ("grammar", "paused", "retracted")),
        *(
            {"disaggregation": {f"{name}_queue_reqs": 1}}
            for name in (
                "prefill_bootstrap",
                "prefill_inflight",
                "decode_prealloc",
                "decode_transfer",
            )
        ),
    ],
)
def test_every_queue_is_seen(entry):
    assert counted(entry).has_queue
