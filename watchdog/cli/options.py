"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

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
