"""What it takes for a launch to pass."""

from random import Random

import pytest

from sglang_watchdog.forensics.bisect.standard import (
    MEASURED_AT,
    LaunchVerdict,
    Standard,
    TrialOutcome,
)

BAD_ANSWERS = Standard(TrialOutcome(10, 67), least=1, most=600)
HANGS = Standard(TrialOutcome(0, 1, stopped=True), least=1, most=30)


@pytest.mark.parametrize(
    ("standard", "count", "verdict"),
    [
        (BAD_ANSWERS, TrialOutcome(0, 40), None),
        (BAD_ANSWERS, TrialOutcome(0, 80), LaunchVerdict.PASSES),
        (BAD_ANSWERS, TrialOutcome(1, 80), None),
        (BAD_ANSWERS, TrialOutcome(2, 200), LaunchVerdict.PASSES),
        (BAD_ANSWERS, TrialOutcome(3, 9), LaunchVerdict.FAILS),
        (BAD_ANSWERS, TrialOutcome(0, 9, stopped=True), LaunchVerdict.NONE),
        (BAD_ANSWERS, TrialOutcome(0, 9, problem="HTTP 400"), LaunchVerdict.NONE),
        (Standard(TrialOutcome(10, 67), least=240, most=600), TrialOutcome(0, 80), None),
        (Standard(TrialOutcome(10, 10), least=1, most=600), TrialOutcome(2, 30), None),
        (
            Standard(TrialOutcome(3, 300), least=1, most=300),
            TrialOutcome(1, 300),
            LaunchVerdict.FAILS,
        ),
        (HANGS, TrialOutcome(0, 4, stopped=True), LaunchVerdict.FAILS),
        (HANGS, TrialOutcome(0, 29), None),
        (HANGS, TrialOutcome(5, 30), LaunchVerdict.PASSES),
    ],
)
def test_verdicts(standard, count, verdict):
    assert standard.verdict(count) is verdict


@pytest.mark.parametrize("share", [0.05, 0.15, 0.6])
def test_a_launch_that_still_has_the_fault_passes_less_than_once_in_a_hundred(share):
    random = Random(1)

    def run(count, total, bad):
        while count.total < total and count.bad < bad:
            count = TrialOutcome(count.bad + (random.random() < share), count.total + 1)
        return count

    verdicts = []
    for _ in range(300):
        standard, count = Standard(run(TrialOutcome(), 600, MEASURED_AT), 1, 600), TrialOutcome()
        while (verdict := standard.verdict(count)) is None:
            count = run(count, standard.trials(count.bad), 3)
        verdicts.append(verdict)
    assert verdicts.count(LaunchVerdict.PASSES) < 3


def test_the_standard_is_stated_and_so_is_a_limit_that_weakens_it():
    assert "after 75 reads without a failure. A fault that strikes 7.4%" in BAD_ANSWERS.describe(
        "reads"
    )
    weak = HANGS.describe("rounds")
    assert "after 30 rounds" in weak and "strikes 14%" in weak and "--trials 226" in weak
