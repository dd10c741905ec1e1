"""Reads a block of tool-call markup to its end, and splits it into calls, tags and gaps."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

from ..sentences import SENTENCE
from . import tokens
from .brackets import BracketCounter, BracketEnd
from .dialects import DIALECTS
from .syntax import MAX_MATCH, NEVER, Dialect, TagSyntax

MAX_BLOCK = 1 << 20
"""Characters. Longer markup is still a leak, but nothing in it or after it becomes a call."""
MAX_GAP = 120
"""This many characters without markup end a block."""

_OPENERS = [(dialect, re.compile(dialect.opener)) for dialect in DIALECTS]
_HEADERS = [dialect.header for dialect in DIALECTS if dialect.header]
LOOSE_ATTRIBUTE = r'\b(?:name|string|index)="|">'
_NAMED_GROUP = re.compile(r"\(\?P<\w+>")
_TOKENS = (
    tokens.THINK_OPEN,
    tokens.THINK_CLOSE,
    tokens.THINKING_MESSAGE,
    tokens.LONG_CLOSE,
    tokens.STRAY,
)
_NEXT = re.compile(
    "(?P<call>{})|(?P<tag>{})|(?P<end>`|~~~|{})|(?P<debris>(?:{})[^\n<`]{{0,80}})".format(
        _NAMED_GROUP.sub("(?:", "|".join(dict.fromkeys(dialect.opener for dialect in DIALECTS))),
        "|".join(dialect.tag for dialect in DIALECTS),
        "|".join(_TOKENS).replace(r"\A", NEVER),
        LOOSE_ATTRIBUTE,
    )
)
_CLOSER = re.compile(
    r"</|<tool_call\||<[|｜](?:tool.calls?.end|call|end|END|tools_suffix|\w{6}_end)"
)
_DEBRIS = re.compile(LOOSE_ATTRIBUTE)


class PartKind(Enum):
    CALL = auto()
    TAG = auto()
    GAP = auto()


@dataclass(slots=True)
class BlockPart:
    kind: PartKind
    text: str
    dialect: Dialect | None = None
    name: str | None = None
    body: str | None = None
    """The text between a call's opener and its closer. None unless the call is complete."""


@dataclass(slots=True)
class Block:
    """A run of markup with less than `MAX_GAP` characters of other text between its parts."""

    offset: int
    dialect: Dialect
    parts: list[BlockPart] = field(default_factory=list)
    preceding: str = ""
    """The text just before the block."""
    enclosed: bool = False
    """Whether the block begins inside a quotation or another structure that is still open."""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts)

    @property
    def calls(self) -> list[BlockPart]:
        return [part for part in self.parts if part.kind is PartKind.CALL]

    def prose(self) -> str:
        """The text that remains when the markup and its broken fragments are removed."""
        kept = []
        following = [*self.parts[2:], BlockPart(PartKind.GAP, "")]
        for before, part, after in zip(self.parts, self.parts[1:], following, strict=False):
            enclosed = before.kind is after.kind is PartKind.TAG and "/" in after.text[:3]
            if part.kind is PartKind.GAP and not (enclosed and "/" not in before.text[:3]):
                lines = [line for line in part.text.split("\n") if _is_prose(line)]
                kept += ["\n".join(lines) + "\n"] if lines else []
        return "".join(kept)


def _is_prose(line: str) -> bool:
    if _DEBRIS.search(line):
        return SENTENCE.search(line) is not None
    return any(character.isalpha() for character in line)


def _void_beside_broken(calls: list[BlockPart]) -> None:
    bound = [call for call in calls if call.dialect and call.dialect.all_or_none]
    if any(call.body is None for call in bound):
        for call in bound:
            call.body = None


@cache
def _ends(dialect: Dialect, body: TagSyntax) -> re.Pattern[str]:
    opener = _NAMED_GROUP.sub("(?:", dialect.opener)
    return re.compile(f"(?P<closer>{body.closer})|(?P<opener>{opener})|{body.breaks}")


class BlockReader:
    """Reads one block, looking far enough ahead that later text cannot change a decision."""

    def __init__(self, block: Block, tainted: bool) -> None:
        self.block = block
        self.tainted = tainted
        """Markup has appeared inside a value, so a later "call" may be just part of that value."""
        self._text = ""
        self._size = 0
        self._call: BlockPart | None = None
        self._body: list[str] = []
        self._brackets = BracketCounter(block.dialect.notation)
        self._header = ""
        """The pattern of the last header that this block has had."""
        if block.dialect.bare:
            self._call = BlockPart(PartKind.CALL, "", block.dialect)

    def feed(self, text: str, final: bool) -> str | None:
        """Returns None until the block has ended, and then the text that follows it."""
        text = self._text + text
        position = 0
        while final or len(text) - position >= MAX_GAP + MAX_MATCH:
            if self._call:
                reached, ended = self._read_call(self._call, text, position, final), False
            else:
                reached, ended = self._read_next(text, position)
            self._size += reached - position
            position = reached
            if self._size > MAX_BLOCK:
                self.tainted = ended = True
                self._end_call("", complete=False)
            if ended:
                _void_beside_broken(self.block.calls)
                return text[position:]
        self._text = text[position:]
        return None

    def _read_next(self, text: str, position: int) -> tuple[int, bool]:
        parts = self.block.parts
        found = _NEXT.search(text, position, position + MAX_GAP + MAX_MATCH)
        if not parts and (found is None or found.start() > position or found.lastgroup == "end"):
            # The signature matched, but no known tag begins here.
            parts.append(BlockPart(PartKind.TAG, text[position]))
            return position + 1, False
        if found is None or found.start() >= position + MAX_GAP or found.lastgroup == "end":
            return position, True
        gap_end = found.end() if found.lastgroup == "debris" else found.start()
        self._add_gap(text[position:gap_end])
        if found.lastgroup == "tag":
            parts.append(BlockPart(PartKind.TAG, found[0]))
            self._header = next((h for h in _HEADERS if re.fullmatch(h, found[0])), self._header)
        elif found.lastgroup == "call":
            self._begin_call(text, found.start())
        return found.end(), False

    def _add_gap(self, text: str) -> None:
        parts = self.block.parts
        if parts and parts[-1].kind is PartKind.GAP and len(parts[-1].text) < 4096:
            parts[-1].text += text
        elif text:
            parts.append(BlockPart(PartKind.GAP, text))

    def _begin_call(self, text: str, position: int) -> None:
        fitting = [(d, found) for d, opener in _OPENERS if (found := opener.match(text, position))]
        dialect, opener = min(fitting, key=lambda each: self._lacks_header(each[0]))
        groups = opener.groupdict()
        self._call = BlockPart(PartKind.CALL, opener[0], dialect, groups.get("name"))
        self._brackets = BracketCounter(dialect.notation)
        if groups.get("empty"):
            self._end_call("", complete=True)

    def _lacks_header(self, dialect: Dialect) -> bool:
        return dialect.header not in ("", self._header)

    def _end_call(self, closer: str, *, complete: bool) -> None:
        call, self._call = self._call, None
        if call:
            body, self._body = "".join(self._body), []
            call.text += body + closer
            if call.dialect and self._lacks_header(call.dialect):
                complete = False
            call.body = body if complete and not self.tainted else None
            self.block.parts.append(call)

    def _read_call(self, call: BlockPart, text: str, position: int, final: bool) -> int:
        limit = len(text) if final else len(text) - MAX_MATCH
        limit = min(limit, position + MAX_BLOCK + 1 - self._size)
        if call.dialect and call.dialect.body:
            reached = self._read_tagged(call.dialect, call.dialect.body, text, position, limit)
        else:
            reached = self._read_bracketed(text, position, limit)
        if final and reached >= len(text):
            self._end_call("", complete=False)
        return reached

    def _read_tagged(
        self, dialect: Dialect, body: TagSyntax, text: str, start: int, limit: int
    ) -> int:
        end = _ends(dialect, body).search(text, start)
        if end is None or end.start() >= limit:
            self._body.append(text[start:limit])
            return limit
        self._body.append(text[start : end.start()])
        so_far = "".join(self._body)
        self.tainted |= len(re.findall(body.key, so_far)) > len(re.findall(body.key_closer, so_far))
        if end.lastgroup == "opener":
            self.tainted |= so_far.lstrip().startswith("{")
            self._end_call("", complete=False)
            return end.start()
        self._end_call(end[0], complete=end.lastgroup == "closer")
        return end.end()

    def _read_bracketed(self, text: str, start: int, limit: int) -> int:
        position, ending = self._brackets.read(text, start, limit)
        self._body.append(text[start:position])
        if ending:
            self.tainted |= ending is BracketEnd.BROKEN and not _CLOSER.match(text, position)
            self._end_call("", complete=ending is BracketEnd.CLOSED)
        return position
