"""How long real turns stay in memory."""

from dataclasses import replace
from random import Random

from sglang_watchdog.checks.cache.recent_turns import RecentTurns
from support.turn_engine import turn_of


def test_a_turn_that_is_kept_longer_still_leaves_with_its_hour():
    turn = turn_of()
    old, new, turns = replace(turn, at=10), replace(turn, at=20), RecentTurns(Random(0))
    turns.keep_longer(new)
    turns.keep_longer(old)
    turns.forget(before=15)
    assert list(turns) == [new]
