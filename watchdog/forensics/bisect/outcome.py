"""What a finished search has shown, and what it has not."""

from collections.abc import Sequence
from dataclasses import dataclass

from .command_line import shown
from .job import Bisection
from .methods import Method
from .progress import SavedProgress
from .search import Result, SearchResult
from .standard import LaunchVerdict, Standard
from .suspects import SuspectSetting, changed_command


def standard_of(job: Bisection, progress: SavedProgress, method: Method) -> Standard:
    return Standard(progress.attempts[method], job.least_trials(method), job.most_trials(method))


@dataclass(frozen=True, slots=True)
class BisectOutcome:
    job: Bisection
    progress: SavedProgress
    conclusion: SearchResult
    suspects: Sequence[SuspectSetting] = ()
    out_of_reach: Sequence[str] = ()

    @property
    def result(self) -> Result:
        """The search's result, or `NOTHING_TESTED` if no test really ran."""
        result = self.conclusion.result
        if result is Result.NO_FLAG_HELPS and not self.tested:
            return Result.NOTHING_TESTED
        if result is Result.NOT_REPRODUCED and not any(
            count.total for count in self.progress.attempts.values()
        ):
            return Result.NOTHING_TESTED
        return result

    @property
    def tested(self) -> list[str]:
        """The suspects whose change took effect in a launch that got a verdict."""
        judged = [each for each in self.progress.launches if each.verdict is not LaunchVerdict.NONE]
        names = {name for each in judged for name in each.step.changes if name not in each.ignored}
        return [suspect.name for suspect in self.suspects if suspect.name in names]

    @property
    def untested(self) -> dict[str, str]:
        """The suspects that the search could not judge, with the reason for each."""
        reasons = dict.fromkeys(self.out_of_reach, "a script or a --config file sets it")
        tested = self.tested
        for launch in self.progress.launches:
            for name in sorted(launch.step.changes.difference(tested)):
                ignored = name in launch.ignored
                reasons[name] = "the engine ignored it" if ignored else "its launch got no verdict"
        return reasons

    @property
    def working_lines(self) -> list[str]:
        """For each cure, the command that was launched and passed. Keys are hidden."""
        return [shown(changed_command(self.job.command, cure)) for cure in self.conclusion.cures]
