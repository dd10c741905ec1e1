from sglang_watchdog.relay.backends.recent_requests import WINDOW, RecentRequests


def test_failures_count_until_they_leave_the_window():
    recent = RecentRequests(0)
    for now, failure in ((1, "failed"), (2, None), (60, "refused"), (61, None)):
        recent.add(now, failure)
    assert recent.status(70) == {
        "window": 70,
        "total": 4,
        "failed": 2,
        "failures": {"failed": 1, "refused": 1},
        "last_failed_ago": 10,
    }
    later = recent.status(WINDOW + 30)
    assert (later["window"], later["total"], later["failures"]) == (WINDOW, 2, {"refused": 1})
