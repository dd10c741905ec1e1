"""The gap between events that stands for the engine's step."""

from sglang_watchdog.relay.metrics import TokenGapHistogram


def look(gaps, *seconds):
    for each in seconds:
        gaps.observe(each)
    return gaps.take_typical(4, 0.05)


def test_events_that_arrive_together_are_no_record_of_a_fast_engine():
    gaps = TokenGapHistogram()
    assert look(gaps, *[0.0002] * 6) is None
    assert look(gaps, *[0.0002] * 6) is None
    assert look(gaps, *[0.25] * 30) == 0.25


def test_an_engine_that_is_fast_throughout_has_a_record():
    assert look(TokenGapHistogram(), *[0.001] * 60) == 0.001


def test_long_waits_are_left_out_and_few_gaps_are_kept_for_later():
    gaps = TokenGapHistogram()
    assert look(gaps, 0.2, 0.2, 15) is None
    assert look(gaps, 0.2, 0.2, 15) == 0.2
    assert look(gaps) is None
