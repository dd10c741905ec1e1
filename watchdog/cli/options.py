"""Options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..common.durations import parse_duration
from ..common.errors import UserError
from ..common.state_dir import find_state_dir
from ..service.config.sources import load_config

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
StateDir = Annotated[
    Path | None,
    typer.Option(
        "--state-dir",
        envvar="SGLANG_WATCHDOG_STATE_DIR",
        metavar="DIR",
        help="Where the watchdog keeps incidents, captures and its restart history.",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", envvar="SGLANG_WATCHDOG_CONFIG", metavar="FILE", help="A YAML file."),
]
Engine = Annotated[
    str | None, typer.Option("--engine", metavar="NAME", help="Which engine, if there are several.")
]


def option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def state_dir_of(given: Path | None, config: Path | None) -> Path:
    """Take the flag, else the setting, else the only state directory in the default place."""
    if given is None and config is not None:
        given = load_config(config).state_dir
    return find_state_dir(given)


def seconds(text: str, flag: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None
