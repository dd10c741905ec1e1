"""The sentences in which a search tells its plan, its launches and its result."""

from collections.abc import Iterator, Sequence

from ...common.durations import describe_duration
from ..phrases import capitalized, listed
from .command_line import HIDDEN, Edit, shown
from .job import Bisection
from .methods import TRAITS, Method
from .outcome import BisectOutcome, standard_of
from .progress import SavedProgress, TriedLaunch
from .search import Result, SearchStep, Suspects, step_for, usual_launches
from .standard import FAILS_AT, LaunchVerdict, TrialOutcome
from .suspects import SuspectSetting, expected_features


def plan(job: Bisection, progress: SavedProgress) -> Iterator[str]:
    """What can be said before the first launch."""
    suspects, _ = job.suspects(expected_features(job.command), *job.methods)
    yield f"Plan for: {shown(job.command)}"
    yield (
        f"1. Launch it at {job.url}, and try these until one shows a failure"
        f"{f', through {job.router}' if job.router else ''}:"
    )
    for method in job.methods:
        title, unit, *_ = TRAITS[method]
        title = job.capture.description if job.capture and method is Method.CAPTURE else title
        load = "" if method is Method.PROBES else f", with {job.concurrency} requests at once"
        yield f"     {title}: up to {job.most_trials(method):,} {unit}{load}"
    yield "2. Halve these suspects. The running engine's own settings decide the final list:"
    yield from (f"     {_described(suspect)}" for suspect in suspects)
    yield "3. Switch the cure back to see the failure return, and look for a second cure."
    yield f"If one change cures it, that takes up to {usual_launches(len(suspects))} launches."
    if progress.attempts:
        yield f"Resuming an interrupted search, after launch {1 + len(progress.launches)}."


def search_plan(
    job: Bisection,
    progress: SavedProgress,
    method: Method,
    suspects: Sequence[SuspectSetting],
    stuck: Sequence[str],
) -> Iterator[str]:
    """What can be said once the failure is reproduced."""
    title, unit, *_ = TRAITS[method]
    yield f"Reproduced with {title}. {standard_of(job, progress, method).describe(unit)}"
    yield f"Suspects: {', '.join(suspect.name for suspect in suspects) or 'none'}."
    if stuck:
        yield f"Out of reach, since the command does not hold the flag: {', '.join(stuck)}."
    most = usual_launches(len(suspects))
    if (left := most - 1 - len(progress.launches)) > 0:
        took = describe_duration(progress.first_seconds)
        yield f"If one change cures it, launches left: up to {left}. The first took {took}."


def step(launch: SearchStep, suspects: Sequence[SuspectSetting]) -> str:
    if launch.switches_back:
        return "the command as it was, to see the failure return"
    return _changes([suspect for suspect in suspects if suspect.name in launch.changes])


def count(seen: TrialOutcome, method: Method) -> str:
    unit = TRAITS[method].unit
    parts = []
    if seen.total and (seen.bad or not seen.stopped):
        parts.append(f"{seen.bad:,} of {seen.total:,} {unit} failed")
    if seen.stopped:
        unit = unit.removesuffix("s") if seen.total == 1 else unit
        parts.append(f"the engine stopped answering after {seen.total:,} {unit}")
    return "; ".join(filter(None, [*parts, seen.problem]))


def evidence(launch: TriedLaunch, method: Method) -> str:
    text = count(launch.count, method)
    if launch.ignored:
        text += f"; the engine ignored the change to {listed(launch.ignored)}"
    return text


def conclusion(outcome: BisectOutcome) -> list[str]:
    """The result in sentences. The first is the headline."""
    progress = outcome.progress
    if (method := progress.method) is None:
        return _not_reproduced(outcome)
    before = count(progress.attempts[method], method)
    if outcome.conclusion.cures:
        lines = _cured(outcome, method, before)
    elif outcome.result is Result.NO_FLAG_HELPS:
        lines = [
            f"No flag helps. It failed with changes to {listed(outcome.tested)}.",
            "Suspect the model, the request, the release or the hardware, or name further flags "
            "with --suspect and --without.",
        ]
    else:
        lines = [f"The failure is reproduced ({before}), but no suspect could be tested."]
    return lines + [f"Not tested: {name}, as {why}." for name, why in outcome.untested.items()]


def line_heading(outcome: BisectOutcome) -> str:
    found = outcome.result is Result.FOUND
    heading = "The launch line that works" if found else "The launch line that passed"
    hidden = "***" in outcome.working_lines[0]
    return heading + (f" (put your keys in place of {HIDDEN}):" if hidden else ":")


def _not_reproduced(outcome: BisectOutcome) -> list[str]:
    attempts = outcome.progress.attempts
    ran = outcome.result is Result.NOT_REPRODUCED
    lines = [
        "Could not reproduce the failure." if ran else "Nothing could be tried on this engine."
    ]
    lines += [f"With {TRAITS[how].title}: {count(seen, how)}." for how, seen in attempts.items()]
    if any(seen.bad for seen in attempts.values()):
        lines.append(f"A search needs {FAILS_AT} failures. Give more --trials.")
    elif ran:
        lines.append("It may need more --trials, a higher --concurrency, or the id of a capture.")
    return lines


def _cured(outcome: BisectOutcome, method: Method, before: str) -> list[str]:
    best, *others = cures = outcome.conclusion.cures
    launches = {launch.step: launch for launch in outcome.progress.launches}
    after = evidence(launches[step_for(best)], method)
    back = evidence(launches[SearchStep(switches_back=True)], method)
    figures = f"As given, {before}. {capitalized(_changes(best))}, {after}. Switched back, {back}."
    if outcome.result is Result.UNCONFIRMED:
        return [
            f"Not confirmed: a launch {_changes(best)} passed, but switching back did not "
            "bring the failure back.",
            figures,
            "The failure may come and go by itself. Run the search again.",
        ]
    if others:
        lines = [
            f"The failure needs {listed(_names(cure) for cure in cures)} together, so a change "
            "to any one of them cures it.",
            figures,
            *(f"It also passes {_changes(cure)}." for cure in others),
        ]
    else:
        lines = [f"The failure depends on {_names(best)}.", figures]
    if len(best) > 1:
        fewer = [launches[step_for([s for s in best if s != each])] for each in best]
        needed = all(launch.verdict is LaunchVerdict.FAILS for launch in fewer)
        lines.append(
            "Each of these changes is needed: it fails when any one is switched back."
            if needed
            else "Not every change may be part of the cure: a launch with fewer got no verdict."
        )
    return lines


def _described(suspect: SuspectSetting) -> str:
    return f"{suspect.name}: {suspect.edit.describe()}" if suspect.feature else suspect.name


def _names(cure: Suspects) -> str:
    return listed(s.name if s.feature else f"what changes {s.name}" for s in cure)


def _changes(suspects: Sequence[SuspectSetting]) -> str:
    edits = [suspect.edit for suspect in suspects]
    return Edit(
        tuple(dict.fromkeys(flag for edit in edits for flag in edit.remove)),
        tuple(word for edit in edits for word in edit.add),
        tuple(variable for edit in edits for variable in edit.variables),
    ).describe()
