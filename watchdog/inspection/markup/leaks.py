"""Decides which markup in one field is a leak, what caused it, and which calls it holds."""

import math
import re
from dataclasses import dataclass, replace

from ..context import Context
from ..exemptions import PromptExemptions
from ..output import Call, Finish
from ..sentences import ends_sentence
from ..verdicts import Cause, Excerpt, Finding, Place
from .blocks import Block, BlockPart, PartKind
from .dialects import VERSIONS
from .echoes import Held
from .position import Talk, TextAfterMarkup, is_enclosed
from .salvage import ParsedCall, deliverable, parse_calls, unwrapped
from .scanner import Scanner, Segment, SpecialToken, TokenKind
from .thinking import LOOKAHEAD, Thinking

MAX_SALVAGED = 128
"""One more than this is read, which shows that a turn has too many calls."""
_FIRST_TAG = re.compile(r".{2,48}?[>\]]")
_REGULAR = re.compile(
    r"<｜DSML｜( calls|tool_calls|function_calls)>(?!.*(?:｜｜|</(?:invoke"
    r"|parameter)>)).*</｜DSML｜\1>",
    re.S,
)
"""A DSML block that is spelt correctly and closed by the wrapper that opened it."""
_TOKEN_CAUSES = {TokenKind.STRAY: Cause.STRAY_TOKEN, TokenKind.CUSTOM: Cause.CUSTOM_MARKER}


@dataclass(slots=True)
class Leak:
    """A block of markup that is neither quoted nor echoed."""

    block: Block
    all_parsed: bool = False
    """Whether every call in the block could be parsed."""
    begins_sentence: bool = True
    foreign: bool = False
    """It has a call that is not in the served model's format, so all of it stays text."""

    @property
    def end(self) -> int:
        return self.block.offset + len(self.block.text)

    @property
    def is_closed(self) -> bool:
        """Whether its calls are whole, and a closing wrapper has ended them."""
        last = self.block.parts[-1]
        return self.all_parsed and last.kind is PartKind.TAG and last.text.endswith(">")


CheckedSegment = str | SpecialToken | Leak
"""A checked segment. Markup that is only quoted, echoed or named has become a plain string."""


class LeakDetector:
    """Sorts the segments that the scanner finds in one field into leaks and harmless text."""

    def __init__(
        self, place: Place, context: Context, exemptions: PromptExemptions, markers: tuple[str, ...]
    ) -> None:
        self.scanner = Scanner(context, markers)
        self.has_prose = False
        self.talk = Talk()
        """Markup before this offset was only written about. `settle` sets it."""
        self._place = place
        self._context = context
        self._exemptions = exemptions
        self._calls: list[tuple[int, Call]] = []
        """The calls that may be delivered if nothing follows them, each with its offset."""
        self._thought_until = -1
        """Where the last thinking ended, if it has."""
        self._following = TextAfterMarkup()
        self._first: Leak | None = None
        self._last: Leak | None = None
        """The last leak that was not enclosed."""
        self._after_markup = False
        self._tokens: dict[Cause, Finding] = {}
        self._thinking = Thinking()
        self._unread: list[Segment] = []
        """A token waits here for the text after it, which shows whether it is only named."""
        self._foreign_at = -1
        """Where the last foreign leak began."""

    @property
    def holding(self) -> bool:
        return self.scanner.holding or bool(self._unread)

    @property
    def has_leaked(self) -> bool:
        """Whether there has been markup outside any quotation, even if its block is still open."""
        reader = self.scanner.reader
        return self._last is not None or bool(reader and not reader.block.enclosed)

    @property
    def size_after_calls(self) -> int | None:
        """How much text has come since the last markup. None if no call could be made."""
        return self._following.size if self._calls else None

    def try_feed_prose(self, text: str) -> bool:
        """The fast path: consumes `text` and returns True only if it is plain prose."""
        settled = self.has_prose and not self._after_markup
        in_prose = not (self._last or self._unread) and (settled or text.strip())
        if not (in_prose and self.scanner.try_feed_prose(text)):
            return False
        self.has_prose, self._after_markup = True, False
        return True

    def feed(self, text: str, final: bool = False) -> list[CheckedSegment]:
        segments: list[CheckedSegment] = []
        items, self._unread = self._unread + self.scanner.feed(text, final), []
        for index, item in enumerate(items):
            following = ""
            if isinstance(item, SpecialToken):
                later = items[index + 1 : index + 1 + LOOKAHEAD]
                following = "".join(each if isinstance(each, str) else "<<" for each in later)
                if len(following) < LOOKAHEAD and not final:
                    self._unread = items[index:]
                    break
            segments.append(self._check(item, following[:LOOKAHEAD]))
        return segments

    def _check(self, segment: Segment, following: str) -> CheckedSegment:
        if isinstance(segment, str):
            checked: CheckedSegment = segment
        elif isinstance(segment, SpecialToken):
            checked = self._check_token(segment, following)
        else:
            checked = self._check_block(segment)
        if not isinstance(checked, str):
            self._after_markup = True
            return checked
        self._following.note_text(checked)
        if not checked.isspace():
            self.has_prose, self._after_markup = True, False
        return checked

    def _check_token(self, token: SpecialToken, following: str) -> SpecialToken | str:
        if self._exemptions.echoed(token.text):
            return token.text
        cause = _TOKEN_CAUSES.get(token.kind, Cause.THINKING_IN_CONTENT)
        if cause is Cause.THINKING_IN_CONTENT and self._place is Place.REASONING:
            return token
        acts = token.kind is TokenKind.CUSTOM or self._thinking.acts(
            token,
            following,
            own=self._context.model.has_token(token.text),
            answer_began=self.has_prose,
            after_markup=self._after_markup,
        )
        self._note_token(cause, token, doubtful=not acts)
        if self._thinking.is_debris:
            self._note_token(Cause.TOKEN_SALAD, token, doubtful=False)
        if acts and token.kind is TokenKind.THINK_CLOSE:
            self.has_prose, self._thought_until = False, token.offset  # All so far was thinking.
        return token if acts else token.text

    def _note_token(self, cause: Cause, token: SpecialToken, *, doubtful: bool) -> None:
        if cause not in self._tokens or (self._tokens[cause].doubtful and not doubtful):
            excerpt = Excerpt.around(token.preceding + token.text, len(token.preceding))
            self._tokens[cause] = Finding(
                cause, self._place, token.offset, excerpt, token.text, doubtful=doubtful
            )

    def _check_block(self, block: Block) -> Leak | str:
        declared = self._context.declared
        calls = block.calls[: MAX_SALVAGED + 1]
        parsed = {id(part): parse_calls(part, declared)[: MAX_SALVAGED + 1] for part in calls}
        marked = calls or [part for part in block.parts if part.kind is PartKind.TAG]
        own = {id(part) for part in marked if not self._is_echo(part, parsed.get(id(part), []))}
        # JSON and Python lists are ordinary code too, so they are markup only if they parse.
        if not own or self._is_prompted(block) or (block.dialect.bare and not all(parsed.values())):
            return block.text
        leak = Leak(block, bool(calls) and all(parsed[key] for key in own))
        dialects = {part.dialect.name for part in calls if part.dialect}
        leak.foreign = not all(map(self._context.model.calls_in, dialects))
        self._first = self._first or leak
        if block.enclosed:
            return block.text
        self._last = leak
        self._foreign_at = block.offset if leak.foreign else self._foreign_at
        leak.begins_sentence = self._after_markup or ends_sentence(block.preceding)
        enclosed, offset = False, block.offset
        for index, part in enumerate(block.parts):
            if part.kind is not PartKind.GAP:
                self._following.note_markup(offset + len(part.text))
            elif replace(block, parts=block.parts[index - 1 : index + 2]).prose():
                self._following.note_text(part.text)
                line = part.text.rpartition("\n")[2] if "\n" in part.text else ""
                enclosed = is_enclosed(line, part.text)
            if id(part) in own and not (enclosed or leak.foreign):
                found = filter(None, map(self._deliverable, parsed.get(id(part), ())))
                self._calls += [(offset, call) for call in found]
                del self._calls[MAX_SALVAGED + 1 :]
            offset += len(part.text)
        return leak

    def _is_echo(self, part: BlockPart, calls: list[ParsedCall]) -> bool:
        exemptions = self._exemptions
        held = bool(calls) and all(exemptions.holds_call(*call) is Held.AS_MARKUP for call in calls)
        return held or exemptions.echoed(part.text.rstrip(">"))

    def _is_prompted(self, block: Block) -> bool:
        """Whether the client declares no tools, but has asked for this format in its prompt."""
        tag = _FIRST_TAG.match(block.text)
        return (
            not self._context.declared.tools and tag is not None and self._exemptions.echoed(tag[0])
        )

    def _deliverable(self, parsed: ParsedCall) -> Call | None:
        declared = self._context.declared
        call = unwrapped(parsed, declared)
        if (
            call is None
            or self._exemptions.holds_call(*parsed)
            or self._exemptions.holds_call(*call)
        ):
            return None
        return None if self._exemptions.exhausted else deliverable(call, declared)

    def settle(self, decay: Finding | None) -> None:
        """Call it at the end, with the finding that the text has degenerated, if it has."""
        start = self._first.block.offset if self._first else 0
        # Degeneration that began before the markup may have ended, and prose may have followed.
        applies = decay and (decay.offset >= start or decay.cause is Cause.TOKEN_SALAD)
        self.talk = self._following.last_talk(decay if applies else None)

    @property
    def calls(self) -> list[Call]:
        """The calls that end the text."""
        return self.calls_before(math.inf)

    def calls_before(self, end: float) -> list[Call]:
        after = max(self.talk.offset, -1 if self.ends_in_thought else self._thought_until)
        if self._foreign_at > after:
            return []  # The model may have meant that call too, so the turn is retried.
        return [call for offset, call in self._calls if after < offset < end]

    @property
    def ends_in_thought(self) -> bool:
        """Whether the last markup was written while thinking."""
        last = self._last.block.offset if self._last else 0
        return self._thinking.is_open or last < self._thought_until

    @property
    def answered(self) -> bool:
        return self.has_prose and not self._thinking.is_open

    @property
    def found_nothing(self) -> bool:
        return self._first is None and not self._tokens

    def begins_after(self, offset: int) -> bool:
        return self._first is None or self._first.block.offset > offset

    def _is_talk(self, leak: Leak) -> bool:
        """Whether the markup, or its beginning, may be part of a good answer."""
        in_prose = self.talk.is_prose or not leak.begins_sentence
        return in_prose and leak.block.offset < self.talk.offset

    def without_markup(self, leak: Leak) -> str:
        """The text of a leak, less its calls and debris. What was only written about stays."""
        block, kept, size = leak.block, 0, 0
        if leak.foreign:
            return block.text
        for part in block.parts if self._is_talk(leak) else ():
            if block.offset + size > self.talk.offset:
                break
            kept, size = kept + 1, size + len(part.text)
        return block.text[:size] + replace(block, parts=block.parts[kept:]).prose()

    def findings(self, finish: Finish) -> list[Finding]:
        found, last = list(self._tokens.values()), self._last
        doubtful = last is None or (self._is_talk(last) and last.end <= self.talk.offset)
        if leak := self._first:
            block, text = leak.block, leak.block.text
            dialect = next((p.dialect for p in block.calls if p.dialect), block.dialect)
            written = next((name for name, mark, _ in VERSIONS if re.search(mark, text)), None)
            cause = self._cause(leak, text, written, finish)
            excerpt = Excerpt.around(block.preceding + text, len(block.preceding))
            detail = written or dialect.name
            found.insert(
                0, Finding(cause, self._place, block.offset, excerpt, detail, doubtful=doubtful)
            )
        return found

    def _cause(self, leak: Leak, text: str, written: str | None, finish: Finish) -> Cause:
        declared, model = self._context.declared, self._context.model
        if declared.known and (not declared.tools or declared.allowed == frozenset()):
            return Cause.NO_TOOLS
        # Markup that lasts to an ending which the model did not choose may have been going well.
        last, talk = self._last, self.talk
        has_ended = last is None or last.is_closed or (talk.is_prose and talk.offset >= last.end)
        if not (finish.normal or has_ended):
            return Cause.MARKUP_CUT_OFF if finish is Finish.LENGTH else Cause.MARKUP_INTERRUPTED
        if self._place is Place.REASONING:
            return Cause.CALL_IN_REASONING
        own = next((v for v, _, names in VERSIONS if re.search(names, model.name, re.I)), written)
        if leak.all_parsed and ((leak.foreign and model.is_known) or written not in (None, own)):
            return Cause.WRONG_DIALECT
        dsml = any(call.dialect and "dsml" in call.dialect.name for call in leak.block.calls)
        regular = not dsml or _REGULAR.match(text) is not None
        return Cause.UNPARSED_CALL if leak.all_parsed and regular else Cause.DAMAGED_MARKUP
