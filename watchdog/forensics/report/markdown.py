"""Builds Markdown in which untrusted text cannot act as markup or control a terminal."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence

_UNUSUAL = re.compile(r"[^\n\t -~]")
_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)")
# Trackers link URLs, #numbers and @mentions even after a backslash, so these go in code spans.
_LINKED = re.compile(r"(\S*[@#]\w\S*|\S*(?:://|www\.)\S*)")


def visible(text: str) -> str:
    """Escape the characters that would move a terminal's cursor, reorder text or fail to encode."""

    def spelled(match: re.Match[str]) -> str:
        hidden = unicodedata.category(match[0]) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        return ascii(match[0])[1:-1] if hidden else match[0]

    return _UNUSUAL.sub(spelled, text)


def visible_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def _more_backticks_than(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def fence(text: str, language: str = "text") -> str:
    ticks = _more_backticks_than(text, 3)
    return f"{ticks}{language}\n{visible(text)}\n{ticks}"


def code(value: object) -> str:
    text = visible_line(str(value)) or " "
    ticks = _more_backticks_than(text, 1)
    padding = " " if len(ticks) > 1 else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def value(anything: object) -> str:
    """A JSON value, or its first 300 characters, as a code span."""
    text = anything if isinstance(anything, str) else json.dumps(anything, ensure_ascii=False)
    return code(text[:300])


def plain(text: str) -> str:
    """Escape untrusted text for use within a sentence."""
    parts = _LINKED.split(visible_line(text))
    return "".join(
        code(part) if number % 2 else _SYNTAX.sub(r"\\\g<0>", part)
        for number, part in enumerate(parts)
    )


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells must be Markdown already. Without rows, there is no table."""
    if not rows:
        return ""
    # `|` is escaped, as it ends a cell even in a code span.
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(
        "| " + " | ".join(re.sub(r"\\?\|", r"\\|", cell) for cell in line) + " |" for line in lines
    )


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def collapsed(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def section(title: str, *blocks: str) -> str:
    """A heading followed by the blocks, or "" if every block is empty."""
    return "\n\n".join([f"## {title}", *filter(None, blocks)]) if any(blocks) else ""
