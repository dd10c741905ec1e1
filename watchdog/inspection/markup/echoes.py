"""Finds a call in the prompt, however its markup is spelt there. No I/O.

A model that shows what a file or a web page holds must not make that text run. So escapes are
undone, and line numbers, diff marks and the dialect make no difference. What does matter is that
the name stands as in a call, and each value after its key. A request in plain words has neither.
"""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from itertools import islice
from urllib.parse import unquote

from ...common.slices import in_pieces, pause_point

MAX_PLACES = 2048
MAX_COMPARISONS = 32
"""A call that is named at more places, or nearly matches at more, may be in the prompt."""
_MAX_LINES = 256
_MARGIN = 400
_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})|((?:\\+x[0-9a-fA-F]{2})+)|\\+([nrt])?")
_INVISIBLE = re.compile("[\0\xad\u200b-\u200f\u2060\ufeff]|\x1b\\[[0-9;]{0,16}[mK]")
_WORD = re.compile(r"[^\W_\U00010000-\U0010ffff]+")
_BEFORE_NAME = re.compile(
    r"""(?:[=:{\[,]\s{0,2}["']|\w[=.]|\w: ?|[>\]](?:\s[^\w\n]{0,8}\d{0,8}[^\w\n]{0,8})?)\Z"""
)
_AFTER_NAME = re.compile(r"""["']\s?[,:>}/]|["'] \w+=|[<>]|:\d| ?[<\r\n]""")
"""Together, these find a name that is an attribute, a member of JSON, or the text after a tag."""
_OPENS_ARGUMENTS = ("(", "[", "{")
_TAG = re.compile(r"<\S|\[tool_calls\]")
_TAG_REACH = 96
_WORDS_AFTER_KEY = 12
"""The tags between a key and its value have at most this many words."""


class Held(IntEnum):
    NO = 0
    PERHAPS = 1
    """The prompt has it as JSON or code, or has too many like it. It is a leak, and is not made."""
    AS_MARKUP = 2


class PromptCalls:
    """The calls that one prompt holds."""

    def __init__(self, messages: Iterable[str]) -> None:
        self._text = "\0".join(["".join(map(_unescaped, in_pieces(each))) for each in messages])
        self._places: dict[str, list[int]] = {}

    def hold(self, name: str, arguments: Mapping[str, object]) -> Held:
        """Arguments that the model has added to the prompt's call make no difference."""
        places, text = self._places_of(_unescaped(name)), self._text
        lines = {_words(_unescaped(key)): _lines(value) for key, value in arguments.items()}
        lines = {key: found for key, found in lines.items() if found}
        reach = sum(_MARGIN + sum(2 * len(line) + 100 for line in each) for each in lines.values())
        clues = [max(found[0].split(), key=len) for found in lines.values()]
        held, compared, done = Held.PERHAPS if len(places) > MAX_PLACES else Held.NO, 0, -1
        for place in places:
            pause_point()
            start, end = max(0, place - reach), place + 2 * reach
            if lines:
                if place <= done or all(text.find(clue, start, end) < 0 for clue in clues):
                    continue
                if (compared := compared + 1) > MAX_COMPARISONS:
                    return Held.PERHAPS
                # Markup does not reach from one message into another.
                after, next_message, _ = text[place:end].partition("\0")
                done = place + (len(after) if next_message else reach)
                if not _has_values(text[start:place].rpartition("\0")[2] + after, lines):
                    continue
            if _TAG.search(text[max(0, place - _TAG_REACH) : place].rpartition("\0")[2]):
                return Held.AS_MARKUP
            held = Held.PERHAPS
        return held

    def _places_of(self, name: str) -> list[int]:
        """Where the name stands as in a call."""
        if name not in self._places:
            text = self._text
            found = (
                start
                for start in _occurrences(name, text)
                if not text[start - 1 : start].isalpha()
                if text.startswith(_OPENS_ARGUMENTS, end := start + len(name))
                or (
                    _AFTER_NAME.match(text, end)
                    and _BEFORE_NAME.search(text, max(0, start - 32), start)
                )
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
        key: _has_argument(words, key, own)
        or _has_argument(unnumbered, _without_numbers(key), list(map(_without_numbers, own)))
        for key, own in lines.items()
    }
    return any(found.values()) and all(found[key] or f" {key} " not in words for key in lines)


def _has_argument(words: str, key: str, lines: list[str]) -> bool:
    """Whether the value's first line follows the key, and its other lines are there too."""
    if not all(f" {line} " in words for line in lines if line):
        return False
    before = (words[max(0, at - _MARGIN) : at + 1] for at in _occurrences(f" {lines[0]} ", words))
    return any(f" {key} " in f" {' '.join(each.split()[-_WORDS_AFTER_KEY:])} " for each in before)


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
