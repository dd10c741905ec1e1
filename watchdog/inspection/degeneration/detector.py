"""Watches one text for degeneration, in bounded memory.

Checks run at fixed offsets and at the end, so the result does not depend on how the text is split.
"""

from dataclasses import replace

from ..exemptions import PromptExemptions
from ..verdicts import Cause, Excerpt, Finding, Place
from .gibberish import find_gibberish
from .repetition import BOUND, WINDOW, Repeat, repetition, repetition_at_limit

STRIDE = 1024
"""Characters between two checks."""
_OVERLAP = 128
_SHORTEST = 24
"""Text shorter than this is not checked at all."""
_PROBE = 48
"""How many visible characters of gibberish are looked up in the prompt."""


class DegenerationDetector:
    __slots__ = (
        "_call", "_exemptions", "_onset", "_pending", "_place", "_window", "finding", "loop_period",
        "runaway_from", "salad_since", "seen",
    )  # fmt: skip

    def __init__(self, place: Place, exemptions: PromptExemptions, call: int | None = None) -> None:
        self.finding: Finding | None = None
        self.loop_period = 0
        """Not 0 if the finding is a loop of exact copies, which lasts to the end of the text."""
        self.runaway_from: int | None = None
        """Set once a repetition has passed its bound: the length of the text's good beginning."""
        self.salad_since: int | None = None
        """Where the attribute salad began, while it goes on."""
        self.seen = 0
        self._place = place
        self._call = call
        self._exemptions = exemptions
        self._window = self._pending = ""
        self._onset: tuple[Finding, int] | None = None
        """While the text repeats: the finding that it would be, and where its second copy began."""

    @property
    def is_repeating(self) -> bool:
        return self._onset is not None

    def feed(self, text: str) -> None:
        self._pending = pending = self._pending + text
        if len(pending) < STRIDE:
            return
        whole = len(pending) - len(pending) % STRIDE
        self._pending = pending[whole:]
        for start in range(0, whole, STRIDE):
            self._append(pending[start : start + STRIDE])
            if self.runaway_from is None:
                self._follow_repetition()
                self._check_gibberish(at_limit=False)

    def finish(self, *, at_limit: bool) -> None:
        self._append(self._pending)
        self._pending = ""
        if self.seen < _SHORTEST or self.runaway_from is not None:
            return
        if at_limit and (repeat := repetition_at_limit(self._window)):
            self._record_repeat(repeat, (self._onset or self._onset_of(repeat))[0])
        self._check_gibberish(at_limit=at_limit)

    def _append(self, text: str) -> None:
        self.seen += len(text)
        self._window = (self._window + text)[-WINDOW:]

    def _follow_repetition(self) -> None:
        repeat = repetition(self._window, STRIDE) if self.seen > STRIDE else None
        self._onset = repeat and (self._onset or self._onset_of(repeat))
        if repeat and self._onset and self.seen - self._onset[1] > BOUND:
            self._record_repeat(repeat, self._onset[0])
            self.runaway_from = self._onset[1]

    def _onset_of(self, repeat: Repeat) -> tuple[Finding, int]:
        start = self.seen - repeat.length
        first_copy = 0 if repeat.cause is Cause.FLOOD else repeat.period
        return self._finding(repeat.cause, start, ""), start + first_copy

    def _record_repeat(self, repeat: Repeat, onset: Finding) -> None:
        if self.finding is None:
            length, self.loop_period = self.seen - onset.offset, repeat.period
            detail = f"nothing new in {length} characters"
            if repeat.period:
                detail = f"{length // repeat.period} repeats of {repeat.period} characters"
            self.finding = replace(onset, cause=repeat.cause, detail=detail)

    def _check_gibberish(self, *, at_limit: bool) -> None:
        if self.finding and self.finding.cause is not Cause.ATTRIBUTE_SALAD:
            return
        text = self._window[-2 * STRIDE :]
        found = find_gibberish(text, STRIDE + _OVERLAP, at_limit=at_limit)
        if found and self._exemptions.echoed("".join(text[found.typical :].split())[:_PROBE]):
            found = None
        start = self.seen - len(text) + found.start if found else 0
        if found and self.finding is None:
            self.finding = self._finding(found.cause, start, found.detail)
        if not found or found.cause is not Cause.ATTRIBUTE_SALAD:
            self.salad_since = None
        elif self.salad_since is None:
            self.salad_since = start

    def _finding(self, cause: Cause, offset: int, detail: str) -> Finding:
        excerpt = Excerpt.around(self._window, len(self._window) - (self.seen - offset))
        return Finding(cause, self._place, offset, excerpt, detail, self._call)
