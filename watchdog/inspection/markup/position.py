"""Says whether markup is in call position. No I/O.

A model that calls a tool ends its turn with the call. So the markup stands outside any quotation or
structure, and only more markup, debris or decay follows it. What the words before it mean does not
matter, since they would not have mattered to the engine's parser.
"""

import re
from typing import NamedTuple

from ..sentences import SENTENCE, ends_sentence
from ..verdicts import Cause, Finding
from .blocks import LOOSE_ATTRIBUTE

MAX_RUNS = 512
_RUN_KEPT = 256

_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.S)
_SET_APART = re.compile(r"\s*(?:>|[-*+•|#;%]\s|#|//|/\*|--|\d+[.)]\s|\d+[\t:|→]|[-+]\Z)")
"""A line of a block quote, a list, a table, a heading, a comment, a listing or a diff."""
_INDENTED = re.compile(r" {2}|\t")
_OPENS = re.compile(r"""(?:[=\\]|(?:\A|[\s(\[])(?:["']+|\*{1,3}|_{1,2}|~~))\s*\Z""")
_UNCLOSED = re.compile(
    r"(?:[(\[][^)\]]*|“[^”]*|„[^“”]*|‘[^’]*|«[^»]*|「[^」]*|『[^』]*|（[^）]*)\Z"
)
_GERMAN_QUOTE = re.compile("„[^“]*“")
_BLOCKS = [
    (re.compile(opener, re.M), re.compile(closer, re.M))
    for opener, closer in (
        (r"[{\[] *$", r"^ *[}\]]"),
        (r"<!--", r"-->"),
        (r"^ */\*|/\*+ *$", r"\*/"),
        (r"<<-?['\"]?[A-Z]{2,}['\"]?(?: *[>|].*)?$", r"^[A-Z]+$"),
    )
]
"""Code, comments and here-documents, which may stay open across blank lines."""
_SINGLE_QUOTE = re.compile(r"(?:\A|[\s(\[:=])'(?=\S)[^']*(?:(?<=\w)'(?=\w)[^']*)*\Z")
_ELEMENT = re.compile(
    r"(?:^|(?<=>)) *<([A-Za-z][\w:.-]{0,40})(?:\s[^<>]{0,200})?(?<!/)>(?! \w.*\n\n)", re.M
)
"""An opening tag, unless it is only the first word of a paragraph that has ended."""
_TRIPLE_QUOTE = re.compile(r"""(?:^|[=(,]) *[a-z]?("{3}|'{3})|("{3}|'{3})[ ,)]*$""", re.M)
_ENDS_LIST = re.compile(r"(?:[-*+•]|\d+[.)]) .*[\w.。!！]\Z")
"""Some models begin a call straight after their last word, which may be that of a list."""
_VOID_ELEMENTS = frozenset({"br", "hr", "img", "input", "link", "meta"})
_LOOSE_ATTRIBUTES = re.compile(rf"^.*(?:{LOOSE_ATTRIBUTE}).*$", re.M)
_FRAGMENTS = re.compile(r"[\s>}\].;]*(?:[<\[][^<>\]\n]{0,64})?\s*")
"""Stray closing marks, and then at most a tag that was cut off."""


def is_set_apart(line: str) -> bool:
    """Whether a line that begins so belongs to a structure that needs no closing mark."""
    return bool(_SET_APART.match(line) or _INDENTED.match(line))


def is_enclosed(line: str, recent: str) -> bool:
    """Whether what comes next is inside a quotation or a structure.

    `line` is the beginning of the current line, and `recent` is the end of the text so far.
    """
    text = _CODE.sub("code", recent)
    ends_list = _ENDS_LIST.match(text.rpartition("\n")[2])
    if (is_set_apart(line) and text.strip() and not ends_list) or _OPENS.search(text):
        return True
    paragraph = _GERMAN_QUOTE.sub("", text.rpartition("\n\n")[2])
    quotes_open = paragraph.count('"') % 2 or len(_TRIPLE_QUOTE.findall(text)) % 2
    elements = [name for name in _ELEMENT.findall(text) if name not in _VOID_ELEMENTS]
    return bool(
        quotes_open
        or _SINGLE_QUOTE.search(paragraph)
        or "<?xml" in paragraph
        or _UNCLOSED.search(paragraph)
        or paragraph.count("{") > paragraph.count("}")
        or any(len(start.findall(text)) > len(end.findall(text)) for start, end in _BLOCKS)
        or any(text.rfind(f"<{name}") > text.rfind(f"</{name}") for name in elements)
    )


def _is_decay(text: str, decay_at: int, cause: Cause) -> bool:
    """Whether a run of text has degenerated before it has said anything."""
    # Salad has words in a row too, so only a finished sentence shows that this is not salad.
    if decay_at >= len(text) or (
        cause is not Cause.TOKEN_SALAD and SENTENCE.search(text[: max(0, decay_at) + 1])
    ):
        return False
    # Where a loop begins is known exactly. Of other decay, only the passage is.
    first = None if cause in (Cause.LOOP, Cause.FLOOD) else SENTENCE.match(text)
    return not (first and (ends_sentence(first[0]) or text.startswith(("\n", ":"), first.end())))


class Talk(NamedTuple):
    """Ordinary text after markup, which shows that the markup was only written about."""

    offset: int = -1
    is_prose: bool = False
    """It holds a sentence, so the answer may be a good one that only writes about markup."""


class TextAfterMarkup:
    """Keeps the beginning of each run of text that follows markup."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, str]] = []
        """Where each begins, and its text."""
        self._forgotten = Talk()
        """The last run that was dropped to keep within `MAX_RUNS`. It counts as ordinary text."""
        self.size = 0
        """How much text has come since the last markup."""

    def note_markup(self, end: int) -> None:
        if self._runs and not self._runs[-1][1]:
            self._runs.pop()
        self._runs.append((end, ""))
        if len(self._runs) > MAX_RUNS:
            self._forgotten = Talk(self._runs.pop(0)[0])
        self.size = 0

    def note_text(self, text: str) -> None:
        if not self._runs:
            return
        self.size += len(text)
        offset, kept = self._runs[-1]
        if not kept:
            offset, text = offset + len(text) - len(text.lstrip()), text.lstrip()
        self._runs[-1] = offset, kept + text[: _RUN_KEPT - len(kept)]

    def last_talk(self, decay: Finding | None) -> Talk:
        """`decay` is the finding that the text has degenerated, if it has."""
        for offset, text in reversed(self._runs):
            if decay and _is_decay(text, decay.offset - offset, decay.cause):
                continue
            is_prose = SENTENCE.search(text) is not None
            if is_prose or not _FRAGMENTS.fullmatch(_LOOSE_ATTRIBUTES.sub("", text)):
                return Talk(offset, is_prose)
        return self._forgotten
