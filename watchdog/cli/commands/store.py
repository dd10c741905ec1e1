"""The commands that work on the state directory, whether the watchdog runs or not."""

import os
import time
from typing import Annotated

import typer

from ...common.errors import UserError
from ...common.moments import parse_past
from ...forensics.compare import periods, queries
from ...forensics.report.document import write_report
from ...store import clients, epochs, retention
from ...store.reader import Selection, Store
from ..options import AsJson, ConfigFile, Engine, StateDir, option, seconds, state_dir_of
from ..output import RATE_HEAD, local_time, print_json, print_table, rate_cells, say, word

Limit = Annotated[int, typer.Option(min=1, max=10_000, help="How many to list.")]


def compare(
    by: Annotated[
        str,
        typer.Option(
            help="epoch, concurrency, rounds, tools, temperature, cached, rank, client, or all, "
            "which splits by each of these but epoch and client."
        ),
    ] = "epoch",
    before: Annotated[int | None, option("EPOCH", "By default, before the last change.")] = None,
    after: Annotated[int | None, option("EPOCH", "By default, since the last change.")] = None,
    epoch: Annotated[
        int | None, option("EPOCH", "Split this epoch. By default, all since the last change.")
    ] = None,
    since: Annotated[
        str | None, option("DURATION", "Only this far back. A split then pools the epochs.")
    ] = None,
    client: Annotated[
        str | None, option("NAME", "With --by client: say which row is this client's.")
    ] = None,
    engine: Engine = None,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Say from live traffic whether a change helped, or split the bad rate to find a pattern."""
    by = by.strip().lower().replace("-", "_").removesuffix("_share").removeprefix("dp_")
    queries.check_question(by, before, after, epoch)
    start = None if since is None else time.time() - seconds(since, "--since")
    if client is not None and (by != "client" or not client.strip()):
        raise UserError("--client takes a client's name, and goes with --by client")
    folder, wanted = state_dir_of(state_dir, config), None
    with Store.open(folder) as store:
        if client:
            wanted = clients.client_hash(clients.read_key(folder), os.fsencode(client))
        found = queries.compare_by(
            store, engine, by, before=before, after=after, epoch=epoch, since=start, client=wanted
        )
    if as_json:
        print_json(found.to_json())
        return
    if found.corruption:
        say(word("corrupt"), f": {found.corruption}")
        say("")
    if isinstance(found, queries.EpochComparison):
        _print_change(found)
    else:
        _print_splits(found, client)


def _print_change(found: queries.EpochComparison) -> None:
    rows = [
        (str(e.id), local_time(e.began_at), *rate_cells(rate), periods.describe(e))
        for e, rate in found.epochs
    ]
    print_table(("epoch", "began", *RATE_HEAD, "change"), rows)
    say("")
    if found.before:
        say(f"Before: {periods.label(found.before)}")
        say(f"After:  {periods.label(found.after)}")
    _conclude(found.change.warnings, found.change.sentence)


def _print_splits(found: queries.Breakdowns, client: str | None) -> None:
    for side in found.sides:
        say(periods.label(side.period))
        say("")
        for split in side.splits:
            cells = [(label, *rate_cells(rate)) for label, rate in split.segments]
            print_table((split.title, *RATE_HEAD), cells)
            say("")
        if side.client:
            label, rate = side.client
            share = f"with a bad rate of {rate}" if rate.total else "which has no response here"
            say(f"{client} is client {label}, {share}.")
        if side is found.sides[-1]:
            _conclude((*side.warnings, *found.warnings), side.sentence)
        else:
            _conclude(side.warnings, side.sentence)
            say("")


def _conclude(warnings: tuple[str, ...], sentence: str) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")
    say(sentence)


def incidents(
    only_open: Annotated[
        bool, typer.Option("--open", help="Only those that have not resolved.")
    ] = False,
    limit: Limit = 20,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """List incidents, newest first."""
    with Store.open(state_dir_of(state_dir, config)) as store:
        found = store.incidents(limit, only_open=only_open)
    if as_json:
        print_json({"incidents": found})
    elif not found:
        say("There is no incident.")
    else:
        rows = []
        for each in found:
            status = word("resolved" if each.resolved_at else "open")
            rows.append((each.id, local_time(each.opened_at), each.kind, status, each.summary))
        print_table(("id", "opened", "kind", "status", "summary"), rows)


def captures(
    reference: Annotated[
        str | None,
        typer.Argument(metavar="[ID]", help="Only those of a response id, X-Request-Id or trace."),
    ] = None,
    engine: Engine = None,
    limit: Limit = 20,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """List the bad responses that were kept, newest first."""
    with Store.open(state_dir_of(state_dir, config)) as store:
        if reference is None:
            found = store.captures(Selection(engine), limit)
        else:
            found = [c for c in store.captures_for(reference) if engine in (None, c.engine)][:limit]
    if as_json:
        print_json({"captures": found})
    elif not found:
        say("There is no capture.")
    else:
        rows = [(c.id, local_time(c.at), c.engine, word(c.verdict), c.cause) for c in found]
        print_table(("id", "time", "engine", "verdict", "cause"), rows)


def report(
    identifier: Annotated[
        str,
        typer.Argument(
            metavar="ID",
            help="An incident's or a capture's, a response id, an X-Request-Id or a trace id.",
        ),
    ],
    prompts: Annotated[
        bool, typer.Option("--prompts", help="Include the request's messages.")
    ] = False,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Write a bug report in Markdown, ready for an upstream tracker."""
    with Store.open(state_dir_of(state_dir, config)) as store:
        written = write_report(store, identifier, prompts=prompts)
    if as_json:
        print_json(written)
    else:
        typer.echo(written.markdown, nl=False)


def mark(
    text: Annotated[str, typer.Argument(help="What was changed.")],
    at: Annotated[
        str | None,
        option("TIME", "When, if not now: '20m ago', 14:05 or 2026-03-01T14:05:00Z."),
    ] = None,
    engine: Engine = None,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Begin an epoch, for a change that the engine cannot show."""
    try:
        moment = None if at is None else parse_past(at, time.time())
    except ValueError as error:
        raise UserError(f"--at: {error}") from None
    begun = epochs.mark(state_dir_of(state_dir, config), text, engine, moment)
    if as_json:
        fields = ("id", "engine", "note", "began_at")
        print_json({"epochs": [{name: getattr(e, name) for name in fields} for e in begun]})
    for epoch in () if as_json else begun:
        began = "has begun" if at is None else f"began at {local_time(epoch.began_at)}"
        say(f"Epoch {epoch.id} of {epoch.engine} {began}; `sglang-watchdog compare` judges it.")


def purge(state_dir: StateDir = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Delete every stored prompt, model output and log line. Incidents and rates stay."""
    purged = retention.purge(state_dir_of(state_dir, config))
    if as_json:
        print_json(purged._asdict())
    else:
        say(f"Deleted {purged.captures} captures and {purged.logs} logs ({purged.size:,} bytes).")
