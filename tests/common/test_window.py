from sglang_watchdog.common.rate import Rate
from sglang_watchdog.common.window import Window


def test_counts_leave_the_window_although_nothing_is_added():
    window = Window(60)
    window.add(0, 2, 10, "timeout")
    window.add(30, 1, 5, "refused")
    assert window.rate(59) == Rate(3, 15) and window.labels(59) == {"timeout": 2, "refused": 1}
    assert window.rate(60) == Rate(1, 5) and window.labels(60) == {"refused": 1}
    assert window.rate(90) == Rate()


def test_a_moment_inside_a_bucket_counts_the_whole_bucket():
    window = Window(60, buckets=6)
    for now in 0, 10, 15, 20:
        window.add(now, 1)
    assert [window.rate(20, since).bad for since in (0, 10, 19, 20)] == [4, 3, 3, 1]


def test_the_number_of_buckets_is_bounded_and_a_full_window_loses_nothing():
    window = Window(60, buckets=6)
    for now in range(1000):
        window.add(now, 0)
    assert len(window.buckets(999)) == 6 and window.rate(999) == Rate(0, 60)


def test_a_late_count_goes_into_the_newest_bucket():
    window = Window(60)
    window.add(50, 0)
    window.add(10, 1)
    assert window.rate(100) == Rate(1, 2)
