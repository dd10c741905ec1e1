"""Finds gibberish by its form: loose attributes, mojibake, mixed scripts and decayed wording.

Good text can look like any of these, so repair retries such a response and never cuts it.
"""

import re
import unicodedata
from itertools import pairwise
from typing import NamedTuple

from ..verdicts import Cause
from .salad import salad_passages
from .wording import junk_fragment, word_run

_WELL_FORMED = re.compile(
    r"""(?:invoke|parameter)\s+name="[^"<>\n]*"(?:\s+string="[^"<>\s]*")?\s*/?>"""
    r"""|<[^<>"]{1,80}(?:="[^"<]{0,400}"[^<>"]{0,80}){0,16}>"""
)
_ATTRIBUTE = re.compile(r'\b(?:name|string|index)="')
_NESTED_ATTRIBUTE = re.compile(r'\w="\w+="|">" \w+(?:="|">)')
_BYTE_LEVEL = re.compile(r"(?<=[^\W\d])[ĠĊ▁]+(?=[^\W\d])")
_TRAIL = "[\x80-¿€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸĢ-Ń]"
_MISREAD = re.compile(f"[ÂÃÐÑØÙ]{_TRAIL}|[à-í]{_TRAIL}{{2}}")
_TOKEN_NAME = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>")
_RUNS = re.compile(r"([A-z])\1*")
_SCRIPTS = {
    name: chr(ord("A") + index)
    for index, names in enumerate(
        (
            "LATIN FULLWIDTH", "CJK HIRAGANA KATAKANA KATAKANA-HIRAGANA IDEOGRAPHIC", "HANGUL",
            "CYRILLIC", "GREEK", "ARABIC", "HEBREW", "THAI", "DEVANAGARI", "BENGALI", "TAMIL",
            "TELUGU", "KANNADA", "MALAYALAM", "GUJARATI", "ARMENIAN", "GEORGIAN", "KHMER",
            "MYANMAR", "ETHIOPIC", "SINHALA",
        )
    )
    for name in names.split()
}  # fmt: skip
_ENDS_FOREIGN = r"\1\1+(?!\1)(?:([A-Z])\3{1,11}|B)\1*"
_BEGINS_FOREIGN = r"(?!\1|A)([A-Z])\4{1,11}\1\1+"
_INTRUDER = re.compile(rf"([A-Z])\.? ({_ENDS_FOREIGN}|{_BEGINS_FOREIGN})(?=\.? \1+\.? \1)")
"""Among words of one script, a word that is partly in another. It reads `_SCRIPT_OF`'s letters.
One ideograph, `B`, is a token by itself. Many languages add their own endings to Latin, `A`."""
_EAST_ASIAN = {_SCRIPTS[name] for name in ("LATIN", "CJK", "HANGUL")}


class _ScriptOf(dict[int, str]):
    """A `str.translate` table that maps each script to one letter and all else but space to "."."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if code > 0xFFFF:
            return "."  # Not cached, which bounds the size of the table.
        script = "."
        if unicodedata.category(character)[0] in "LM":
            script = _SCRIPTS.get(unicodedata.name(character, ".").split()[0], ".")
        self[code] = " " if character == " " else script
        return self[code]


_SCRIPT_OF = _ScriptOf()


class Gibberish(NamedTuple):
    cause: Cause
    start: int
    detail: str
    lead: int = 0
    """How many characters after `start` may still be clean, since only its passage is known."""

    @property
    def typical(self) -> int:
        """An index that is sure to be inside the gibberish."""
        return self.start + self.lead


def find_gibberish(text: str, recent: int, *, at_limit: bool) -> Gibberish | None:
    """Judges the last `recent` characters. The measures of wording read what precedes too."""
    skipped = max(len(text) - recent, 0)
    if found := _in_passage(text[skipped:]):
        return found._replace(start=skipped + found.start)
    if (at := junk_fragment(text)) is not None:
        return Gibberish(Cause.JUNK_FRAGMENT, at, "one fragment crowds out the words")
    if (at := word_run(text, at_limit=at_limit)) is not None:
        return Gibberish(Cause.WORD_RUN, at, "words without a sentence", 200)
    return None


def _in_passage(text: str) -> Gibberish | None:
    found = _attributes(text) if '">' in text else None
    if not (found or text.isascii()):
        found = _mojibake(text) or _scripts(text)
    if found:
        return found
    for start, end in salad_passages(text):
        return Gibberish(Cause.TOKEN_SALAD, start, "unlike language or code", (end - start) // 2)
    return None


def _attributes(text: str) -> Gibberish | None:
    if "string=" not in text and not _NESTED_ATTRIBUTE.search(text):
        return None
    loose = _WELL_FORMED.sub(lambda tag: " " * len(tag[0]), text)
    attributes = [match.start() for match in _ATTRIBUTE.finditer(loose)]
    nested = [match.start() for match in _NESTED_ATTRIBUTE.finditer(loose)]
    ends = loose.count('">')
    typical = 'string="' in loose and ends >= 3 and len(attributes) >= (3 if nested else 8)
    if typical or (len(nested) >= 4 and ends >= 6):
        # The first mark may belong to a tag that the window cut, so start at a dense group.
        marks = sorted(attributes + nested)
        start = next((a for a, b in zip(marks, marks[2:], strict=False) if b - a < 160), marks[0])
        return Gibberish(Cause.ATTRIBUTE_SALAD, start, "attributes outside any tag")
    return None


def _mojibake(text: str) -> Gibberish | None:
    lost = text.count("\ufffd")
    if lost >= max(8, len(text) // 50):
        return Gibberish(Cause.MOJIBAKE, text.index("\ufffd"), "replacement characters")
    if "Ġ" in text or "Ċ" in text or "▁" in text:
        plain = _TOKEN_NAME.sub(lambda token: " " * len(token[0]), text)
        joints = list(_BYTE_LEVEL.finditer(plain))
        if len(joints) >= max(6, text.count(" ") // 2):
            return Gibberish(Cause.MOJIBAKE, joints[0].start(), "byte-level token symbols")
    misread = list(_MISREAD.finditer(text))
    if len(misread) >= max(8, len(text) // 80):
        return Gibberish(Cause.MOJIBAKE, misread[0].start(), "UTF-8 read as single bytes")
    return None


def _scripts(text: str) -> Gibberish | None:
    """Real text changes script between words. Gibberish mixes many scripts inside its words."""
    count = len(set("".join(set(text)).translate(_SCRIPT_OF)) - {" ", "."})
    if count < 2:
        return None
    scripts = text.translate(_SCRIPT_OF)
    intruders = {
        text[slice(*found.span(2))]: found.start() for found in _INTRUDER.finditer(scripts)
    }
    if len(intruders) >= 4:
        return Gibberish(Cause.SCRIPT_SALAD, min(intruders.values()), "foreign tokens inside words")
    if count < 3:
        return None
    glued: list[tuple[int, frozenset[str]]] = []
    spaced: list[tuple[int, frozenset[str]]] = []
    for left, right in pairwise(_RUNS.finditer(scripts)):
        between = scripts[left.end() : right.start()]
        if left[1] != right[1] and between in ("", " "):
            (spaced if between else glued).append((left.start(), frozenset((left[1], right[1]))))
    # East Asian text embeds Latin words without spaces, so those changes count for little.
    unusual = sum(not pair <= _EAST_ASIAN for _, pair in glued)
    joints = len({pair for _, pair in glued})
    in_words = (len(glued) >= 8 and joints >= 5) or (unusual >= 24 and joints >= 3)
    if in_words or (count >= 6 and len(spaced) >= 90):
        start = (glued if in_words else spaced)[0][0]
        return Gibberish(Cause.SCRIPT_SALAD, start, f"{count} scripts")
    return None
