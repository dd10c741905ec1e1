"""Finds repetition at the end of a window of text, and tells it from data that merely repeats."""

import re
from collections import Counter
from typing import NamedTuple

from ..verdicts import Cause

MAX_PERIOD = 6000
DATA_THRESHOLD = 1 << 15
_NEVER = 1 << 62
_ORDINAL = re.compile(r"[.)] .*\n", re.S)
_PROBE = 96
SEARCH_DISTANCE = MAX_PERIOD + _PROBE
"""How far back the search for a loop's period looks."""
SHORTEST_LOOP = 128
_CANDIDATES = 12
_NUMBER = re.compile(r"\d+")
_DATA_WORDS = re.compile(
    r"\b(?:null|none|nil|nan|true|false|n/a|na|0x\w+|[0-9a-f]{2}|\d\w*)\b|\\\w+", re.I
)
_LAYOUT = re.compile(
    r"\|.*\||</?(?:t[dr]|div|br|li|span|rect|path|circle|option|input)\b|&nbsp;|\":"
    r"|\",\s*\"|\t.*\t|\S,\S",
    re.S,
)
_SENTENCE_END = re.compile(r"[.!?]\s+|[。！？\n]")
RULES = frozenset("-=_*#.~+─━═█░▒▓·•")
_PADDING = frozenset("A0fF/N9")
"""Runs of these are normal in base64, hex and sequence data."""
_CODE_MARKS = frozenset("={}[]<>|_\\$#@/\t")


class Repeat(NamedTuple):
    cause: Cause
    length: int
    """The length of the repetition in characters, counted back from the window's end."""
    period: int
    threshold: int
    """The length at which the repetition is degenerate, whatever follows it."""
    threshold_at_limit: int
    """The lower threshold that applies if the model was still repeating at the token limit."""
    data: bool = False
    """Whether the repeated unit looks like data, such as a table row, and not like prose."""
    unit: str = ""
    """A typical unit, if the units vary."""
    doubtful: bool = False
    """Whether good output may look like this at any length."""

    @property
    def near(self) -> bool:
        return self.cause is Cause.NEAR_LOOP

    @property
    def flood(self) -> bool:
        return self.cause is Cause.FLOOD


def exact_loop(window: str) -> Repeat | None:
    found = _period(window)
    if found is None:
        return None
    period, length = found
    unit = window[-period:]
    if not unit.strip() or (period == 1 and unit in RULES):
        return Repeat(Cause.FLOOD, length, period, 1024, 400)
    if period == 1 and unit not in _PADDING:
        return Repeat(Cause.FLOOD, length, period, 320, SHORTEST_LOOP)
    cause = Cause.FLOOD if period == 1 else Cause.LOOP
    if is_data(unit):
        return Repeat(cause, length, period, DATA_THRESHOLD, max(768, 6 * period), data=True)
    threshold = max(600, min(12 * period, 1500), (5 if period < 400 else 4) * period)
    return Repeat(cause, length, period, threshold, max(200, 3 * period, min(6 * period, 600)))


def counted_loop(window: str) -> Repeat | None:
    """Finds a sentence that repeats with one counter changing. A table or a log varies more."""
    if len(_NUMBER.findall(window[-1024:])) < 2:
        return None
    pieces = _NUMBER.split(window)[1:-1]
    numbers = _NUMBER.findall(window)[1:]
    for step in range(1, min(5, len(pieces) // 8)):
        same = next(
            (i for i in range(1, len(pieces) - step) if pieces[-i] != pieces[-i - step]), None
        )
        count = ((same or len(pieces) - step) - 1 + step) // step
        if count < 8:
            continue
        changed = {numbers[-i] for i in range(2, step + 2) if numbers[-i] != numbers[-i - step]}
        unit = "0".join(pieces[-step:])
        if len(changed) != 1 or is_data(unit):
            return None
        tail = len(window) - window.rfind(numbers[-1])
        if tail > len(unit) + 16:
            return None
        length = sum(map(len, pieces[-count * step :] + numbers[-count * step :])) + tail
        period = length // count
        # Code may count for a long time, so it is degenerate only if it hits the token limit.
        if len(unit) < 20 or not _is_prose(unit):
            at_limit = max(3000, 100 * period)
            return Repeat(Cause.NEAR_LOOP, length, period, _NEVER, at_limit, data=True)
        # One item per line looks like a requested list, unless only its numbering changes.
        listed = "\n" in unit and not (step == 1 and _ORDINAL.fullmatch(unit))
        threshold = DATA_THRESHOLD if listed else max(2000, 24 * period)
        at_limit = max(800, 12 * period)
        # Lines with several numbers, such as a time of day, are probably a log.
        log = listed and step > 1
        return Repeat(Cause.NEAR_LOOP, length, period, threshold, at_limit, listed, doubtful=log)
    return None


def reworded_loop(window: str, span: int) -> Repeat | None:
    """Finds sentences that keep coming back in no fixed order, with a few new ones among them."""
    if len(window) < span:
        return None
    text = window[-span:]
    sentences = [s for s in _SENTENCE_END.split(text)[1:-1] if len(s) >= 6]
    counts = Counter(sentences)
    if len(sentences) < 12 or len(counts) > 0.45 * len(sentences):
        return None
    repeated = [s for s in sentences if counts[s] > 1]
    if sum(map(len, repeated)) < 0.75 * span or not _is_prose(text) or is_data(text):
        return None
    # The text before the first sentence that comes back is still good.
    start = text.find(repeated[0])
    end = text.rfind(repeated[-1]) + len(repeated[-1])
    if span - end > span // 8:
        return None
    length, unit = span - start, text[end - len(repeated[-1]) : end + 2]
    form = fills_a_form(sentences, set(repeated))
    period = span // len(sentences)
    return Repeat(Cause.NEAR_LOOP, length, period, length, length, unit=unit, doubtful=form)


def fills_a_form(pieces: list[str], recurring: set[str]) -> bool:
    """Whether new pieces keep appearing at one place among the recurring ones, as the names do in
    a form letter and the times in a log."""
    places = [
        (tuple(p if p in recurring else "" for p in pieces[at - 2 : at]), pieces[at] in recurring)
        for at in range(2, len(pieces))
    ]
    counts = Counter(places)
    return any(
        not known and count >= max(3, 2 * counts[place, True])
        for (place, known), count in counts.items()
    )


def recurs(window: str) -> bool:
    """Whether the end of the window also occurs earlier in it, which is true of every loop."""
    return window.rfind(window[-_PROBE:], -SEARCH_DISTANCE, -1) >= 0


def without_repeats(text: str, period: int) -> str:
    """The text up to the place in the first unit at which its last unit ends."""
    if not 0 < period < len(text):
        return text
    extra_units = -(-_shared_ending(text, period) // period)
    return text[: len(text) - extra_units * period]


def _period(window: str) -> tuple[int, int] | None:
    """The period of the longest loop that ends the window, and that loop's length."""
    size = len(window)
    probe, end, best = window[-_PROBE:], size - 1, None
    for _ in range(_CANDIDATES):
        at = window.rfind(probe, max(0, size - SEARCH_DISTANCE), end)
        if at < 0:
            break
        period = size - len(probe) - at
        length = period + _shared_ending(window, period)
        if length >= 2 * period and (best is None or length > best[1]):
            best = period, length
        if length == size:
            break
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


def is_data(unit: str) -> bool:
    sample = (unit * (1 + 200 // len(unit)))[:800]
    letters = sum(map(str.isalpha, _DATA_WORDS.sub("", sample)))
    visible = len("".join(sample.split()))
    if len(set(unit)) <= 4 and unit.isalnum() and unit.isascii() and not unit.islower():
        return True
    if not any(
        c.isalnum() or c.isascii() or "─" <= c <= "◿" or c in "⬛⬜" for c in sample.strip()
    ):
        return False  # Repeated emoji and similar symbols are not data.
    if '", line ' in sample:
        return True  # A Python traceback repeats its lines after a deep recursion.
    has_words = len(re.findall(r"[^\W\d_]{2,} ", sample)) >= len(sample) / 12
    return letters < 0.4 * visible or (not has_words and _LAYOUT.search(sample) is not None)


def _is_prose(text: str) -> bool:
    sample = text[-600:]
    words = sum(c.isalpha() or c == " " for c in sample)
    marks = sum(c in _CODE_MARKS for c in sample)
    spaced = sample.count(" ") >= len(sample) / 12 or not sample.isascii()
    return (
        spaced
        and words >= (0.8 if sample.isascii() else 0.7) * len(sample)
        and marks <= len(sample) / 100
        and "    " not in sample
    )
