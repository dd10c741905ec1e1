"""The search, against engines whose verdict is a function of the changes."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_watchdog.forensics.bisect.command_line import Edit
from sglang_watchdog.forensics.bisect.search import Result, SearchStep, next_step, usual_launches
from sglang_watchdog.forensics.bisect.standard import LaunchVerdict
from sglang_watchdog.forensics.bisect.suspects import SuspectSetting

CACHES = [
    SuspectSetting("tiers", Edit()),
    SuspectSetting("overlap", Edit()),
    SuspectSetting("prefix", Edit(), includes=("tiers",), last_resort=True),
]


def lettered(letters, harmful=""):
    return [SuspectSetting(letter, Edit(), may_harm=letter in harmful) for letter in letters]


def cured_by(*cures, no_start=(), harmful=""):
    def engine(step):
        if any(step.changes >= set(changes) for changes in no_start):
            return LaunchVerdict.NONE
        cured = any(step.changes >= set(cure) for cure in cures)
        return (
            LaunchVerdict.PASSES
            if cured and not step.changes & set(harmful)
            else LaunchVerdict.FAILS
        )

    return engine


def search(suspects, engine):
    """The result, the cures as lists of names, and the verdicts of all launches but the first."""
    verdicts = {}
    while isinstance(step := next_step(suspects, verdicts), SearchStep):
        assert step not in verdicts and step != SearchStep()
        verdicts[step] = engine(step)
    return step.result, [[suspect.name for suspect in cure] for cure in step.cures], verdicts


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 9, 16, 26])
def test_one_flag_is_found_and_switched_back_within_the_launches_of_the_plan(size):
    letters, launches = "abcdefghijklmnopqrstuvwxyz"[:size], []
    for hidden in letters:
        result, cures, verdicts = search(lettered(letters, letters[-2:]), cured_by(hidden))
        assert (result, cures) == (Result.FOUND, [[hidden]])
        assert verdicts[SearchStep(frozenset(hidden))] is LaunchVerdict.PASSES
        assert verdicts[SearchStep(switches_back=True)] is LaunchVerdict.FAILS
        launches.append(1 + len(verdicts))
    assert usual_launches(size) - 1 <= max(launches) <= usual_launches(size)


def test_every_pair_is_found_whether_both_changes_are_needed_or_either_cures():
    for first, second in combinations("abcdefg", 2):
        _, cures, verdicts = search(lettered("abcdefg"), cured_by(first + second))
        assert cures == [[first, second]]
        assert {verdicts[SearchStep(frozenset(one))] for one in (first, second)} == {
            LaunchVerdict.FAILS
        }
        assert search(lettered("abcdefg"), cured_by(first, second))[1] == [[first], [second]]


@pytest.mark.parametrize(
    ("hidden", "found"),
    [
        ([["tiers"]], [["tiers"]]),
        ([["prefix"]], [["prefix"]]),
        ([["tiers", "overlap"]], [["tiers", "overlap"]]),
        ([["prefix"], ["named"]], [["named"], ["prefix"]]),
    ],
)
def test_the_narrower_cure_is_preferred(hidden, found):
    assert search([*CACHES, SuspectSetting("named", Edit())], cured_by(*hidden))[1] == found


def test_no_flag_helps_is_known_after_two_more_launches():
    result, cures, verdicts = search(lettered("abcdefgh"), cured_by())
    assert (result, cures, len(verdicts)) == (Result.NO_FLAG_HELPS, [], 2)


def test_a_failure_that_has_gone_by_itself_is_not_credited_to_a_flag():
    assert search(lettered("abcd"), lambda _: LaunchVerdict.PASSES)[0] is Result.UNCONFIRMED


@pytest.mark.parametrize("broken", ["a", "c", "e", "ab", "ad", "de"])
def test_a_change_that_keeps_the_engine_from_starting_hides_no_cure(broken):
    for hidden in set("abcde") - {broken}:
        assert search(lettered("abcde"), cured_by(hidden, no_start=[broken]))[1] == [[hidden]]


@pytest.mark.parametrize("hidden", "abcd")
def test_a_change_that_does_harm_hides_no_cure(hidden):
    assert search(lettered("abcde", harmful="de"), cured_by(hidden, harmful="e"))[1] == [[hidden]]


@given(st.randoms(use_true_random=False), st.integers(0, 6))
def test_whatever_the_verdicts_the_search_ends_and_every_cure_was_seen_to_pass(random, size):
    result, cures, verdicts = search(
        lettered("abcdef"[:size]), lambda _: random.choice([*LaunchVerdict])
    )
    assert all(verdicts[SearchStep(frozenset(cure))] is LaunchVerdict.PASSES for cure in cures)
    assert (result is Result.FOUND) == (
        verdicts.get(SearchStep(switches_back=True)) is LaunchVerdict.FAILS
    )
