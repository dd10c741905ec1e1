"""Runs a search: launches what it asks for, judges each launch, and saves the progress."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence

from ...common.durations import describe_duration
from ...common.errors import UserError
from . import wording
from .job import Bisection
from .launch import DidNotStart, Engine, MakeProcess, launched
from .methods import TRAITS, Method
from .outcome import BisectOutcome, standard_of
from .progress import Folder, SavedProgress, TriedLaunch
from .search import Result, SearchResult, SearchStep, next_step
from .standard import FAILS_AT, MEASURED_AT, LaunchVerdict, TrialOutcome
from .suspects import SuspectSetting, changed_command, reported_features, unchanged
from .trials import NEVER, Trials

_NEWS_EVERY = 30.0


class Runner:
    def __init__(
        self,
        job: Bisection,
        progress: SavedProgress,
        folder: Folder,
        make_process: MakeProcess,
        say: Callable[[str], None],
    ) -> None:
        self._job, self._progress, self._folder = job, progress, folder
        self._make_process, self._say = make_process, say
        self._news: Callable[[], str] = str

    async def run(self) -> BisectOutcome:
        job, progress = self._job, self._progress
        if progress.method is None and progress.attempts.keys() != set(job.methods):
            await self._reproduce()
        if (method := progress.method) is None:
            return BisectOutcome(job, progress, SearchResult(Result.NOT_REPRODUCED))
        suspects, stuck = job.suspects(progress.features, method)
        for line in wording.search_plan(job, progress, method, suspects, stuck):
            self._say(line)
        while True:
            step = next_step(suspects, {each.step: each.verdict for each in progress.launches})
            if isinstance(step, SearchResult):
                return BisectOutcome(job, progress, step, suspects, stuck)
            await self._try(step, suspects, method)

    async def _reproduce(self) -> None:
        """Try each method on the unchanged command, until one of them shows a failure."""
        job, progress = self._job, self._progress
        began = time.monotonic() - progress.first_seconds
        self._say("Launch 1: the command as it is")
        try:
            async with self._engine(job.command) as engine:
                progress.version = engine.version
                progress.features = reported_features(engine.arguments)
                for method in job.methods:
                    if method in progress.attempts:
                        continue
                    trials, most = Trials(job, engine, method), job.most_trials(method)
                    self._announce(trials, method, most)
                    progress.attempts[method] = count = await trials.run(most, MEASURED_AT)
                    progress.first_seconds = time.monotonic() - began
                    self._folder.save(progress)
                    self._say(f"  {wording.count(count, method)}")
                    if count.reproduces:
                        break
        except DidNotStart as error:
            log = self._folder.write("launch-1.log", error.log)
            raise UserError(f"the engine did not start: {error}; see {log}") from None
        progress.first_seconds = time.monotonic() - began

    async def _try(
        self, step: SearchStep, suspects: Sequence[SuspectSetting], method: Method
    ) -> None:
        job, progress, began = self._job, self._progress, time.monotonic()
        changed = [suspect for suspect in suspects if suspect.name in step.changes]
        number, standard = len(progress.launches) + 2, standard_of(job, progress, method)
        self._say(f"Launch {number}: {wording.step(step, suspects)}")
        count, ignored = TrialOutcome(), []
        try:
            async with self._engine(changed_command(job.command, changed)) as engine:
                ignored = unchanged(changed, progress.features, reported_features(engine.arguments))
                trials = Trials(job, engine, method)
                while (verdict := standard.verdict(count)) is None:
                    total = standard.trials(standard.counted(count))
                    self._announce(trials, method, total)
                    count = await trials.run(total, NEVER if standard.seeks_stop else FAILS_AT)
        except DidNotStart as error:
            log = self._folder.write(f"launch-{number}.log", error.log)
            verdict, count = LaunchVerdict.NONE, TrialOutcome(problem=f"{error}; see {log.name}")
        seconds = time.monotonic() - began
        launch = TriedLaunch(
            step=step, verdict=verdict, count=count, seconds=seconds, ignored=ignored
        )
        progress.launches.append(launch)
        self._folder.save(progress)
        took = describe_duration(seconds)
        self._say(
            f"  {verdict.word.capitalize()}, after {took}: {wording.evidence(launch, method)}"
        )

    def _announce(self, trials: Trials, method: Method, total: int) -> None:
        title, unit, *_ = TRAITS[method]
        self._say(f"  Trying {title}, up to {total:,} {unit}")
        self._news = lambda: wording.count(trials.outcome(), method) or f"no {unit} yet"

    @contextlib.asynccontextmanager
    async def _engine(self, command: Sequence[str]) -> AsyncIterator[Engine]:
        job, self._news = self._job, lambda: "the engine is starting"
        reporter = asyncio.create_task(self._report_news())
        try:
            async with launched(job, command, self._make_process) as engine:
                yield engine
                reporter.cancel()
        finally:
            reporter.cancel()

    async def _report_news(self) -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(_NEWS_EVERY)
            self._say(f"    {describe_duration(time.monotonic() - began)}: {self._news()}")
