"""The `sglang-watchdog` command."""

import importlib
import io
import pkgutil
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ..common.errors import UserError
from . import commands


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
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a locale that lacks DSML's bars.
    try:
        build()(prog_name="sglang-watchdog")
    except UserError as error:
        typer.echo(f"sglang-watchdog: {error}", err=True)
        sys.exit(2)
