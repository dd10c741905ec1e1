"""Measures repetition at the end of a window of text. No I/O.

A correct answer can repeat itself for pages, and looks like a loop while it does. So repetition is
a fault only if it does not end: it reaches `BOUND`, or the token limit.
"""

import re
import zlib
from typing import NamedTuple

from ..sentences import SENTENCE, ends_sentence
from ..verdicts import Cause

BOUND = 1 << 15
"""Repetition that ends by itself within this many characters is not bad."""
WINDOW = 8192
"""How far back text is looked for. A loop's period must be somewhat shorter."""
BLANKS = " \t\n\r\v\f\xa0\u2002\u2003\u2009\u200a\u200b\u200c\u200d\u202f\u2060\u2800\u3000\ufeff"

_PROBE = 96
_CANDIDATES = 12
_OVERLAP = 256
"""A line that spans two checks is seen whole by the second, if it is shorter than this."""
_DIVISIONS = tuple(
    # Each starts only after its own delimiter. Otherwise text without one takes quadratic time.
    re.compile(pattern, re.S)
    for pattern in (
        r"(?<![^\n])[^\n]*\n",
        r"(?<![^.!?。！？])[^.!?。！？]*[.!?。！？]",
        r"(?<!\S)\S*\s",
        r".{8}",
    )
)
"""Lines, sentences, words and slices. A table has few words, but its lines all differ."""
_NUMBER = re.compile(r"\d+")
_IDEOGRAPH = re.compile("[\u3400-\u9fff]")
_DATA = re.compile(r"[\d!-/:-@\[-`{-~─-◿]")

_SHORTEST_FLOOD = 128
_SHORTEST_LOOP = 256
_SHORTEST_DATA_LOOP = 768
_SPANS = (1024, 2048, 4096, WINDOW)
_MOST_COMPRESSED = 0.2
"""Prose compresses to about half its size. Text that goes below this says nothing new."""
_LEAST_PROSE = 0.8
_FEW_MARKS = 0.05


class Repeat(NamedTuple):
    """A repetition that ends the window."""

    cause: Cause
    length: int
    period: int = 0
    """0 unless its copies are exact."""


def repetition(window: str, recent: int) -> Repeat | None:
    """The repetition to which the last `recent` characters belong, if nothing in them is new."""
    exact = _exact_repeat(window)
    if exact and exact.length - exact.period >= recent:
        return exact
    return Repeat(Cause.NEAR_LOOP, recent) if _only_known_pieces(window, recent) else None


def repetition_at_limit(window: str) -> Repeat | None:
    """The repetition in which the token limit fell, if it is more than clean text tends to have."""
    exact = _exact_repeat(window)
    if exact and exact.length >= _shortest(exact, window):
        return exact
    found = None
    for span in _SPANS:
        text = window[-span:]
        if len(text) < _SPANS[0] or _compressed_share(text) > _MOST_COMPRESSED:
            continue
        # Code and tables compress well too, but they keep bringing new lines.
        in_sentences = sum(map(len, SENTENCE.findall(text))) >= _LEAST_PROSE * len(text)
        if in_sentences or _data_share(text) < _FEW_MARKS or _only_known_pieces(window, 512):
            found = Repeat(Cause.NEAR_LOOP, len(text))
    return found


def without_repeats(text: str, period: int) -> str:
    """The text up to the place in the first copy at which its last copy ends."""
    if not 0 < period < len(text):
        return text
    extra_copies = -(-_shared_ending(text, period) // period)
    return text[: len(text) - extra_copies * period]


def _shortest(repeat: Repeat, window: str) -> int:
    if repeat.cause is Cause.FLOOD:
        return _SHORTEST_FLOOD
    if _is_data(window[-repeat.period :]):
        return max(_SHORTEST_DATA_LOOP, 6 * repeat.period)
    return max(_SHORTEST_LOOP, 3 * repeat.period)


def _exact_repeat(window: str) -> Repeat | None:
    """The longest run of copies that ends the window. Blanks of all kinds count as alike."""
    size = len(window)
    if (blank := size - len(window.rstrip(BLANKS))) >= _PROBE:
        return Repeat(Cause.FLOOD, blank, 1)
    probe, end, best = window[-_PROBE:], size - 1, None
    for _ in range(_CANDIDATES):
        if (at := window.rfind(probe, 0, end)) < 0:
            break
        period = size - len(probe) - at
        length = period + _shared_ending(window, period)
        if best is None or length - period > best.length - best.period:
            best = Repeat(Cause.FLOOD if period == 1 else Cause.LOOP, length, period)
        # The next candidate lies before this run, since those inside it are only its multiples.
        end = min(at + len(probe) - 1, size - length + len(probe) if length >= 2 * period else size)
    return best


def _shared_ending(window: str, shift: int) -> int:
    """How many characters at the end of the window equal those `shift` positions earlier."""
    size = len(window)
    low, high = 0, size - shift
    while low < high:
        middle = min((low + high + 1) // 2, 2 * low + 256)
        if window[size - middle : size - low] == window[size - shift - middle : size - shift - low]:
            low = middle
        else:
            high = middle - 1
    return low


def _only_known_pieces(window: str, recent: int) -> bool:
    """Whether each piece of the recent text came before it too, in whatever order."""
    text, earlier = window[-recent - _OVERLAP :], window[:-recent]
    for division in _DIVISIONS:
        pieces = division.findall(text)[1:]
        if sum(map(len, pieces)) >= recent:
            break
    uncounted = ""
    for piece in dict.fromkeys(reversed(pieces)):
        if piece not in earlier:
            # A sentence that differs only in a counter is not new. A row of a table or a log is.
            is_sentence = SENTENCE.search(piece) and ends_sentence(piece.rstrip())
            if not is_sentence or len(_NUMBER.findall(piece)) != 1:
                return False
            uncounted = uncounted or _NUMBER.sub("0", earlier)
            if _NUMBER.sub("0", piece) not in uncounted:
                return False
    return bool(pieces) and not _is_data(text)


def _is_data(text: str) -> bool:
    """Numbers and marks come from a small set by nature, so repeats of them prove nothing."""
    return _data_share(text) > 0.5


def _data_share(text: str) -> float:
    return len(_DATA.findall(text)) / max(len("".join(text.split())), 1)


def _compressed_share(text: str) -> float:
    """A byte stands for each letter, whatever its script. An ideograph says as much as two."""
    data = text.encode("utf-32-le", "surrogatepass")[::4]
    return len(zlib.compress(data, wbits=-15)) / (len(data) + len(_IDEOGRAPH.findall(text)))
