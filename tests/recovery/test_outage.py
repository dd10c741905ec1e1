"""The phases of an outage and the load time, with every moment given by the test."""

from dataclasses import replace

import pytest

from sglang_watchdog.checks.health.assessment import State
from sglang_watchdog.common.traffic import OpenRequest, Traffic
from sglang_watchdog.recovery.history_record import MAX_LOAD_TIMES, RestartHistory
from sglang_watchdog.recovery.load_timer import LoadTimer
from sglang_watchdog.recovery.outage import beginning
from sglang_watchdog.recovery.outage_timer import OutageTimer
from support.recovery_rig import DOWN, IDLE, STARTING, WEDGED

BUSY = replace(IDLE, state=State.BUSY)


def request(sent_at, streamed=True):
    return OpenRequest(sent_at, None, streamed, False, None, 100, False)


class Timed:
    """A timer on an engine that serves. `ended` has the phases of each outage that are not 0."""

    def __init__(self):
        self.traffic, self.ended = Traffic(), []
        self.timer = OutageTimer(lambda: self.traffic, self._on_end)
        self.see(IDLE, 0)

    def see(self, assessment, now, stalled_for=0):
        self.timer.observe(replace(assessment, stalled_for=stalled_for), assessment.ready, now)

    def _on_end(self, seconds):
        self.ended.append({phase: length for phase, length in seconds.items() if length})


@pytest.fixture
def timed():
    return Timed()


def test_a_restart_is_split_from_the_last_token_to_the_next(timed):
    timed.traffic = Traffic((request(90),), last_output=100)
    timed.see(WEDGED, 108, stalled_for=7)
    timed.timer.restart_began(decided_at=110, now=113)
    timed.see(STARTING, 114)  # The child restarter reports the launch before it kills.
    timed.timer.old_engine_ended(117)
    assert timed.timer.restart_succeeded(417) == (
        "The outage lasted 317.0s: 8.0s to find the fault, 2.0s waiting, "
        "3.0s to save evidence and drain, 4.0s to stop the old engine, 300.0s to load."
    )
    timed.see(IDLE, 421)
    assert timed.ended == []
    timed.traffic = Traffic((request(417),), last_output=422)
    timed.see(IDLE, 423)
    phases = {"detecting": 8, "waiting": 2, "preparing": 3, "stopping": 4, "loading": 300}
    assert timed.ended == [phases | {"resuming": 5}]
    assert sum(timed.ended[0].values()) == 422 - 100


def test_two_restarts_for_one_fault_are_one_outage(timed):
    timed.see(DOWN, 100, stalled_for=1)
    timed.timer.restart_began(100, 101)
    timed.timer.old_engine_ended(100)  # It had ended before the restart began.
    timed.timer.restart_failed(131)
    timed.see(DOWN, 132)
    timed.timer.restart_began(191, 192)
    timed.timer.old_engine_ended(194)
    timed.timer.restart_succeeded(294)
    timed.see(IDLE, 296)
    phases = {"detecting": 1, "waiting": 60, "preparing": 2, "stopping": 2, "loading": 130}
    assert timed.ended == [phases]


def test_an_engine_that_its_supervisor_restarts(timed):
    for assessment, now in ((DOWN, 100), (STARTING, 110), (BUSY, 200), (BUSY, 202)):
        timed.see(assessment, now)
    assert timed.ended == [{"waiting": 10, "loading": 90}]


def test_a_wedge_that_ends_by_itself_lasts_until_progress_is_seen(timed):
    timed.see(WEDGED, 100, stalled_for=20)
    for assessment, now in ((BUSY, 105), (BUSY, 110), (IDLE, 130), (IDLE, 132)):
        timed.see(assessment, now)
    assert timed.ended == [{"detecting": 20, "waiting": 30}]


def test_a_planned_restart_counts_from_the_last_token_of_the_drain(timed):
    timed.traffic = Traffic(last_output=119)
    timed.timer.restart_began(100, 120)
    timed.timer.old_engine_ended(122)
    timed.timer.restart_succeeded(150)
    timed.see(IDLE, 152)
    assert timed.ended == [{"preparing": 1, "stopping": 2, "loading": 28}]


def test_two_outages_do_not_overlap(timed):
    timed.traffic = Traffic(last_output=99)
    for assessment, now in ((DOWN, 100), (IDLE, 101), (DOWN, 103), (IDLE, 104), (IDLE, 106)):
        timed.see(assessment, now)
    assert [sum(phases.values()) for phases in timed.ended] == [2, 3]


def test_the_first_load_is_no_outage():
    ended = []
    timer = OutageTimer(Traffic, ended.append)
    for assessment, now in ((STARTING, 0), (DOWN, 50), (STARTING, 60), (IDLE, 90), (IDLE, 99)):
        timer.observe(assessment, assessment.ready, now)
    assert ended == []


@pytest.mark.parametrize(
    ("requests", "token", "began"),
    [
        pytest.param([], 988, 988, id="a crash that has cut the streams"),
        pytest.param([], 100, 990, id="idle for long"),
        pytest.param([], None, 990, id="no token ever"),
        pytest.param([request(950)], 100, 950, id="idle until a request came"),
        pytest.param([request(900)], 930, 930, id="taken for busy at first"),
        pytest.param([request(900)], 999, 990, id="other ranks deliver"),
        pytest.param([request(500, streamed=False)], 100, 990, id="a long whole response"),
    ],
)
def test_when_an_outage_began(requests, token, began):
    assert beginning(Traffic(tuple(requests), token), stalled_for=10, now=1000) == began


@pytest.mark.parametrize(
    ("starting_at", "process_started_at", "known", "learnt"),
    [
        pytest.param(1020, 1010, 900, 290, id="from the start of its process"),
        pytest.param(1000, 1200, None, 100, id="the watchdog came first"),
        pytest.param(1000, 900, None, 300, id="the engine came first"),
        pytest.param(1000, None, 200, 300, id="a part that is longer than was known"),
        pytest.param(1000, None, 400, None, id="a part that is shorter"),
        pytest.param(1298, 900, None, None, id="found running"),
        pytest.param(None, 1010, None, None, id="never seen starting"),
    ],
)
def test_what_a_load_teaches(starting_at, process_started_at, known, learnt):
    timer = LoadTimer(1000)
    if starting_at:
        timer.observe(State.STARTING, starting_at)
    assert timer.served(process_started_at, known, 1300) == learnt
    assert timer.served(process_started_at, known, 1301) is None


def test_a_load_that_failed_is_not_added_to_the_next():
    timer = LoadTimer(1000)
    timer.launched(1000)
    timer.observe(State.DOWN, 1100)
    timer.observe(State.STARTING, 1200)
    assert timer.served(None, None, 1230) == 30


def test_the_load_time_is_the_longest_of_the_last_few():
    history = RestartHistory().loaded(600)
    for _ in range(MAX_LOAD_TIMES):
        assert history.load_time == 600
        history = history.loaded(40)
    assert history.load_time == 40
