"""Finds a call in the prompt by its name and values, however it is spelt there. No I/O.

A model that shows what a file or a web page holds must not make that text run. So escapes are
undone, and only words are compared: line numbers, diff marks and the dialect make no difference.
"""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from urllib.parse import unquote

from ...common.slices import in_pieces, pause_point

MAX_PLACES = 2048
MAX_COMPARISONS = 32
"""A call that is named at more places, or nearly matches at more, is taken to be in the prompt."""
_MAX_LINES = 256
_MARGIN = 400
_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})|((?:\\+x[0-9a-fA-F]{2})+)|\\+([nrt])?")
_INVISIBLE = re.compile("[\xad\u200b-\u200f\u2060\ufeff]|\x1b\\[[0-9;]{0,16}[mK]")
_WORD = re.compile(r"[^\W_\U00010000-\U0010ffff]+")
_BEFORE_NAME = re.compile(r"""(?:["'=>\].]|(?:name|call|tool|function|action):)\s{0,2}\Z""")
_AFTER_NAME = re.compile(r"[(\[{<]|[^\w<]{0,8}\d{0,8}[^\w<]{0,8}<")


class PromptCalls:
    """The calls that one prompt holds."""

    def __init__(self, messages: Iterable[str]) -> None:
        self._text = "\n".join(["".join(map(_unescaped, in_pieces(each))) for each in messages])
        self._places: dict[str, list[int]] = {}

    def hold(self, name: str, arguments: Mapping[str, object]) -> bool:
        """Arguments that the model has added to the prompt's call make no difference."""
        places, text = self._places_of(_unescaped(name)), self._text
        lines = {_words(_unescaped(key)): _lines(value) for key, value in arguments.items()}
        lines = {key: found for key, found in lines.items() if found}
        if not places or not lines or len(places) > MAX_PLACES:
            return bool(places)
        reach = sum(_MARGIN + sum(2 * len(line) + 100 for line in each) for each in lines.values())
        clues = [max(found[0].split(), key=len) for found in lines.values()]
        compared, done = 0, -1
        for place in places:
            pause_point()
            start, end = max(0, place - reach), place + 2 * reach
            if place > done and any(text.find(clue, start, end) >= 0 for clue in clues):
                compared, done = compared + 1, place + reach
                if compared > MAX_COMPARISONS or _has_values(text[start:end], lines):
                    return True
        return False

    def _places_of(self, name: str) -> list[int]:
        """Where the name stands as in a call. Plain prose may name a tool and its values too."""
        if name not in self._places:
            text = self._text
            found = (
                start
                for start in _occurrences(name, text)
                if not text[start - 1 : start].isalpha()
                and not text[(end := start + len(name)) : end + 1].isalnum()
                if _BEFORE_NAME.search(text, max(0, start - 12), start)
                or _AFTER_NAME.match(text, end)
            )
            self._places[name] = list(islice(found, MAX_PLACES + 1))
        return self._places[name]


def _occurrences(name: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(name, start + 1)) >= 0:
        pause_point()
        yield start


def _has_values(text: str, lines: Mapping[str, list[str]]) -> bool:
    """Whether some argument is in the text, and none is there with another value."""
    words = f" {_words(text)} "
    unnumbered = f" {_without_numbers(words)} "
    found = {
        key: all(
            f" {line} " in words or f" {_without_numbers(line)} " in unnumbered for line in own
        )
        for key, own in lines.items()
    }
    return any(found.values()) and all(found[key] or f" {key} " not in words for key in lines)


def _unescaped(text: str) -> str:
    """The text in lower case, without the escapes of JSON, Python, HTML, Markdown and URLs."""
    for _ in range(3):
        plain = unquote(html.unescape(_ESCAPE.sub(_characters, text)))
        if plain == text:
            break
        text = plain
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()


def _characters(escape: re.Match[str]) -> str:
    if escape[2]:
        data = bytes.fromhex(re.sub(r"\\+x", "", escape[2]))
        return data.decode(errors="ignore") or data.decode("latin-1")
    return chr(int(escape[1], 16)) if escape[1] else "\n" if escape[3] else ""


def _lines(value: object) -> list[str]:
    return list(islice(filter(None, map(_words, _texts(value))), _MAX_LINES))


def _texts(value: object) -> Iterator[str]:
    """Each line of each value inside. A fraction has too many spellings, and is left out."""
    todo = [value]
    while todo:
        match each := todo.pop():
            case dict():
                todo += reversed(each.values())
            case list():
                todo += reversed(each)
            case str() | int():
                yield from _unescaped(str(each)).splitlines()


def _words(text: str) -> str:
    return " ".join(_WORD.findall(text))


def _without_numbers(words: str) -> str:
    """A long line may have been wrapped, and each part numbered."""
    return " ".join(word for word in words.split() if not word.isdigit())
