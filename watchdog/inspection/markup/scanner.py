"""Splits a model's text into prose, special tokens and blocks of markup, however it is chunked."""

import re
from enum import Enum, auto
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import regex

from ...common.slices import pause_point
from ..context import Context
from . import tokens
from .blocks import Block, BlockReader
from .dialects import CANDIDATE, DIALECTS, MARKUP_STARTS, TEXT_STARTS
from .quoting import QuoteTracker
from .syntax import MAX_MATCH, NEVER, Dialect

_PRECEDING_KEPT = 160


class TokenKind(Enum):
    THINK_OPEN = auto()
    THINK_CLOSE = auto()
    STRAY = auto()
    CUSTOM = auto()


class SpecialToken(NamedTuple):
    kind: TokenKind
    text: str
    offset: int
    preceding: str


Segment = str | SpecialToken | Block
_DIALECTS = {f"d{index}": dialect for index, dialect in enumerate(DIALECTS)}
_TOKENS = {
    "THINK_OPEN": tokens.THINK_OPEN,
    "THINK_CLOSE": tokens.THINK_CLOSE,
    "THINKING_MESSAGE": tokens.THINKING_MESSAGE,
    "USER_MESSAGE": tokens.USER_MESSAGE,
    "LONG_OPEN": tokens.LONG_OPEN,
    "LONG_CLOSE": tokens.LONG_CLOSE,
    "STRIPPED_OPEN": tokens.STRIPPED_OPEN,
    "STRIPPED_CLOSE": tokens.STRIPPED_CLOSE,
    "STRAY": f"{tokens.STRAY}|{tokens.END_OF_SEQUENCE}",
}


class _Patterns(NamedTuple):
    candidate: re.Pattern[str]
    stripped_candidate: re.Pattern[str]
    """Also finds where `STRIPPED_CLOSE` could begin. It is too slow to use on every text."""
    signatures: regex.Pattern[str]
    unfinished: regex.Pattern[str]
    """Matches only partially: where some signature needs more text to be decided."""


@lru_cache(maxsize=8)
def _patterns(markers: tuple[str, ...]) -> _Patterns:
    # Each dialect's group `tool` gets its own name, because a shared name confuses `lastgroup`.
    groups = {
        group: dialect.signature.replace("(?P<tool>", f"(?P<{group}_tool>")
        for group, dialect in _DIALECTS.items()
    } | _TOKENS
    if markers:
        groups["CUSTOM"] = "|".join(map(regex.escape, sorted(markers, key=len)))
    candidate = "|".join([CANDIDATE, *{re.escape(marker[0]) for marker in markers}])
    signatures = "|".join(f"(?P<{name}>{pattern})" for name, pattern in groups.items())
    return _Patterns(
        re.compile(candidate),
        re.compile(rf"{candidate}|a(?:ss|s?\Z)"),
        regex.compile(signatures),
        regex.compile(f"(?:{signatures}){NEVER}"),
    )


def compile_patterns(markers: tuple[str, ...]) -> None:
    """Call it at start-up. It takes a fifth of a second, which would stall every stream later."""
    _patterns(markers)


def may_begin_markup(preceding: str, text: str) -> bool:
    """Two `preceding` characters are enough. With fewer, the answer errs towards True."""
    return _patterns(()).candidate.search(preceding + text, len(preceding)) is not None


def has_markup(text: str, markers: tuple[str, ...]) -> bool:
    """Whether any tag or control token begins in the text, quoted or not."""
    patterns = _patterns(markers)
    if not any(start in text for start in (*MARKUP_STARTS, *(marker[0] for marker in markers))):
        return False
    places = (found.start() for found in patterns.candidate.finditer(text))
    return any(patterns.signatures.match(text, place) for place in places)


class Scanner:
    """The segments add up to the text that was fed. Only possible markup is held back."""

    def __init__(self, context: Context, markers: tuple[str, ...] = ()) -> None:
        self._context = context
        self._patterns = _patterns(markers)
        self._candidate = self._patterns.candidate
        self._quotes = QuoteTracker()
        self._held = ""
        self._preceding = ""
        self._offset = 0
        self._tainted = False
        self._wary = True
        """Markup may begin with a letter: at the start of the text, and while `_stripped`."""
        self._stripped = False
        """The text began like gpt-oss's thinking without special tokens, which has not ended."""
        self._message = ""
        """The group of `_TOKENS` that opened the present message, in a format with messages."""
        self._long_tags_explained: bool | None = None
        self.reader: BlockReader | None = None

    @property
    def holding(self) -> bool:
        return bool(self._held or self.reader or self._stripped)

    def try_feed_prose(self, text: str) -> bool:
        """The fast path: consumes `text` and returns True only if it can begin no markup."""
        joined = self._preceding + text
        if self._held or self.reader or self._wary:
            return False
        if self._candidate.search(joined, len(self._preceding)):
            return False
        self._quotes.add(text)
        self._offset += len(text)
        self._preceding = joined[-_PRECEDING_KEPT:]
        return True

    def feed(self, text: str, final: bool = False) -> list[Segment]:
        segments: list[Segment] = []
        rest: str | None = text
        while rest is not None:
            if self.reader:
                rest = self.reader.feed(rest, final)
                if rest is not None:
                    block, self._tainted, self.reader = self.reader.block, self.reader.tainted, None
                    self._advance(block.text)
                    segments.append(block)
            else:
                rest = self._read_prose(rest, final, segments)
        self._wary = self._stripped or not self._offset
        return segments

    def _read_prose(self, text: str, final: bool, segments: list[Segment]) -> str | None:
        """Returns the text from the start of a block, if one begins."""
        start = position = len(self._preceding)
        text, self._held = self._preceding + self._held + text, ""
        while (at := self._next_candidate(text, position)) is not None:
            position = at + 1
            growing = not final and len(text) - at < MAX_MATCH
            found = self._patterns.signatures.match(text, at, at + MAX_MATCH, partial=growing)
            if found is None:
                continue
            self._emit(text[start:at], segments)
            start = at
            # One token may be the start of a longer one, so even a match may have to wait.
            if found.partial or (
                growing and self._patterns.unfinished.match(text, at, partial=True)
            ):
                self._held = text[at:]
                return None
            group = found.lastgroup or ""
            self._long_tags_explained = group == "LONG_OPEN" or self._long_tags_explained
            if self._quotes.is_quoted():
                continue
            if dialect := _DIALECTS.get(group):
                if self._is_markup(dialect, found.groupdict().get(f"{group}_tool")):
                    block = Block(self._offset, dialect, preceding=self._preceding)
                    block.enclosed = self._quotes.is_enclosed()
                    shown = self._message == "USER_MESSAGE"
                    self.reader = BlockReader(block, self._tainted or shown)
                    return text[at:]
            elif kind := self._read_token(group, found[0]):
                segments.append(SpecialToken(kind, found[0], self._offset, self._preceding))
                self._advance(found[0])
                if kind is TokenKind.THINK_CLOSE:
                    self._quotes.add("\n\n")  # What the thinking left open ends with it.
                start = position = found.end()
        self._emit(text[start:], segments)
        return None

    def _next_candidate(self, text: str, position: int) -> int | None:
        if position == 0 and text.startswith(TEXT_STARTS):
            return 0
        pattern = self._patterns.stripped_candidate if self._stripped else self._candidate
        found = pattern.search(text, position)
        return found.start() if found else None

    def _is_markup(self, dialect: Dialect, tool: str | None) -> bool:
        """A format that ordinary text could resemble is markup only if it names a declared tool."""
        declared = self._context.declared
        if dialect.bare and (declared.structured or not self._context.model.calls_in(dialect.name)):
            return False
        return tool is None or tool in declared.tools

    def _read_token(self, group: str, text: str) -> TokenKind | None:
        """The kind of a token, which may depend on those before it. None if it is only prose."""
        match group:
            case "THINKING_MESSAGE" | "USER_MESSAGE":
                self._message = group
                return TokenKind.STRAY if group == "USER_MESSAGE" else TokenKind.THINK_OPEN
            case "STRAY" if text in tokens.MESSAGE_ENDS:
                ended, self._message = self._message, ""
                return TokenKind.THINK_CLOSE if ended == "THINKING_MESSAGE" else TokenKind.STRAY
            case "STRIPPED_OPEN" | "STRIPPED_CLOSE":
                self._stripped = group == "STRIPPED_OPEN"
                return None if self._stripped else TokenKind.THINK_CLOSE
            case "LONG_OPEN" | "LONG_CLOSE":
                return None if self._explains_long_tags() else TokenKind.THINK_CLOSE
        return TokenKind[group]

    def _explains_long_tags(self) -> bool:
        """Whether the text so far or the prompt has the opener of the long thinking tags."""
        if self._long_tags_explained is None:
            prompt = self._context.prompt
            texts = chain(prompt.system, prompt.user, prompt.tool, prompt.assistant)
            self._long_tags_explained = any(tokens.LONG_OPEN in text for text in texts)
        return self._long_tags_explained

    def _emit(self, prose: str, segments: list[Segment]) -> None:
        if prose:
            self._quotes.add(prose)
            self._advance(prose)
            segments.append(prose)

    def _advance(self, text: str) -> None:
        self._offset += len(text)
        self._preceding = (self._preceding + text[-_PRECEDING_KEPT:])[-_PRECEDING_KEPT:]


def markup_spans(text: str) -> list[tuple[int, int]]:
    """Where the unquoted markup in a text begins and ends."""
    pause_point()
    segments = Scanner(Context()).feed(text, final=True)
    return [(s.offset, s.offset + len(s.text)) for s in segments if not isinstance(s, str)]
