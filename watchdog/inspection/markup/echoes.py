"""Finds a call in the prompt, however its markup is spelt there. No I/O.

A model that shows what a file or a web page holds must not make that text run. So escapes are
undone, and line numbers, diff marks and the dialect make no difference. What does matter is that
the name stands as in a call, and each value after its key. A request in plain words has neither.
"""

import html
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum
from itertools import islice
from urllib.parse import unquote

from ...common.slices import in_pieces, pause_point
from .dialects import DIALECTS

MAX_PLACES = 2048
MAX_COMPARISONS = 32
"""A call that is named at more places, or nearly matches at more, may be in the prompt."""
LEFT_OUT = "[✂]"
"""Stands in an abridged prompt for text that is not known."""
_MAX_LINES = 256
_MARGIN = 400
_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})|((?:\\+x[0-9a-fA-F]{2})+)|\\+([nrt])?")
_INVISIBLE = re.compile("[\0\xad\u200b-\u200f\u2060\ufeff]|\x1b\\[[0-9;]{0,16}[mK]")
_QUOTES = re.compile('["“”„‘’]+')
_WORD = re.compile(r"[^\W_\U00010000-\U0010ffff]+")
_LINE_NUMBER = re.compile(r"\n[^\w\n]{0,8}\d{1,8}")
_LABEL = re.compile(
    r"""(?:(?:name["']? ?[=:]|tool ?=|tool["']:)\s{0,2}["']?|\{["']|function(?:=|s\.)|to=)\Z"""
)
_TAG_END = re.compile(r"[>\]](?:\s[^\n]{0,64}[^\w\s]|\s[^\w\n]{0,8}\d{0,8})?\s{0,8}\Z")
_AFTER_NAME = re.compile(r"""["']\s?[,:>}/]|["'] \w+=|[<>]|:\d| ?[<\r\n]""")
"""A name stands as in a call if this follows it, and a label or a call's tag comes before it."""
_TAG = re.compile("|".join(each.tag for each in DIALECTS).replace("｜", r"\|"), re.I)
_TAG_REACH = 96
_OPENS_ARGUMENTS = ("(", "[", "{")
_NO_ARGUMENTS = re.compile(r"""\(\)[,\]]|["'](?:\}|></|, ?["']\w+["']: ?\{\})""")
_GAP = r"(?:\W|_|[\U00010000-\U0010ffff])"
_DELIMITER = rf"""(?>{_GAP}{{0,64}}?[>"'=:\[|│→\t\n]){_GAP}{{0,64}}?"""
_TO_VALUE = rf"(?:{_GAP}{{1,64}}+[^\W_]++){{0,16}}?{_DELIMITER}"
"""From a key to where its value begins: the words of some tags, and then a delimiter."""
_VALUE_END = rf"""{_GAP}{{0,64}}?(?:[<"',}})\]\n]|\Z)"""
_EDGE_WORDS = 4


class Held(IntEnum):
    """Whether the prompt holds a call."""

    NO = 0
    PERHAPS = 1
    """The prompt has it as JSON or code, or has too many like it. It is a leak, never salvaged."""
    AS_MARKUP = 2


class PromptCalls:
    """The calls that one prompt holds."""

    def __init__(self, messages: Iterable[str]) -> None:
        self._text = "\0".join(["".join(map(_unescaped, in_pieces(each))) for each in messages])
        self._is_abridged = LEFT_OUT in self._text
        self._places: dict[str, list[int]] = {}

    def hold(self, name: str, arguments: Mapping[str, object]) -> Held:
        """Arguments that the model has added to the prompt's call make no difference."""
        name = _unescaped(name)
        places, text = self._places_of(name), self._text
        lines = {_unescaped(key): _lines(value) for key, value in arguments.items()}
        lines = {key: found for key, found in lines.items() if found}
        reach = sum(_MARGIN + sum(2 * len(line) + 100 for line in each) for each in lines.values())
        clues = [max(_words(found[0]), key=len) for found in lines.values()]
        held, compared, done = Held.PERHAPS if len(places) > MAX_PLACES else Held.NO, 0, -1
        for place in places:
            pause_point()
            if not self._is_called(place, len(name)):
                continue
            start, end = max(0, place - reach), place + 2 * reach
            at_most = Held.AS_MARKUP if self._follows_tag(place) else Held.PERHAPS
            if self._is_abridged and _goes_on_unseen(_in_message(text, start, place, end), lines):
                held = max(held, Held.PERHAPS)
            if not lines:
                if at_most is Held.AS_MARKUP or _NO_ARGUMENTS.match(text, place + len(name)):
                    held = at_most
            elif place > done and any(text.find(clue, start, end) >= 0 for clue in clues):
                if (compared := compared + 1) > MAX_COMPARISONS:
                    return Held.PERHAPS
                next_message = text.find("\0", place, end)
                done = next_message if next_message >= 0 else place + reach
                found = _match(_in_message(text, start, place, end), lines)
                held = max(held, min(found, at_most))
            if held is Held.AS_MARKUP:
                break
        return held

    def names(self, name: str) -> bool:
        """Whether the tool is called anywhere, with whatever arguments."""
        places = self._places_of(name := _unescaped(name))
        return len(places) > MAX_PLACES or any(self._is_called(at, len(name)) for at in places)

    def _places_of(self, name: str) -> list[int]:
        """Where the name is followed as in a call."""
        if name not in self._places:
            text = self._text
            found = (
                start
                for start in _occurrences(name, text)
                if not text[start - 1 : start].isalpha()
                if text.startswith(_OPENS_ARGUMENTS, end := start + len(name))
                or _AFTER_NAME.match(text, end)
            )
            self._places[name] = list(islice(found, MAX_PLACES + 1))
        return self._places[name]

    def _is_called(self, start: int, size: int) -> bool:
        before = self._text[max(0, start - _TAG_REACH) : start]
        return bool(
            self._text.startswith(_OPENS_ARGUMENTS, start + size)
            or _LABEL.search(before)
            or (_TAG_END.search(before) and self._follows_tag(start))
        )

    def _follows_tag(self, place: int) -> bool:
        return bool(_TAG.search(self._text[max(0, place - _TAG_REACH) : place].rpartition("\0")[2]))


def names_a_call(text: str, names: Collection[str]) -> bool:
    return bool(names) and any(map(PromptCalls([text]).names, names))


def _in_message(text: str, start: int, place: int, end: int) -> str:
    """Markup does not reach from one message into another."""
    return text[start:place].rpartition("\0")[2] + text[place:end].partition("\0")[0]


def _goes_on_unseen(text: str, lines: Mapping[str, list[str]]) -> bool:
    """Whether some value begins in this part of an abridged prompt, and may end in the rest."""
    heads = (_words(each[0])[:_EDGE_WORDS] for each in lines.values())
    return LEFT_OUT in text and any(all(word in text for word in head) for head in heads)


def _occurrences(name: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(name, start + 1)) >= 0:
        pause_point()
        yield start


def _match(text: str, lines: Mapping[str, list[str]]) -> Held:
    """Whether some argument is in the text, and none is there with another value."""
    # A long line may have been wrapped, and each part numbered.
    spellings = {
        each: f" {' '.join(_words(each))} " for each in (text, _LINE_NUMBER.sub("\n", text))
    }
    same = [
        key
        for key, own in lines.items()
        if any(_has_argument(each, words, key, own) for each, words in spellings.items())
    ]
    if not same:
        return Held.NO
    others = "|".join(re.escape(key) for key in lines if key not in same)
    as_key = rf"""\b(?:{others})(?:=|["']:)|[=<>{{,]["']?(?:{others})["'<>:]"""
    if not (others and re.search(as_key, text)):
        return Held.AS_MARKUP
    # Calls often share a path or a flag. One that shares a whole command may only be reworded.
    return Held.PERHAPS if any(" " in lines[key][0] for key in same) else Held.NO


def _has_argument(text: str, words: str, key: str, lines: list[str]) -> bool:
    """Whether the value begins after its key, has all its lines there, and ends where it should."""
    pause_point()
    if not all(
        f" {' '.join(_WORD.findall(line))} " in words for line in lines if _WORD.search(line)
    ):
        return False
    head, tail = (
        f"{_GAP}+".join(map(re.escape, each))
        for each in (_words(lines[0])[:_EDGE_WORDS], _words(lines[-1])[-_EDGE_WORDS:])
    )
    begins = re.search(rf"(?<![^\W_]){re.escape(key)}{_TO_VALUE}{head}(?![^\W_])", text)
    return bool(begins and (len(lines) == _MAX_LINES or re.search(tail + _VALUE_END, text)))


def _unescaped(text: str) -> str:
    """The text in lower case, without the escapes of JSON, Python, HTML, Markdown and URLs."""
    for _ in range(3):
        plain = unquote(html.unescape(_ESCAPE.sub(_characters, text) if "\\" in text else text))
        if plain == text:
            break
        text = plain
    if text.isascii() and not ("\0" in text or "\x1b" in text or '""' in text):
        return text.lower()  # The same, ten times as fast.
    return _QUOTES.sub('"', unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))).casefold()


def _characters(escape: re.Match[str]) -> str:
    if escape[2]:
        data = bytes.fromhex(re.sub(r"\\+x", "", escape[2]))
        return data.decode(errors="ignore") or data.decode("latin-1")
    return chr(int(escape[1], 16)) if escape[1] else "\n" if escape[3] else ""


def _lines(value: object) -> list[str]:
    return list(islice(filter(None, map(str.strip, _texts(value))), _MAX_LINES))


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


def _words(text: str) -> list[str]:
    """A text without words, such as the path `.`, is taken as it is."""
    return _WORD.findall(text) or text.split()
