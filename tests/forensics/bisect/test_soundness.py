"""What it takes for a launch to be called sound."""

from random import Random

import pytest

from sglang_watchdog.forensics.bisect.soundness import MEASURED_AT, Count, LaunchVerdict, Standard

BAD_ANSWERS = Standard(Count(10, 67), least=1, most=600)
HANGS = Standard(Count(0, 1, stopped=True), least=1, most=30)


@pytest.mark.parametrize(
    ("standard", "count", "verdict"),
    [
        (BAD_ANSWERS, Count(0, 40), None),
        (BAD_ANSWERS, Count(0, 80), LaunchVerdict.SOUND),
        (BAD_ANSWERS, Count(1, 80), None),
        (BAD_ANSWERS, Count(2, 200), LaunchVerdict.SOUND),
        (BAD_ANSWERS, Count(3, 9), LaunchVerdict.FAILS),
        (BAD_ANSWERS, Count(0, 9, stopped=True), LaunchVerdict.NONE),
        (BAD_ANSWERS, Count(0, 9, problem="HTTP 400"), LaunchVerdict.NONE),
        (Standard(Count(10, 67), least=240, most=600), Count(0, 80), None),
        (Standard(Count(10, 10), least=1, most=600), Count(2, 30), None),
        (Standard(Count(3, 300), least=1, most=300), Count(1, 300), LaunchVerdict.FAILS),
        (HANGS, Count(0, 4, stopped=True), LaunchVerdict.FAILS),
        (HANGS, Count(0, 29), None),
        (HANGS, Count(5, 30), LaunchVerdict.SOUND),
    ],
)
def test_verdicts(standard, count, verdict):
    assert standard.verdict(count) is verdict


@pytest.mark.parametrize("share", [0.05, 0.15, 0.6])
def test_a_launch_that_still_has_the_fault_is_called_sound_less_than_once_in_a_hundred(share):
    random = Random(1)

    def run(count, total, bad):
        while count.total < total and count.bad < bad:
            count += Count(random.random() < share, 1)
        return count

    verdicts = []
    for _ in range(300):
        standard, count = Standard(run(Count(), 600, MEASURED_AT), 1, 600), Count()
        while (verdict := standard.verdict(count)) is None:
            count = run(count, standard.trials(count.bad), 3)
        verdicts.append(verdict)
    assert verdicts.count(LaunchVerdict.SOUND) < 3


def test_the_standard_is_stated_and_so_is_a_limit_that_weakens_it():
    assert "after 75 reads without a failure. A fault that strikes 7.4%" in BAD_ANSWERS.describe(
        "reads"
    )
    weak = HANGS.describe("rounds")
    assert "after 30 rounds" in weak and "strikes 14%" in weak and "--trials 226" in weak
