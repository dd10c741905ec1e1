"""Finds token salad in any script, by how much more it looks like random tokens than like text.

`salad_table.json` holds the weight of each trait. `python -m bench.salad_table` rebuilds it.
"""

import json
from collections.abc import Iterator
from importlib.resources import files
from itertools import repeat

from .shapes import traits

PASSAGE = 384
"""How many characters are judged at a time."""
SHORTEST = 256
THRESHOLD = 2.0
"""The score from which a passage is salad. Scores are natural logarithms of odds."""
_SUSPECT = -3.0
_SHIFT = PASSAGE // 3

_TABLE = json.loads((files(__package__) / "salad_table.json").read_bytes())
_COMMON_WORDS = frozenset(_TABLE["common_words"].split())
_WEIGHTS: dict[str, int] = _TABLE["hundredths"]
"""Whole numbers, so that a sum does not depend on the order of a set."""

# Makes every glued joint, whether to a capital, a digit or a tag, read "aA" or "a0".
_OUTLINE = bytes.maketrans(
    b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789<>}\n;:?!",
    b"a" * 26 + b"A" * 26 + b"0" * 10 + b"0a] ,,,,",
)


def salad_passages(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each passage of the text that is salad."""
    if len(text) < SHORTEST:
        return
    size = min(PASSAGE, len(text))
    last = len(text) - size
    # Salad tends to last to the end of a text, so passages are counted from there.
    for start in sorted({0, *range(last, 0, -size)}):
        if plainly_clean(text[start : start + size]):
            continue
        found = score(text[start : start + size])
        if _SUSPECT <= found < THRESHOLD:
            # Salad may fill only a part of the passage, and go on in its neighbour.
            for shifted in sorted({max(start - _SHIFT, 0), min(start + _SHIFT, last)} - {start}):
                if score(text[shifted : shifted + size]) >= THRESHOLD:
                    yield shifted, shifted + size
        elif found >= THRESHOLD:
            yield start, start + size


def score(passage: str) -> float:
    """How unlike language, code and data a passage is."""
    weights = map(_WEIGHTS.get, traits(passage, _COMMON_WORDS), repeat(0))
    return (sum(weights) + _WEIGHTS[""]) / 100


def plainly_clean(passage: str) -> bool:
    """A quick test that lets most text skip `score`. Clean text is laid out in indented lines,
    or has far more punctuation and common words than it has glued pieces and brackets."""
    if passage.count("\n  ") >= 5:
        return True
    outline = passage.encode(errors="replace").translate(_OUTLINE)
    needed = 4 + 2 * (outline.count(b"aA") + outline.count(b"a0")) + outline.count(b"]")
    joints = outline.count(b"a, ") + outline.count(b"a. ")
    if joints < needed and not passage.isascii():
        joints = max(joints, sum(map(passage.count, ("，", "。", "、", ", ", "। ", "، "))))
    if joints < needed:
        joints += sum(map(_COMMON_WORDS.__contains__, passage.split())) // 4
    return joints >= needed
