"""How many trials a launch needs in order to pass, given how often the first one failed."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from enum import StrEnum

from ...common.rate import Rate, percent

RISK = 0.01
"""The chance that a launch which still has the fault passes."""
FAILS_AT = 3
"""A launch fails at this many bad answers. Fewer may be slips that a healthy engine makes too."""
MEASURED_AT = 10
"""Bad answers after which the first launch's rate is known well enough."""
_TRIALS_FOR_EACH_SLIP = 100


class LaunchVerdict(StrEnum):
    FAILS = "fails"
    PASSES = "sound"
    NONE = "no verdict"

    @property
    def word(self) -> str:
        """For text. The values are those of `--json` and of saved progress."""
        return "passes" if self is LaunchVerdict.PASSES else self.value


class TrialOutcome(Rate, frozen=True):
    """How many of the trials on one launch have failed, and how they ended."""

    stopped: bool = False
    """The engine hung or exited in the last of them."""
    problem: str = ""
    """Why the trials could not go on."""

    @property
    def reproduces(self) -> bool:
        return self.stopped or self.bad >= FAILS_AT


@dataclass(frozen=True, slots=True)
class Standard:
    """The test for later launches. Only the kind of failure that the first one had counts."""

    first: TrialOutcome
    least: int
    most: int

    @property
    def seeks_stop(self) -> bool:
        """Whether the failure is a hang or an exit, rather than bad answers."""
        return self.first.bad < FAILS_AT

    @property
    def rate(self) -> Rate:
        return Rate(1 if self.seeks_stop else self.first.bad, max(1, self.first.total))

    def trials(self, bad: int = 0) -> int:
        """How many trials to run in all, once `bad` of them have failed."""
        return min(self.most, max(self._enough(bad), self.least))

    def verdict(self, count: TrialOutcome) -> LaunchVerdict | None:
        """None if more trials are needed."""
        bad = self.counted(count)
        if count.stopped if self.seeks_stop else bad >= FAILS_AT:
            return LaunchVerdict.FAILS
        if count.stopped or count.problem:
            return LaunchVerdict.NONE
        if count.total < self.trials(bad):
            return None
        # The limit may have cut the trials short. Bad answers then cannot be taken for slips.
        return (
            LaunchVerdict.FAILS if bad and count.total < self._enough(bad) else LaunchVerdict.PASSES
        )

    def counted(self, count: TrialOutcome) -> int:
        return 0 if self.seeks_stop else count.bad

    def describe(self, unit: str) -> str:
        trials, low = self.trials(), self.rate.interval[0]
        text = f"A launch passes after {trials:,} {unit} without a failure. "
        if trials >= self._enough(0):
            return text + (
                f"A fault that strikes {percent(low)} of them, the low end of the first launch's "
                f"95% interval, gets through in under {percent(RISK)} of launches."
            )
        return text + (
            f"A fault that strikes {percent(1 - RISK ** (1 / trials))} of them gets through in "
            f"{percent(RISK)} of launches. This one may be rarer; to be sure of it, give "
            f"--trials {self._enough(0)}."
        )

    def _enough(self, bad: int) -> int:
        """The trials after which only `bad` failures rule the fault out, at `RISK`."""
        low = self.rate.interval[0]

        def unlikely(trials: int) -> bool:
            terms = (
                math.comb(trials, n) * low**n * (1 - low) ** (trials - n) for n in range(bad + 1)
            )
            # A launch can pass with each number of slips below FAILS_AT, so they share the risk.
            return sum(terms) <= RISK / FAILS_AT

        # A fault may need a warm or a full cache, so no launch gets fewer trials than the first.
        least = max(self.first.total, bad * _TRIALS_FOR_EACH_SLIP)
        return bisect_left(range(10**9), True, lo=least, key=unlikely)
