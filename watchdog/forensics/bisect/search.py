"""Chooses the next launch from the verdicts so far, or says what they add up to.

The search is written as if every verdict were at hand, and stops at the first that is not. So it
keeps no state of its own, and resuming it is the same as going on.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from .standard import LaunchVerdict
from .suspects import SuspectSetting

Suspects = tuple[SuspectSetting, ...]


class SearchStep(NamedTuple):
    """A launch, known by the names of the suspects that are changed in it."""

    changes: frozenset[str] = frozenset()
    switches_back: bool = False


class Result(StrEnum):
    FOUND = "found"
    UNCONFIRMED = "unconfirmed"
    """A launch passed, but the failure did not return when the change was taken back."""
    NO_FLAG_HELPS = "no_flag_helps"
    NOTHING_TESTED = "nothing_tested"
    NOT_REPRODUCED = "not_reproduced"


@dataclass(frozen=True, slots=True)
class SearchResult:
    result: Result
    cures: tuple[Suspects, ...] = ()
    """The best comes first. Each cures by itself, and needs all of its changes."""


def step_for(suspects: Sequence[SuspectSetting]) -> SearchStep:
    return SearchStep(frozenset(name for each in suspects for name in (each.name, *each.includes)))


def next_step(
    suspects: Sequence[SuspectSetting], verdicts: Mapping[SearchStep, LaunchVerdict]
) -> SearchStep | SearchResult:
    """The unchanged command is known to fail. Narrower suspects must come before wider ones."""
    try:
        return _Search({SearchStep(): LaunchVerdict.FAILS, **verdicts}).conclude(tuple(suspects))
    except _NotLaunched as needed:
        return needed.step


def usual_launches(suspects: int) -> int:
    """The most launches that a search takes if one change cures, and every launch starts."""
    if suspects < 2:
        return 1 + 2 * suspects
    halvings = (suspects - 1).bit_length()
    # The first and the last launch, every change at once, the cure alone, and the rest without it.
    return halvings + (suspects + 1 if suspects < 4 else 5)


class _NotLaunched(Exception):
    def __init__(self, step: SearchStep) -> None:
        self.step = step


class _Search:
    def __init__(self, verdicts: Mapping[SearchStep, LaunchVerdict]) -> None:
        self._verdicts = verdicts

    def conclude(self, suspects: Suspects) -> SearchResult:
        cures: list[Suspects] = []
        group = next(filter(self._passes, self._groups(suspects)), ())
        while self._passes(group):
            cures.append(self._narrow(group))
            if (
                len(cures) == 1
                and self._ask(SearchStep(switches_back=True)) is not LaunchVerdict.FAILS
            ):
                return SearchResult(Result.UNCONFIRMED, tuple(cures))
            # If the fault needs two features at once, the other suspects hold a second cure.
            used = {suspect.name for suspect in cures[-1]}
            suspects = tuple(s for s in suspects if not used & {s.name, *s.includes})
            group = self._usable(suspects)
        if not cures:
            return SearchResult(Result.NO_FLAG_HELPS)
        cures.sort(key=lambda cure: (any(suspect.last_resort for suspect in cure), len(cure)))
        return SearchResult(Result.FOUND, tuple(cures))

    def _groups(self, suspects: Suspects) -> Iterator[Suspects]:
        """The groups of changes that must all fail before it is said that none of them helps."""
        half = (len(suspects) + 1) // 2
        yield suspects[:half]
        if len(suspects) == half + 1:
            # Trying the last suspect alone saves a passing launch, which is the slowest kind.
            yield suspects[half:]
        yield (usable := self._usable(suspects))
        # A change that does harm of its own would have hidden a cure among the others.
        yield tuple(suspect for suspect in usable if not suspect.may_harm)
        yield from ((s,) for s in suspects if s.may_harm or s not in usable)

    def _usable(self, group: Suspects) -> Suspects:
        """The group without the changes that keep its launch from getting a verdict."""
        while self._verdict(group) is LaunchVerdict.NONE:
            culprit = self._first_without_verdict(group)
            group = tuple(suspect for suspect in group if suspect != culprit)
        return group

    def _first_without_verdict(self, group: Suspects) -> SuspectSetting:
        def breaks(size: int) -> bool:
            return self._verdict(group[:size]) is LaunchVerdict.NONE

        return group[bisect_left(range(len(group)), True, lo=1, key=breaks) - 1]

    def _narrow(self, group: Suspects) -> Suspects:
        """The fewest changes of a passing group that still pass.

        Halving finds the shortest start of the group that cures, whose last change is needed. If
        that change is not enough alone, its partner is sought in the same way among the earlier.
        """
        needed: Suspects = ()
        while not self._passes(needed):
            last = self._shortest_cure(group, needed) - 1
            group, needed = group[:last], (group[last], *needed)
        for suspect in needed:
            if self._passes(fewer := tuple(other for other in needed if other != suspect)):
                needed = fewer
        return needed

    def _shortest_cure(self, group: Suspects, needed: Suspects) -> int:
        return bisect_left(
            range(len(group)), True, 1, key=lambda n: self._passes(group[:n] + needed)
        )

    def _passes(self, group: Suspects) -> bool:
        return self._verdict(group) is LaunchVerdict.PASSES

    def _verdict(self, group: Suspects) -> LaunchVerdict:
        return self._ask(step_for(group))

    def _ask(self, step: SearchStep) -> LaunchVerdict:
        if step not in self._verdicts:
            raise _NotLaunched(step)
        return self._verdicts[step]
