"""Work that pauses. A slice of no time makes it stop at every pause point."""

import math

import pytest

from sglang_watchdog.common.slices import Job, in_pieces, pause_point


def counting(seen, name):
    def work():
        for number in range(3):
            seen.append(f"{name}{number}")
            pause_point()
        return name

    return Job(work)


def test_jobs_take_turns_and_each_gives_its_own_result():
    seen = []
    a, b = counting(seen, "a"), counting(seen, "b")
    assert [job.advance(0) for job in (a, b, a)] == [False] * 3
    assert b.advance(math.inf) and a.advance(math.inf)
    assert (seen, a.result, b.result) == (["a0", "b0", "a1", "b1", "b2", "a2"], "a", "b")


def test_a_fault_reaches_the_caller_and_harms_no_later_job():
    job = Job(lambda: (pause_point(), 1 / 0))
    assert not job.advance(0)
    with pytest.raises(ZeroDivisionError):
        job.advance(0)
    assert (later := Job(lambda: 7)).advance(0) and later.result == 7


def test_a_job_that_is_dropped_frees_what_it_holds():
    freed = []

    def work():
        try:
            pause_point()
        finally:
            freed.append(True)

    job = Job(work)
    assert not job.advance(0) and not freed
    del job
    assert freed


def test_a_long_text_is_cut_only_between_words():
    text = "a \\u00e9&amp;%20b" * 10_000
    pieces = list(in_pieces(text))
    assert "".join(pieces) == text and len(pieces) > 5
    assert all(piece[0] == " " for piece in pieces[1:])
