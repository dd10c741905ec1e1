"""The record of a finished search, as Markdown for a bug report and as JSON."""

from typing import Any

from ...common.durations import describe_duration
from ..report.markdown import code, fence, plain, section, table
from . import wording
from .command_line import shown
from .methods import TRAITS
from .outcome import BisectOutcome, standard_of
from .standard import LaunchVerdict


def to_markdown(outcome: BisectOutcome) -> str:
    job, progress = outcome.job, outcome.progress
    headline, *rest = wording.conclusion(outcome)
    blocks = [f"# {plain(headline)}", *map(plain, rest)]
    if lines := outcome.working_lines:
        blocks += [plain(wording.line_heading(outcome)), fence(lines[0], "sh")]
    version = f"The engine's version is {code(progress.version or 'unknown')}."
    blocks.append(section("The command as given", fence(shown(job.command), "sh"), version))
    if method := progress.method:
        title, unit, *_ = TRAITS[method]
        standard = standard_of(job, progress, method).describe(unit)
        rows = [
            (str(number), plain(row["changes"]), row["verdict"].word, plain(row["evidence"]), took)
            for number, row in enumerate(_launches(outcome), 1)
            for took in [describe_duration(row["seconds"])]
        ]
        launches = table(("Launch", "Changes", "Verdict", "Evidence", "Time"), rows)
        blocks.append(
            section("Launches", plain(f"Each was tried with {title}. {standard}"), launches)
        )
    footer = "Written by sglang-watchdog bisect. It holds no key, prompt or answer."
    return "\n\n".join([*blocks, "---", footer]) + "\n"


def to_json(outcome: BisectOutcome) -> dict[str, Any]:
    cures = zip(outcome.conclusion.cures, outcome.working_lines, strict=True)
    return {
        "result": outcome.result,
        "sentences": wording.conclusion(outcome),
        "method": outcome.progress.method,
        "cures": [{"suspects": [s.name for s in cure], "command": line} for cure, line in cures],
        "untested": outcome.untested,
        "launches": _launches(outcome),
    }


def _launches(outcome: BisectOutcome) -> list[dict[str, Any]]:
    progress = outcome.progress
    method = progress.method or outcome.job.methods[-1]
    first = progress.attempts[method]
    verdict = LaunchVerdict.FAILS if first.reproduces else LaunchVerdict.NONE
    rows = [("none", verdict, wording.count(first, method), progress.first_seconds)]
    for launch in progress.launches:
        changes = wording.step(launch.step, outcome.suspects)
        rows.append((changes, launch.verdict, wording.evidence(launch, method), launch.seconds))
    names = ("changes", "verdict", "evidence", "seconds")
    return [dict(zip(names, row, strict=True)) for row in rows]
