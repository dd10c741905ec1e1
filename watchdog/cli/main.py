"""The `sglang-watchdog` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ..common.errors import UserError
from .commands import checks, controls, serve, store
from .commands.audit import affected, audit
from .commands.bisect import WithEngineCommand, bisect
from .commands.inspect import inspect
from .commands.replay import replay
from .commands.upgrade import upgrade


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"sglang-watchdog {version('sglang-watchdog')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A sidecar for SGLang that catches silent hangs and leaked tool-call markup."""


def build() -> typer.Typer:
    # Typer's own tracebacks would print local variables, and so keys and prompts.
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    # --help lists the panels, and the commands in each, in this order.
    app.command()(serve.demo)
    app.command()(inspect)
    app.command("serve", help="Stand beside an engine that something else started.")(serve.watch)
    app.command(
        "run",
        help="Start the engine as a child, and replace it when it wedges.\n\n"
        "sglang-watchdog run -- python -m sglang.launch_server --model-path ...",
        # Options that follow the first word of the engine's command belong to the engine.
        context_settings={"allow_extra_args": True, "allow_interspersed_args": False},
        options_metavar="[OPTIONS] -- COMMAND...",
    )(serve.watch)
    app.command()(serve.worker)
    app.command("check-config", rich_help_panel="Check the set-up")(checks.check_config)
    app.command(rich_help_panel="Check the set-up")(checks.doctor)
    app.command("test-page", rich_help_panel="Check the set-up")(checks.send_test_page)
    stored = (store.incidents, store.captures, store.report, store.mark, store.purge)
    for command in (store.compare, audit, affected, *stored, replay):
        app.command(rich_help_panel="Find the cause")(command)
    app.command(cls=WithEngineCommand, rich_help_panel="Find the cause")(bisect)
    steering = (controls.status, controls.pause, controls.resume, controls.restart, controls.drain)
    for control in (*steering, controls.remedy, upgrade):
        app.command(rich_help_panel="Steer a running watchdog")(control)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack DSML's "｜".
    try:
        build()(prog_name="sglang-watchdog")
    except UserError as error:
        typer.echo(f"sglang-watchdog: {error}", err=True)
        sys.exit(2)
