"""Prints text, tables and JSON. Control characters in untrusted text are escaped."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..common.rate import Rate, percent
from ..forensics.report.markdown import visible_line

RATE_HEAD = ("bad", "rate", "95% interval")
COLOURS = {
    "green": ("healthy", "clean", "ok", "resolved", "better"),
    "blue": ("busy", "starting", "advice"),
    "yellow": ("suspect", "warning", "leak", "swallowed", "broken_call", "troubled"),
    "red": (
        "corrupt",
        "wedged",
        "down",
        "degenerate",
        "error",
        "open",
        "worse",
        "out",
        "unreachable",
    ),
}


def console(*, stderr: bool = False) -> Console:
    found = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not found.is_terminal:
        found.width = 200
    return found


def word(text: str) -> Text:
    """A state or a verdict, in its colour."""
    colour = next((name for name, words in COLOURS.items() if text in words), "dim")
    return Text(text, f"bold {colour}")


def say(*parts: str | Text) -> None:
    console().print(Text.assemble(*(visible_line(p) if isinstance(p, str) else p for p in parts)))


def print_json(value: object) -> None:
    typer.echo(json.dumps(msgspec.to_builtins(value)))


def print_table(head: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in head:
        table.add_column(title, overflow="fold", no_wrap=title != head[-1])
    for row in rows:
        table.add_row(
            *(Text(visible_line(cell)) if isinstance(cell, str) else cell for cell in row)
        )
    console().print(table, soft_wrap=False)


def rate_cells(rate: Rate) -> list[str]:
    """A rate as table cells, one for each column of `RATE_HEAD`."""
    if not rate.total:
        return ["0 of 0", "", ""]
    low, high = rate.interval
    return [
        f"{rate.bad:,} of {rate.total:,}",
        percent(rate.share),
        f"{percent(low)} to {percent(high)}",
    ]


def local_time(at: float) -> str:
    return datetime.fromtimestamp(at).strftime("%Y-%m-%d %H:%M:%S")
