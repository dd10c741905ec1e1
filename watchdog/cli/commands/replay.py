"""`replay`: send a captured request, or a built-in workload, under chosen conditions."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ...common.errors import UserError
from ...forensics.prompts import PromptGone, with_request, wrong_turn
from ...forensics.replay.plan import MAX_REQUESTS, ReplayPlan
from ...forensics.report.document import find
from ...forensics.trials.conditions import MAX_CONCURRENCY, Factor
from ...forensics.trials.workload import MAX_TOKENS, Workload, agent_workload, captured_workload
from ...service.config.sources import load_config
from ...store.reader import Store
from ...store.records import IncidentKind
from ..options import AsJson, ConfigFile, StateDir, option, state_dir_of
from ..output import console, print_json
from ..trial_options import MaxTokens, Timeout, base_url, confirm, engine_access

_CACHE = {"on": [True], "bypass": [False], "off": [False], "both": [True, False]}


def replay(
    identifier: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]",
            help="A capture, a leak spike or a corruption; without one, a built-in agent workload.",
        ),
    ] = None,
    upstream: Annotated[
        str | None, option("URL,...", "By default, the engine that gave the capture.")
    ] = None,
    concurrency: Annotated[str, option("N,...", "Requests at once.")] = "1,80",
    cache: Annotated[
        str | None, option("on|bypass|both", "A fresh cache_salt bypasses it; by default both.")
    ] = None,
    temperature: Annotated[
        str | None, option("T,...", "By default, the request's own and 0.")
    ] = None,
    rank: Annotated[
        str | None, option("N,...|all", "DP ranks to pin the requests to; by default all.")
    ] = None,
    times: Annotated[
        int | None,
        typer.Option(
            "--times",
            "-n",
            min=1,
            max=100_000,
            help="Send this many for each condition, and vary ranks and temperature only if they "
            "are given. By default, requests go where the doubt is.",
        ),
    ] = None,
    max_requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100_000,
            help=f"The most to send; by default {MAX_REQUESTS:,}, or two rounds if that is more.",
        ),
    ] = None,
    max_tokens: MaxTokens = MAX_TOKENS,
    mass_cancel: Annotated[
        bool,
        typer.Option(
            "--mass-cancel",
            help="At the end, drop many streams at once and see if it still answers.",
        ),
    ] = False,
    max_bad: Annotated[
        float,
        typer.Option(
            min=0,
            max=100,
            metavar="PERCENT",
            help="Exit with 1 if a condition's bad rate is higher.",
        ),
    ] = 1.0,
    timeout: Timeout = "5m",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before sending.")] = False,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Send requests again under chosen conditions, and say what the bad ones depend on."""
    from rich.progress import Progress

    from ...forensics.replay import scope
    from ...forensics.replay.result import SweepResult
    from ...forensics.replay.sweep import run_sweep
    from ...forensics.trials.sender import Sender
    from ..replay_output import announce, show

    settings = load_config(config)
    access = engine_access(settings, timeout, state_dir)
    captured, origin = _captured(identifier, state_dir, config) if identifier else (None, None)
    urls = upstream or origin or settings.engines[0].upstream or ""
    given = _given_levels(urls, concurrency, cache, temperature, rank)
    if times and max_requests:
        raise UserError("give --times or --max-requests, not both")

    async def prepare() -> tuple[str, Workload, ReplayPlan]:
        async with Sender(access) as sender:
            first = sender.client(given[Factor.UPSTREAM][0])
            model = await scope.served_model(first) if mass_cancel or not captured else ""
            workload = captured or agent_workload(model, max_tokens)
            plan = await scope.make_plan(sender, workload, given, times, max_requests)
            return model, workload, plan

    async def send(model: str, workload: Workload, plan: ReplayPlan) -> SweepResult:
        async with Sender(access) as sender:
            plan = await scope.with_working_pins(sender, workload, plan)
            with Progress(console=console(stderr=True), transient=True) as bar:
                advance = partial(bar.advance, bar.add_task("Replaying", total=plan.bound))
                cancel_model = model if mass_cancel else None
                return await run_sweep(sender, workload, plan, advance, cancel_model)

    model, workload, plan = asyncio.run(prepare())
    announce(plan, workload, mass_cancel=mass_cancel)
    confirm(yes)
    result = asyncio.run(send(model, workload, plan))
    if as_json:
        print_json(result.to_json(max_bad / 100))
    else:
        show(result)
    raise typer.Exit(0 if result.passed(max_bad / 100) else 1)


def _captured(
    identifier: str, state_dir: Path | None, config: Path | None
) -> tuple[Workload | None, str | None]:
    with Store.open(state_dir_of(state_dir, config)) as store:
        incident, capture = find(store, identifier)
        if incident and incident.kind is IncidentKind.CORRUPTION:
            epoch = store.epoch_at(incident.engine)
            if epoch and epoch.arguments.get("disaggregation_mode") == "prefill":
                epoch = next(map(store.epoch_at, store.routers_before(incident.engine)), None)
            return wrong_turn(store, incident), epoch.upstream if epoch else None
        if capture is None:
            raise UserError(
                f"{identifier} has no captured request; without an id, a built-in workload is sent"
            )
        try:
            capture = with_request(store, incident, capture)
        except PromptGone as error:
            raise UserError(f"{error}. Without an id, a built-in workload is sent") from None
        epoch = store.epoch_at(capture.response.engine)
    return captured_workload(capture), epoch.upstream if epoch else None


def _given_levels(
    urls: str, concurrency: str, cache: str | None, temperature: str | None, rank: str | None
) -> dict[Factor, list[Any]]:
    given: dict[Factor, list[Any]] = {
        Factor.UPSTREAM: [base_url(url, "--upstream") for url in _parts(urls)],
        Factor.CONCURRENCY: _numbers(concurrency, "--concurrency", int, 1, MAX_CONCURRENCY),
    }
    if not given[Factor.UPSTREAM]:
        raise UserError("give --upstream, or the id of a capture")
    if cache:
        if cache.lower() not in _CACHE:
            raise UserError("--cache is on, bypass or both")
        given[Factor.CACHE] = _CACHE[cache.lower()]
    if temperature:
        given[Factor.TEMPERATURE] = _numbers(temperature, "--temperature", float, 0, 100)
    if rank:
        every_rank = rank.strip().lower() == "all"
        given[Factor.RANK] = [] if every_rank else _numbers(rank, "--rank", int, 0, 1023)
    return given


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _numbers(text: str, flag: str, kind: type[float], low: int, high: int) -> list[float]:
    def read(part: str) -> float:
        with suppress(ValueError):
            if low <= (number := kind(part)) <= high:
                return number
        raise UserError(f"{flag}: {part!r} is not a number from {low} to {high}")

    return [read(part) for part in _parts(text)]
