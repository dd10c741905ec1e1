"""The terms in which a model family's tool-call format is described.

Every repeat in a pattern is bounded, so that a match never needs more than `MAX_MATCH`
characters and the work stays linear.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

MAX_MATCH = 256

SPACE = r"\s{0,16}"
NAME = r"[\w.:/-]{1,96}"
JSON_NEXT = SPACE + r"(?=[{\[])"
NEVER = "(?!)"
RECIPIENT = r"(?:<\|start\|>assistant|\A) ?to="
"""Addresses a message. The prompt ends with the role, so the first message begins after it."""
RECIPIENT_IN_BLOCK = r"(?:<\|start\|>assistant)? ?to="


class Notation(Enum):
    """How a dialect writes what follows a call's opener."""

    JSON = auto()
    """The arguments, or the whole call if the opener has no name. With a `body`, tags as well."""
    KEYED_JSON = auto()
    """Objects whose only key is the tool's name."""
    PYTHON = auto()
    """A list of Python calls with keyword arguments."""
    GEMMA = auto()
    """Like JSON, but with bare keys, and with a special token on both sides of a string."""
    ELEMENTS = auto()
    """An element for each argument, named after it. Arrays and objects are nested elements."""


class Padding(Enum):
    """The whitespace around a tagged value that is not part of it."""

    NONE = auto()
    LINE = auto()
    """Each value has a line of its own."""
    ANY = auto()
    UNSURE = auto()
    """Some parsers of this dialect drop a line break at either end, and some keep it."""


@dataclass(frozen=True, slots=True)
class TagSyntax:
    """The patterns for arguments written as tags."""

    closer: str
    key: str
    """Opens an argument. Group `key` names it. Group `string` may say whether it is text, or
    group `type` may give its JSON type."""
    key_closer: str
    breaks: str = NEVER
    """Ends a call whose own closer is missing."""
    padding: Padding = Padding.NONE
    xml: bool = False
    """A value may be a CDATA section, or hold entities."""
    or_json: bool = False
    """A JSON object may stand in place of the tags."""
    may_quote: bool = False
    """Some models put a string in quotes and some do not, so a value in quotes is in doubt."""


@dataclass(frozen=True, slots=True)
class Dialect:
    """One format. Formats that some parser tells apart are different dialects."""

    name: str
    signature: str
    """Proves that text is this markup. If group `tool` matches, it must be a declared tool."""
    tag: str
    """Wrappers, closers and fragments of them. Inside a block they need no signature."""
    opener: str
    """Begins a call. Without group `name`, the name is in the text that follows."""
    body: TagSyntax | None = None
    """None if the arguments end with their last bracket, and so need no closer."""
    notation: Notation = Notation.JSON
    bare: bool = False
    """It has no special tokens or tags, so it is markup only where it begins its model's text."""
    header: str = ""
    """If given, a call is of this dialect only if this is the last header before it."""
    all_or_none: bool = False
    """One broken call voids the others in its block, as it does in the family's own parser."""

    def variant(self, name: str, *, opener: str = "", header: str = "", **body: Any) -> "Dialect":
        """A dialect whose calls begin in another way. This one's patterns find its tags."""
        begins = replace(self, opener=opener or self.opener, header=header)
        tags = self.body and replace(self.body, **body)
        return replace(begins, name=name, signature=NEVER, tag=NEVER, body=tags)
