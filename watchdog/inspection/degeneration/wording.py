"""Finds text whose words have stopped forming language, by which of them recur. No I/O.

In any language a few words recur often, and none takes over. Decay departs from that either way.
"""

import re
import unicodedata
from collections import Counter
from itertools import accumulate, groupby
from operator import eq

import regex

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"\.{{2,}}|[{_UNSPACED}]|_?[^\W\d_{_UNSPACED}]+|\d+|\S")
_DOUBLED = re.compile(rf"([{_UNSPACED}]{{1,2}})\1")
_PAUSE = regex.compile(r"[\p{Sentence_Terminal}・·–—*]")
"""A long run of ellipses may use any of these marks, so they all count as dots."""
_INVISIBLE = regex.compile(r"\p{Cf}")
_PASSAGE = 80
"""How many words and marks are judged at a time for a fragment."""
_JUNK_SHARE = 0.45
_RUN_LENGTHS = 5
_MARK_SHARE = 0.2
_SPELLINGS = 5
_STRAYS = 4
_VARIED_STRAYS = 16

_RUN_CHARS = 400
_RUN = regex.compile(rf"(?<![\p{{L}}\p{{M}} -])[\p{{L}}\p{{M}} -]{{{_RUN_CHARS},}}")
_NEVER_PUNCTUATED = regex.compile(r"\p{Line_Break=Complex_Context}")
_RUN_WORD = re.compile(rf"[{_UNSPACED}]{{2}}|\S+")
_AFTER_CLAUSE = regex.compile(r"[\p{L}\p{M})][\p{Sentence_Terminal},;，；'’]\Z")
_RUN_WORDS = 64
_DISTINCT_SHARE = 0.9


def junk_fragment(text: str) -> int | None:
    """Where one fragment begins to crowd out the words, in runs of any length and with no layout.

    A refrain, a table and a list of labels have as many copies, but those keep to a pattern.
    """
    plain = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)) if _stutters(text) else ""
    words = _WORD.findall(_PAUSE.sub(".", plain))
    if len(words) < _PASSAGE:
        return None
    counts = Counter(_root(word) for word in words if word[-1].isalpha() or word[:2] == "..")
    common = counts.most_common(2)
    if sum(count for _, count in common) < _JUNK_SHARE * _PASSAGE / 2:
        return None
    fragment = re.compile("|".join(sorted((re.escape(w) for w, _ in common), key=len)[::-1]))
    is_junk = {word: word != "." and not fragment.sub("", word) for word in set(words)}
    junk = list(map(is_junk.__getitem__, words))
    totals = [0, *accumulate(junk)]
    for start in (*range(0, len(words) - _PASSAGE, _PASSAGE // 4), len(words) - _PASSAGE):
        dense = totals[start + _PASSAGE] - totals[start] >= _JUNK_SHARE * _PASSAGE
        if dense and _has_no_pattern(words[start : start + _PASSAGE], is_junk):
            return len(text) * junk.index(True, start) // len(words)
    return None


def _stutters(text: str) -> bool:
    """A quick test that lets most text skip the full check: some word comes twice in a row."""
    words = text.split()
    doubled = sum(map(eq, words, words[1:])) + (text.count("..") + text.count("…")) // 4
    return doubled >= 2 or (not text.isascii() and len(_DOUBLED.findall(text)) >= 4)


def _has_no_pattern(passage: list[str], is_junk: dict[str, bool]) -> bool:
    runs = ["".join(run) for found, run in groupby(passage, is_junk.__getitem__) if found]
    others = [word for word in passage if not is_junk[word]]
    strays = [word for word in others if word.isalpha()]
    if (
        len(set(map(len, runs))) < _RUN_LENGTHS
        or len(others) - len(strays) > _MARK_SHARE * _PASSAGE
    ):
        return False
    # Labels come from a small set, and are never glued to one another.
    glued = len(set(passage) - set(others)) >= _SPELLINGS
    varied = len(set(strays)) >= max(_VARIED_STRAYS, 0.7 * len(strays))
    return varied or (glued and len(set(strays)) >= _STRAYS)


def _root(word: str) -> str:
    """The shortest piece of which the word is only copies."""
    return word[: (word + word).find(word, 1)]


def word_run(text: str, *, at_limit: bool) -> int | None:
    """Where a run of words begins in which none comes back, and no sentence ends.

    A list that was asked for looks the same, but it follows no clause and comes to an end.
    """
    if max(map(len, text.replace(",", ".").replace("\n", ".").split("."))) < _RUN_CHARS:
        return None
    for run in _RUN.finditer(text):
        words = _RUN_WORD.findall(run[0].casefold())[-_RUN_WORDS:]
        if len(set(words)) < _DISTINCT_SHARE * _RUN_WORDS or _NEVER_PUNCTUATED.search(run[0]):
            continue
        in_prose = _AFTER_CLAUSE.search(text[max(0, run.start() - 2) : run.start()])
        if in_prose or (at_limit and run.end() == len(text)):
            return run.start()
    return None
