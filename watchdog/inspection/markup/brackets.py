"""Finds where bracketed arguments end, in text that arrives in pieces."""

import re
from enum import Enum, auto

from .syntax import Notation

_JSON_MARK = re.compile(r'(?P<quote>")|\\.|[\[\]{}<]', re.S)
_MARKS = {
    Notation.PYTHON: re.compile(r"""(?P<quote>"{3}|'{3}|["'])|[\[\]{}()<]"""),
    Notation.GEMMA: re.compile(r'(?P<quote><\|"\|>)|[\[\]{}<]'),
}
_STRING_MARKS = {
    **{quote: re.compile(rf"\\.|{quote}", re.S) for quote in ('"', "'", '"""', "'''")},
    '<|"|>': re.compile(r'<\|"\|>'),
}
"""For each quote, what ends its string or keeps it from ending."""
_LONGEST_MARK = 5


class BracketEnd(Enum):
    CLOSED = auto()
    BROKEN = auto()
    """A tag came before the last bracket."""


class BracketCounter:
    def __init__(self, notation: Notation) -> None:
        self._marks = _MARKS.get(notation, _JSON_MARK)
        self._depth = 0
        self._quote = ""

    def read(self, text: str, position: int, limit: int) -> tuple[int, BracketEnd | None]:
        """Reads the marks that begin before `limit`. Returns how far it came, and any ending."""
        while True:
            marks = _STRING_MARKS[self._quote] if self._quote else self._marks
            mark = marks.search(text, position, limit + _LONGEST_MARK)
            if mark is None or mark.start() >= limit:
                return max(position, limit), None
            position = mark.end()
            if mark[0][0] == "\\":
                continue
            if self._quote or mark.lastgroup:
                self._quote = "" if self._quote else mark[0]
            elif mark[0] == "<":
                return mark.start(), BracketEnd.BROKEN
            else:
                self._depth += 1 if mark[0] in "[{(" else -1
                if self._depth <= 0:
                    return position, BracketEnd.CLOSED
