"""`replay`: send a captured request, or a built-in workload, under chosen conditions."""

import asyncio
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from ...common.errors import UserError
from ...forensics.prompts import PromptGone, with_request
from ...forensics.replay.plan import MAX_REQUESTS, ReplayPlan, full_round
from ...forensics.report.document import find
from ...forensics.trials.conditions import (
    MAX_CONCURRENCY,
    MAX_CONDITIONS,
    Condition,
    Factor,
    every_combination,
    levels_of,
)
from ...forensics.trials.workload import Workload, agent_workload, captured_workload
from ...store.reader import Store
from ..options import AsJson, ConfigFile, StateDir, option, seconds, state_dir_of
from ..output import console, print_json

if TYPE_CHECKING:
    from ...forensics.trials.sender import Sender

T = TypeVar("T")
_CACHE = {"on": [True], "bypass": [False], "off": [False], "both": [True, False]}


def replay(
    identifier: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]",
            help="A capture or a leak spike; without one, a built-in agent workload.",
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
    max_tokens: Annotated[int, typer.Option(min=1, help="For the built-in workload.")] = 512,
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
    timeout: Annotated[str, option("DURATION", "For each request.")] = "5m",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before sending.")] = False,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Send requests again under chosen conditions, and say what the bad ones depend on."""
    from rich.progress import Progress

    from ...forensics.replay import scope
    from ...forensics.replay.sweep import run_sweep
    from ...forensics.trials.sender import Sender
    from ...service.config.proofs import stored_proofs
    from ...service.config.sources import load_config
    from ..replay_output import announce, show

    settings, limit = load_config(config), seconds(timeout, "--timeout")
    own = settings.engines[0]
    key = own.api_key.get_secret_value() if own.api_key else None
    workload, origin = _captured(identifier, state_dir, config) if identifier else (None, None)
    urls = _levels(upstream or origin or own.upstream, "--upstream", _origin)
    if not urls:
        raise UserError("give --upstream, or the id of a capture")
    if (cached := _CACHE.get((cache or "both").lower())) is None:
        raise UserError("--cache is on, bypass or both")
    if times and max_requests:
        raise UserError("give --times or --max-requests, not both")
    every_rank = (rank or "").strip().lower() == "all"
    levels: dict[Factor, list[Any]] = {
        Factor.UPSTREAM: urls,
        Factor.CONCURRENCY: _levels(concurrency, "--concurrency", _within(int, 1, MAX_CONCURRENCY)),
        Factor.CACHE: cached,
        Factor.TEMPERATURE: _levels(temperature, "--temperature", _within(float, 0, 100)),
        Factor.RANK: [] if every_rank else _levels(rank, "--rank", _within(int, 0, 1023)),
    }
    added = frozenset(
        f for f, given in ((Factor.TEMPERATURE, temperature), (Factor.RANK, rank)) if not given
    )
    left_out: dict[Factor, str] = {}
    if workload and workload.path == "/v1/messages":
        if (cache and cached != [True]) or rank:
            raise UserError("/v1/messages takes neither cache_salt nor a rank; give --cache on")
        levels[Factor.CACHE] = [True]
        left_out[Factor.CACHE] = "/v1/messages takes no cache_salt"
    model = asyncio.run(_model(urls[0], key)) if mass_cancel or not workload else ""
    workload = workload or agent_workload(model, max_tokens)
    if Factor.TEMPERATURE in added and times:
        left_out[Factor.TEMPERATURE] = "with --times, it is varied only by --temperature"
    elif Factor.TEMPERATURE in added:
        levels[Factor.TEMPERATURE] = scope.temperatures(workload)
    others = math.prod(len(set(given)) or 1 for f, given in levels.items() if f is not Factor.RANK)
    counts = {url: asyncio.run(scope.count_ranks(url, key)) for url in urls}
    ranks = scope.choose_ranks(counts, levels[Factor.RANK], MAX_CONDITIONS // others)
    if ranks.levels and workload.path == "/v1/messages":
        ranks = scope.Ranks(left_out="/v1/messages takes no rank")
    elif ranks.levels and times and not rank:
        ranks = scope.Ranks(left_out="with --times, it is varied only by --rank, as in --rank all")
    levels[Factor.RANK] = list(ranks.levels)
    if ranks.left_out:
        left_out[Factor.RANK] = ranks.left_out
    conditions = every_combination(Condition(urls[0]), levels)
    bound = max_requests or max(MAX_REQUESTS, 2 * sum(full_round(conditions).values()))
    plan = ReplayPlan(conditions, times, bound, added, left_out)
    announce(plan, workload, mass_cancel=mass_cancel)
    if not yes and sys.stdin.isatty():
        typer.confirm("Go on?", abort=True, err=True)

    make_sender = partial(
        Sender, key, limit, settings.inspection, stored_proofs(settings, state_dir)
    )
    plan = asyncio.run(_with_working_pins(plan, make_sender, workload))
    with Progress(console=console(stderr=True), transient=True) as progress:
        advance = partial(progress.advance, progress.add_task("Replaying", total=plan.bound))
        sweep = run_sweep(make_sender, workload, plan, advance, model if mass_cancel else None)
        result = asyncio.run(sweep)
    if as_json:
        print_json(result.to_json(max_bad / 100))
    else:
        show(result)
    raise typer.Exit(0 if result.passed(max_bad / 100) else 1)


async def _with_working_pins(
    plan: ReplayPlan, make_sender: Callable[[], "Sender"], workload: Workload
) -> ReplayPlan:
    """The plan, without its ranks if a pin does not reach every upstream."""
    from ...forensics.replay.scope import pin_problem

    pinned = (condition for condition in plan.conditions if condition.rank is not None)
    async with make_sender() as sender:
        for url in levels_of(pinned, Factor.UPSTREAM):
            if problem := await pin_problem(sender, workload, url):
                unpinned = list(dict.fromkeys(replace(c, rank=None) for c in plan.conditions))
                left_out = {**plan.left_out, Factor.RANK: problem}
                return replace(plan, conditions=unpinned, left_out=left_out)
    return plan


def _captured(
    identifier: str, state_dir: Path | None, config: Path | None
) -> tuple[Workload, str | None]:
    with Store.open(state_dir_of(state_dir, config)) as store:
        incident, capture = find(store, identifier)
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


async def _model(url: str, key: str | None) -> str:
    from ...engine.client import Answer, EngineClient
    from ...engine.roles import Role
    from ...forensics.identity import identify

    client = EngineClient(url, key)
    try:
        identity = await identify(client, Role.REGULAR)
    finally:
        await client.close()
    if isinstance(identity, Answer):
        if identity.key_refused:
            raise UserError(f"{url} refuses the key; set SGLANG_WATCHDOG_API_KEY")
        raise UserError(f"{url} does not answer")
    if identity.role.is_disaggregated:
        raise UserError(f"{url} is a prefill or decode server; give the router's URL")
    return identity.model or "default"


def _levels(given: str | None, flag: str, read: Callable[[str], T]) -> list[T]:
    try:
        return [read(part.strip()) for part in (given or "").split(",") if part.strip()]
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None


def _origin(url: str) -> str:
    from ...common.setting_types import check_url

    return check_url(url).rstrip("/").removesuffix("/v1")


def _within(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            if low <= (number := kind(text)) <= high:
                return number
        except ValueError:
            pass
        raise ValueError(f"{text!r} is not a number from {low} to {high}")

    return read
