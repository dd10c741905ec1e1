"""Small pieces of English that the commands' sentences share."""

from collections.abc import Iterable


def listed(names: Iterable[str], joint: str = "and") -> str:
    *most, last = names
    return f"{', '.join(most)} {joint} {last}" if most else last


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the other letters as they are."""
    return text[:1].upper() + text[1:]


def shortened(text: str, size: int) -> str:
    return text if len(text) <= size else f"{text[: size - 1]}…"
