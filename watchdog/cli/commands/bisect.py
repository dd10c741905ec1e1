"""`bisect`: launch the engine with flags changed, until the one that a failure needs is known."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from ...checks.cache.reads import TIERS, Source
from ...common.durations import describe_duration
from ...common.errors import UserError
from ...engine.command import option as engine_option
from ...forensics.bisect.methods import Method, methods_for
from ...forensics.prompts import PromptGone, with_request, wrong_turn
from ...forensics.report.document import find
from ...forensics.report.markdown import visible_line
from ...forensics.trials.conditions import MAX_CONCURRENCY
from ...forensics.trials.workload import MAX_TOKENS, Workload, captured_workload
from ...service.config.sources import load_config
from ...store.reader import Store
from ...store.records import IncidentKind
from ..options import AsJson, ConfigFile, StateDir, option, seconds, state_dir_of
from ..output import print_json, say
from ..trial_options import MaxTokens, Timeout, base_url, confirm, engine_access

if TYPE_CHECKING:
    from ...forensics.bisect.launch import Process
    from ...forensics.bisect.outcome import BisectOutcome

_COMMAND = "engine_command"
_USAGE = "bisect needs the engine's command: bisect [ID] -- python -m sglang.launch_server ..."


class WithEngineCommand(TyperCommand):
    """Sets aside the words after `--`. The parser would take the first of them for the id."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" not in args and "--help" not in args:
            raise UserError(_USAGE)
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def bisect(
    context: typer.Context,
    identifier: Annotated[
        str | None, typer.Argument(metavar="ID", help="A capture or an incident to reproduce.")
    ] = None,
    reproduce: Annotated[
        list[Method] | None,
        option("HOW", f"{', '.join(Method)}. By default, what suits the id. May be repeated."),
    ] = None,
    suspect: Annotated[
        list[str] | None,
        option("CHANGE", "Also try this: '--page-size 1' or 'NAME=VALUE'. May be repeated."),
    ] = None,
    without: Annotated[
        list[str] | None, option("FLAG", "Also try the command without this. May be repeated.")
    ] = None,
    plan: Annotated[bool, typer.Option("--plan", help="Print the plan, and stop.")] = False,
    concurrency: Annotated[
        int, typer.Option(min=1, max=MAX_CONCURRENCY, help="Requests at once.")
    ] = 80,
    trials: Annotated[
        int | None,
        typer.Option(
            min=3,
            max=1_000_000,
            help="The most on one launch; by default 300 reads, 600 requests or 30 mass cancels.",
        ),
    ] = None,
    max_tokens: MaxTokens = MAX_TOKENS,
    router: Annotated[
        str | None, option("URL", "For a prefill or decode server: the router to send through.")
    ] = None,
    timeout: Timeout = "5m",
    start_timeout: Annotated[str, option("DURATION", "For each launch to serve.")] = "30m",
    folder: Annotated[
        Path | None, option("DIR", "For the progress and the report; by default ./bisect-HASH.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume; start again.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before launching.")] = False,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Find the engine flag that a failure depends on. It needs a host without traffic."""
    from ...forensics.bisect import report, wording
    from ...forensics.bisect.job import Bisection
    from ...forensics.bisect.launch import require_free_port
    from ...forensics.bisect.progress import Folder, SavedProgress
    from ...forensics.bisect.runner import Runner
    from ...forensics.bisect.search import Result
    from ...forensics.bisect.suspects import named_suspects

    if not (command := context.meta[_COMMAND]):
        raise UserError(_USAGE)
    access = engine_access(load_config(config), timeout, state_dir)
    needed = Method.CAPTURE in (reproduce or ())
    kind, capture, tiers = (
        _look_up(identifier, state_dir, config, needed) if identifier else (None, None, ())
    )
    if needed and capture is None:
        raise UserError("--reproduce capture needs the id of a capture that holds its request")
    job = Bisection(
        command=command,
        methods=tuple(dict.fromkeys(reproduce or methods_for(kind, has_request=bool(capture)))),
        named=tuple(named_suspects(command, suspect or (), without or ())),
        capture=capture,
        tiers=tiers,
        router=base_url(router, "--router") if router else None,
        access=replace(access, api_key=engine_option(command, "--api-key") or access.api_key),
        concurrency=concurrency,
        max_tokens=max_tokens,
        trials=trials,
        start_timeout=seconds(start_timeout, "--start-timeout"),
    )
    kept = Folder(folder or Path(f"bisect-{job.fingerprint}"))
    progress = SavedProgress(fingerprint=job.fingerprint) if fresh else kept.load(job.fingerprint)
    for line in wording.plan(job, progress):
        (say if plan else _tell)(line)
    if plan:
        return
    confirm(yes)
    # Only now, so that a watchdog which held the request, and its engine, can be stopped meanwhile.
    require_free_port(job.url)
    with kept.locked():
        outcome = asyncio.run(_until_signal(Runner(job, progress, kept, _engine, _tell).run()))
        if isinstance(outcome, signal.Signals):
            _tell(f"Stopped by {outcome.name}, and the engine is ended. The same command resumes.")
            raise typer.Exit(128 + outcome)
        file = kept.finish(report.to_markdown(outcome))
    if as_json:
        print_json(report.to_json(outcome) | {"report": str(file)})
    else:
        _show(outcome, file)
    raise typer.Exit(0 if outcome.result is Result.FOUND else 1)


def _show(outcome: "BisectOutcome", report: Path) -> None:
    from ...forensics.bisect import wording

    launches, took = 1 + len(outcome.progress.launches), describe_duration(outcome.progress.seconds)
    for line in ["", *wording.conclusion(outcome)]:
        say(line)
    say(f"That took {launches} launch{'es' if launches > 1 else ''} and {took}. Report: {report}")
    if outcome.working_lines:
        say(wording.line_heading(outcome))
        say(outcome.working_lines[0])


def _tell(line: str) -> None:
    """Report progress. A terminal that has closed must not keep the engine from being ended."""
    with contextlib.suppress(OSError):
        typer.echo(visible_line(line), err=True)


def _look_up(
    identifier: str, state_dir: Path | None, config: Path | None, needs_request: bool
) -> tuple[IncidentKind, Workload | None, tuple[Source, ...]]:
    """The kind of failure, a request that showed it, and the cache tiers that it came from."""
    with Store.open(state_dir_of(state_dir, config)) as store:
        incident, capture = find(store, identifier)
        is_corruption = incident is not None and incident.kind is IncidentKind.CORRUPTION
        workload = wrong_turn(store, incident) if incident and is_corruption else None
        named = str(incident.figures.get("tiers", "")).split(",") if incident else []
        try:
            if capture:
                workload = captured_workload(with_request(store, incident, capture))
        except PromptGone as error:
            if needs_request:
                raise
            _tell(f"Other requests are sent, since {error}.")
    return (
        incident.kind if incident else IncidentKind.LEAK_SPIKE,
        workload,
        tuple(t for t in TIERS if t in named),
    )


def _engine(command: Sequence[str], on_output: Callable[[bytes], None]) -> "Process":
    from ...recovery.child.process import Child

    # The engine's output is not passed on, because SGLang prints its keys at the start.
    return Child(command, on_output, echo=False)


async def _until_signal(
    search: Coroutine[Any, Any, "BisectOutcome"],
) -> "BisectOutcome | signal.Signals":
    """Run the search. A signal cancels it once, and it then ends its engine before it returns."""
    from ...recovery.errors import RestartError

    task = asyncio.create_task(search)
    received: list[signal.Signals] = []

    def stop(number: signal.Signals) -> None:
        if not received:
            task.cancel()
        received.append(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # `nohup` ignores SIGHUP so that a long search outlives its terminal.
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        return await task
    except asyncio.CancelledError:
        return received[0]
    except RestartError as error:
        raise UserError(str(error)) from None
