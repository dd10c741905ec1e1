import pytest

from sglang_watchdog.wire.cache_use import CacheReporting
from sglang_watchdog.wire.deltas import Usage


@pytest.mark.parametrize(
    ("api", "usage", "has_flag", "use"),
    [
        ("chat", Usage(50, 40), False, "hit"),
        ("chat", Usage(50, 0), False, "miss"),
        ("chat", Usage(50, None), False, "unknown"),
        ("chat", Usage(50, None), True, "miss"),
        ("chat", Usage(), True, "unknown"),
        ("generate", Usage(50, None), False, "miss"),
        ("responses", Usage(50, 0), False, "unknown"),
        ("responses", Usage(50, 0), True, "miss"),
    ],
)
def test_a_miss_is_claimed_only_where_a_hit_would_have_been_reported(api, usage, has_flag, use):
    assert CacheReporting().read(api, usage, has_flag=has_flag) == use


def test_a_hit_shows_that_its_format_reports_and_says_nothing_of_the_others():
    reporting = CacheReporting()
    reporting.read("chat", Usage(50, 40))
    assert reporting.read("chat", Usage(50, None)) == "miss"
    assert reporting.read("responses", Usage(50, 0)) == "unknown"
