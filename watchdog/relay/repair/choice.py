"""Decides what the client gets of one choice in repair mode, as its text arrives."""

from itertools import groupby
from typing import NamedTuple

from ...inspection.judge.transcript import ChoiceTranscript, place_of
from ...inspection.markup.leaks import CheckedSegment, Leak
from ...inspection.markup.scanner import SpecialToken, TokenKind
from ...inspection.output import ChoiceUsage, Finish
from ...inspection.verdicts import Cause, Place, Report, Verdict
from ...wire.deltas import Text
from ...wire.writing import Rewrite, WholeCall
from .actions import Action

MAX_HELD = 2 << 20
"""The most characters that may be held back. Past this, they are released at once."""


class RepairedChoice(NamedTuple):
    report: Report
    finish: Finish
    rewrite: Rewrite
    """The text that was still held, the calls to deliver, and the finish reason."""
    actions: list[Action]
    released: int = 0
    """How many characters of the engine's content were released before the end."""
    loop_period: int = 0
    """Not 0 if the content ends in a loop of exact copies, from whose first it can go on."""

    @property
    def released_degenerate_text(self) -> bool:
        """Whether the client has degenerate content, other than such a loop."""
        return not self.loop_period and any(
            finding.verdict is Verdict.DEGENERATE
            and finding.place is Place.CONTENT
            and finding.offset < self.released
            for finding in self.report.findings
        )


class ChoiceRepairer:
    """Repairs one choice. If `streaming`, prose is released at once, otherwise only by `finish`."""

    def __init__(
        self, index: int, choice: ChoiceTranscript, *, streaming: bool, may_retry: bool = True
    ) -> None:
        self._index = index
        self._choice = choice
        self._inspector = choice.inspector
        self._streaming = streaming
        self._held: list[tuple[Place, CheckedSegment]] = []
        self._held_size = 0
        self._seen, self._holds_leak = 0, False
        """How many held items could not be released before, and whether a leak is among them."""
        self._must_hold = not streaming
        self._thinking = False
        self.removed_markup = False
        self._place = Place.REASONING
        self._answering = not may_retry
        """The answer has begun, or no retry is possible anyway, so blank text need not wait."""

    @property
    def holding(self) -> bool:
        texts = self._inspector.texts.values()
        return bool(self._held) or any(text.leaks and text.leaks.holding for text in texts)

    def may_batch(self, place: Place) -> bool:
        """Whether more prose in this field would be released unchanged, and so may be batched."""
        begun = place is Place.REASONING or self._answering
        return begun and place is self._place and not (self._thinking or self.holding)

    def feed(self, delta: Text) -> list[Text] | None:
        """Returns the text to release now, or None to release `delta` itself unchanged."""
        place, text = place_of(delta), delta.text
        segments = self._inspector.text(place).feed(text)
        if segments is None and place is self._place and not (self._must_hold or self._thinking):
            return None
        if place is not self._place:
            self._place = place
            if place is Place.CONTENT and Place.REASONING in self._inspector.texts:
                self._hold(Place.REASONING, self._inspector.text(Place.REASONING).flush())
        self._hold(place, [text] if segments is None else segments)
        texts = self._release() if self._streaming else []
        self._must_hold = bool(self._held) or not self._streaming
        return None if texts == [delta] else _joined(texts)

    def finish(self, finish: Finish, usage: ChoiceUsage) -> RepairedChoice:
        self._flush()
        report, ids = self._inspector.finish(finish, usage), self._choice.ids
        own, released = self._inspector.calls.items(), self._released_content()
        calls = [WholeCall(ids.get(i, ""), *call) for i, call in own if i not in report.broken]
        calls += [WholeCall("", *call) for call in report.salvaged]
        if not self._streaming and report.runaway:
            self._cut(*report.runaway)
        if not self._streaming and report.repairable:
            self._detect_unopened_thinking()
        certain = [finding for finding in report.findings if not finding.doubtful]
        stripped = {finding.place for finding in certain} if calls else set()
        untouched = not (self._streaming or report.repairable)
        texts = [
            each
            for place, item in self._held
            for each in self._render(place, item, strip=place in stripped, untouched=untouched)
        ]
        self._held = []
        repeated = any(finding.cause is Cause.REPEATED_CALL for finding in certain)
        ended = finish is Finish.STOP or (repeated and finish is Finish.LENGTH)
        if report.salvaged or (calls and certain and ended):
            finish = Finish.TOOL_CALLS
        elif report.runaway:
            finish = Finish.LENGTH
        elif report.broken and not calls and finish is Finish.TOOL_CALLS:
            finish = Finish.STOP
        reason = (self._choice.reason or "abort") if finish is Finish.INTERRUPTED else finish.value
        rewrite = Rewrite(self._index, _joined(texts), calls, reason)
        applies = {
            Action.SALVAGE: bool(report.salvaged),
            Action.TIDY: self.removed_markup and not report.salvaged,
            Action.DROP_CALL: bool(report.broken),
            Action.STOP_RUNAWAY: report.runaway is not None and finish is Finish.LENGTH,
        }
        actions = [each for each in applies if applies[each]]
        content = self._inspector.texts.get(Place.CONTENT)
        period = content.degeneration.loop_period if content else 0
        return RepairedChoice(report, finish, rewrite, actions, released, period)

    def abandon(self) -> list[Text]:
        """Returns all the text that is held, unrepaired."""
        self._flush()
        held, self._held = self._held, []
        return _joined([Text(self._index, _text(i), place is Place.REASONING) for place, i in held])

    def _released_content(self) -> int:
        content = self._inspector.texts.get(Place.CONTENT)
        held = sum(len(_text(item)) for place, item in self._held if place is Place.CONTENT)
        return content.degeneration.seen - held if content else 0

    def _flush(self) -> None:
        for place, text in self._inspector.texts.items():
            self._hold(place, text.flush())

    def _hold(self, place: Place, segments: list[CheckedSegment]) -> None:
        self._held += [(place, item) for item in segments]
        self._held_size += sum(len(_text(item)) for item in segments)

    def _release(self) -> list[Text]:
        """Releases everything up to the last prose. The rest may yet lead to a call or a retry."""
        held, full = self._held, self._held_size > MAX_HELD
        end = len(held)
        if self._inspector.text(self._place).call_is_undecided and not full:
            end = next((i for i in range(self._seen, end) if isinstance(held[i][1], Leak)), end)
            end = 0 if self._holds_leak else end
        while end > self._seen and not full and not self._may_end_on(*held[end - 1]):
            end -= 1
        end = end if end > self._seen or full else 0
        later = (item for _, item in held[max(end, self._seen) :])
        self._holds_leak = (self._holds_leak and not end) or any(type(i) is Leak for i in later)
        self._seen = len(held) - end
        if not end:
            return []
        ready, self._held = held[:end], held[end:]
        self._held_size -= sum(len(_text(item)) for _, item in ready)
        texts = [each for place, item in ready for each in self._render(place, item, strip=False)]
        self._answering |= any(each.text.strip() for each in texts if not each.reasoning)
        return texts

    def _may_end_on(self, place: Place, item: CheckedSegment) -> bool:
        if not isinstance(item, str):
            return False
        if not item.isspace() or self._held_size > 4096:
            return True
        # Whitespace after markup is held with it. Whitespace before the answer is held too, because
        # a retry is impossible once the client has received content.
        return len(self._held) == 1 and (place is Place.REASONING or self._answering)

    def _render(
        self, place: Place, item: CheckedSegment, *, strip: bool, untouched: bool = False
    ) -> list[Text]:
        text = _text(item)
        if isinstance(item, Leak) and strip and (leaks := self._inspector.text(place).leaks):
            text = leaks.without_markup(item)
            self.removed_markup |= text != item.block.text
        elif isinstance(item, SpecialToken) and not untouched and self._removes(place, item):
            text, self.removed_markup = "", True
        return [Text(self._index, text, self._thinking or place is Place.REASONING)] if text else []

    def _removes(self, place: Place, token: SpecialToken) -> bool:
        if place is not Place.CONTENT or token.kind is TokenKind.CUSTOM:
            return False
        if token.kind is TokenKind.STRAY:
            return True
        self._thinking = token.kind is TokenKind.THINK_OPEN
        return True

    def _detect_unopened_thinking(self) -> None:
        """If `</think>` comes with no `<think>`, the prompt opened it: all before is thinking."""
        for place, item in self._held:
            if place is Place.CONTENT and isinstance(item, SpecialToken):
                if item.kind is TokenKind.THINK_CLOSE:
                    self._thinking = True
                if item.kind in (TokenKind.THINK_OPEN, TokenKind.THINK_CLOSE):
                    return

    def _cut(self, place: Place, good: int) -> None:
        """Drops the held text of a field after its first `good` characters."""
        kept: list[tuple[Place, CheckedSegment]] = []
        for where, item in self._held:
            if where is not place:
                kept.append((where, item))
                continue
            if good > 0:
                kept.append((where, item[:good] if isinstance(item, str) else item))
            good -= len(_text(item))
        self._held = kept


def _text(item: CheckedSegment) -> str:
    return item if isinstance(item, str) else (item.block if isinstance(item, Leak) else item).text


def _joined(texts: list[Text]) -> list[Text]:
    """Joins neighbours that belong to the same field, so that they need only one frame."""
    runs = groupby(texts, key=lambda text: (text.choice, text.reasoning))
    return [Text(i, "".join(text.text for text in run), reasoning) for (i, reasoning), run in runs]
