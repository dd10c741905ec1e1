"""When a restart comes, and that none is promised which will not."""

import pytest

from sglang_watchdog.checks.health.assessment import State
from sglang_watchdog.recovery.forecast import decide_ahead
from sglang_watchdog.recovery.history_record import RestartHistory
from sglang_watchdog.recovery.policy import Situation
from sglang_watchdog.recovery.settings import RecoverySettings, Remedy

NOW = 10_000
STALLED = {"state": State.WEDGED, "stalled_for": 20}


@pytest.mark.parametrize(
    ("situation", "restarts_ago", "settings", "seconds", "says"),
    [
        (STALLED, (), {}, 99, "if the stall reaches"),
        (STALLED | {"still_for": 10}, (), {}, 19, "if no rank has worked"),
        ({"state": State.DOWN, "proven": True, "down_for": 4}, (), {}, 6, "unless something"),
        (STALLED | {"proven": True}, (50,), {"min_interval": 300}, 250, "so it waits"),
        (STALLED, (50,), {"min_interval": 300}, 250, "if the stall reaches"),
        (STALLED, (), {"dry_run": True}, None, "Dry run, so no restart"),
        (STALLED, (900,), {"max_restarts": 1}, None, "budget is spent"),
        (STALLED, (900,), {"max_restarts": 1, "window": 950}, 99, "if the stall reaches"),
        (STALLED | {"history_saved": False}, (), {"require_history": True}, None, "history"),
        (STALLED | {"has_restarter": False}, (), {}, None, "No way to restart"),
        ({"state": State.HEALTHY}, (), {}, None, "nothing to do"),
    ],
)
def test_the_wait_and_what_ends_it(situation, restarts_ago, settings, seconds, says):
    history = RestartHistory()
    for ago in restarts_ago:
        history = history.attempted(Remedy.RESTART, NOW - ago).served()
    decision, wait = decide_ahead(
        Situation(**situation), history, RecoverySettings(**settings), NOW
    )
    assert (wait, decision.remedy) == (seconds, None) and says in decision.summary
