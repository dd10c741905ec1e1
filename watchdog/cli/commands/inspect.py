"""`inspect`: judge saved traffic."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from ...common.errors import UserError
from ...forensics.report.markdown import visible_line
from ...inspection.judge.judgement import Judgement
from ...inspection.judge.saved import MAX_SAVED, decoded, read_saved
from ...service.config.sources import load_config
from ...wire.decoding import Unreadable
from ...wire.request import ApiRequest
from ...wire.routes import ApiFormat
from ..options import AsJson, ConfigFile, option
from ..output import print_json, say, word


def inspect(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...",
            help="JSON, JSONL, a dump of events, or plain text; without any, stdin.",
        ),
    ] = None,
    request: Annotated[
        Path | None, option("FILE", "The request's JSON, for its tools and messages.")
    ] = None,
    text: Annotated[
        bool, typer.Option("--text", help="Read each file as one answer's plain text.")
    ] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Judge saved responses. Exits with 1 on a finding, and with 2 if something cannot be read."""
    from ...api import judge_saved

    settings, asked = load_config(config), read_request(request) if request else None
    results: list[dict[str, Any]] = []
    problems: list[str] = []
    for path in files or [Path("-")]:
        name = "stdin" if str(path) == "-" else str(path)
        try:
            for saved in read_saved(read_file(path), name, as_text=text):
                if isinstance(saved, UserError):
                    problems.append(str(saved))
                    continue
                judgement = judge_saved(saved, asked, settings.inspection, settings.repair.parser)
                results.append(_result(name, saved.line, judgement))
                if judgement.verdict is None:
                    reason = str(judgement.skipped).replace("_", " ")
                    problems.append(f"{name}:{saved.line}: not inspected: {reason}")
                elif not as_json:
                    _show(f"{name}:{saved.line}", judgement)
        except UserError as error:
            problems.append(str(error))
    if as_json:
        print_json({"responses": results, "errors": problems})
    for problem in problems:
        typer.echo(f"sglang-watchdog: {problem}", err=True)
    raise typer.Exit(2 if problems else int(any(result["findings"] for result in results)))


def read_file(path: Path) -> bytes:
    is_stdin = str(path) == "-"
    try:
        with open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as file:
            data = file.read(MAX_SAVED + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_SAVED:
        raise UserError(f"{path} is larger than {MAX_SAVED >> 20} MiB; split it")
    return data


def read_request(path: Path) -> bytes:
    body = decoded(read_file(path), str(path)).encode()
    try:
        ApiRequest(ApiFormat.CHAT, body)
    except Unreadable as error:
        raise UserError(f"{path}: not a request: {error}") from None
    return body


def _result(name: str, line: int, judgement: Judgement) -> dict[str, Any]:
    findings = [
        {
            "verdict": finding.verdict,
            "cause": finding.cause,
            "choice": choice.index,
            "field": finding.place,
            "offset": finding.offset,
            "excerpt": finding.excerpt.text,
            "mark": finding.excerpt.mark,
            "detail": finding.detail,
            "advice": finding.advice,
            "doubtful": finding.doubtful,
        }
        for choice in judgement.choices
        for finding in choice.report.findings
    ]
    return {
        "file": name,
        "line": line,
        "verdict": judgement.verdict,
        "not_inspected": judgement.skipped,
        "findings": findings,
        "history_leaked": any(choice.report.history_leaked for choice in judgement.choices),
        "repairable": judgement.repairable,
    }


def _show(where: str, judgement: Judgement) -> None:
    say(f"{where}: ", word(str(judgement.verdict)))
    for finding in judgement.findings:
        detail = f" ({finding.detail})" if finding.detail else ""
        doubt = ", doubtful" if finding.doubtful else ""
        say(f"  {finding.cause} in {finding.place} at {finding.offset}{detail}{doubt}")
        excerpt, mark = finding.excerpt
        if excerpt:
            say("    ", excerpt[:mark], Text("▶" + visible_line(excerpt[mark:]), "red"))
        say(f"    {finding.advice}")
    if any(choice.report.history_leaked for choice in judgement.choices):
        say("  The request's own history holds leaked markup, which the model tends to imitate.")
