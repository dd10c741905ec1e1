"""Which changes of state reach the watchdog's log."""

from sglang_watchdog.checks.health.assessment import Assessment, HealthReason, State
from sglang_watchdog.checks.health.state_log import QUIET_FOR, StateLog

HEALTHY = Assessment(State.HEALTHY, HealthReason.PROGRESS, "")
SUSPECT = Assessment(State.SUSPECT, HealthReason.SCHEDULER_STALLED, "")
PREFILL = Assessment(State.BUSY, HealthReason.LONG_PREFILL, "")
COMPILING = Assessment(State.BUSY, HealthReason.COMPILING, "")
WEDGED = Assessment(State.WEDGED, HealthReason.SCHEDULER_STALLED, "")


def logged(changes, every=5):
    log = StateLog()
    found = [(change, log.admit(change, every * step)) for step, change in enumerate(changes)]
    return [(change, skipped) for change, skipped in found if skipped is not None]


def test_a_slow_engine_is_mentioned_once_in_ten_minutes_with_a_count():
    rounds = int(QUIET_FOR / 15)
    lines = logged([SUSPECT, PREFILL, HEALTHY] * rounds + [SUSPECT])
    assert lines == [(SUSPECT, 0), (PREFILL, 0), (HEALTHY, 0), (SUSPECT, rounds - 1)]


def test_a_new_cause_and_every_step_of_an_outage_are_logged():
    changes = [PREFILL, COMPILING, WEDGED, PREFILL, HEALTHY, WEDGED, HEALTHY]
    assert [change for change, _ in logged(changes)] == changes
