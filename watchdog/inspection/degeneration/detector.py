"""Watches one text for degeneration, in bounded memory.

Checks run at fixed offsets and at the end, so the result does not depend on how the text is split.
"""

from dataclasses import replace

from ..exemptions import PromptExemptions
from ..verdicts import Cause, Excerpt, Finding, Place
from . import floods, loops, wobble
from .gibberish_watch import GibberishWatch
from .wanted import Explained, wanted_by

STRIDE = 256
"""Characters between two checks for an exact loop. The costlier checks use `WIDE_STRIDE`."""
WIDE_STRIDE = 1024
WINDOW = 4 * loops.MAX_PERIOD + WIDE_STRIDE
_OVERLAP = 128
_SHORTEST = 24
"""Text shorter than this is not checked at all."""
_CLOSING = 48
"""How many characters may follow a loop at the end of the text without hiding it."""
_MIN_WINDOW = loops.SEARCH_DISTANCE + _CLOSING
_REWORDED_SPAN = 3072
_REWORDED_SPAN_AT_LIMIT = 1280
_RECOVERED = 512
"""A model that writes this much after a repetition, and then ends its turn, has got over it."""


class DegenerationDetector:
    __slots__ = (
        "_call", "_exemptions", "_gibberish", "_loop", "_near", "_pending", "_place",
        "_repeated_until", "_runaway_chars", "_window", "finding", "repeat", "runaway_from", "seen",
    )  # fmt: skip

    def __init__(
        self,
        place: Place,
        exemptions: PromptExemptions,
        runaway_chars: int,
        call: int | None = None,
    ) -> None:
        self.finding: Finding | None = None
        self.runaway_from: int | None = None
        """Set once the text has certainly degenerated: the length of its good beginning."""
        self.repeat: loops.Repeat | None = None
        """The exact repeat that ended the text at the last check, however short it was."""
        self.seen = 0
        self._place = place
        self._call = call
        self._exemptions = exemptions
        self._runaway_chars = runaway_chars
        self._window = ""
        self._pending = ""
        self._gibberish = GibberishWatch(exemptions)
        self._loop: tuple[int, int] | None = None
        """The period and the start of the exact loop that is going on."""
        self._near: tuple[int, int, bool] | None = None
        """The start and the end of the last near-loop, and whether it looked like data."""
        self._repeated_until: int | None = 0
        """Where a repetition was last at fault. None once there has been gibberish."""

    def feed(self, text: str) -> None:
        self._pending = pending = self._pending + text
        if len(pending) < STRIDE:
            return
        whole = len(pending) - len(pending) % STRIDE
        self._pending = pending[whole:]
        for start in range(0, whole, STRIDE):
            if self.runaway_from is not None:
                return
            self._append(pending[start : start + STRIDE])
            self._check_exact_loop(at_limit=False)
            if self.seen % WIDE_STRIDE == 0:
                self._run_wide_checks(at_limit=False)
                if len(self._window) > _MIN_WINDOW and not loops.recurs(self._window):
                    # The text is not looping, so older text is not needed.
                    self._window = self._window[-_MIN_WINDOW:]

    def suspect_period(self, within: int) -> int:
        """The period of the repeat that ends the text, or 0 if there is none to suspect.

        A repeat is suspect if it will certainly be a fault once it is `within` characters long,
        and the request does not ask for it. This changes no verdict.
        """
        repeat = self.repeat
        if repeat is None:
            return 0
        if self.runaway_from is not None:
            return repeat.period
        unit = self._window[-repeat.period :]
        grown = repeat._replace(length=max(repeat.length, repeat.threshold))
        excused = repeat.length >= repeat.threshold and self._repeated_until != self.seen
        if (
            repeat.threshold > within
            or excused
            or not (unit + self._pending).startswith(self._pending)
            or wanted_by(self._exemptions.context).explains(grown, unit) is not Explained.NO
        ):
            self.repeat = None
            return 0
        return repeat.period

    def finish(self, *, at_limit: bool) -> None:
        self._append(self._pending)
        self._pending = ""
        if self.seen < loops.SHORTEST_LOOP:
            if self.seen >= _SHORTEST:
                self._check_gibberish(self._window)
            return
        if self.finding is None and self.seen >= STRIDE + _CLOSING:
            # A few last words, or the quote that closes a string, must not hide a loop.
            self._window, closing = self._window[:-_CLOSING], self._window[-_CLOSING:]
            self.seen -= _CLOSING
            self._check_exact_loop(at_limit=False)
            self._append(closing)
        if self.runaway_from is None:
            self._check_exact_loop(at_limit=at_limit)
            self._run_wide_checks(at_limit=at_limit)
        until = self._repeated_until
        recovered = until is not None and self.seen - until >= _RECOVERED and not at_limit
        if self.finding and recovered and self.runaway_from is None:
            self.finding = replace(self.finding, doubtful=True)

    def _append(self, text: str) -> None:
        self.seen += len(text)
        self._window = self._window[-WINDOW:] + text

    def _run_wide_checks(self, *, at_limit: bool) -> None:
        window = self._window
        self._check_gibberish(window[-WIDE_STRIDE - _OVERLAP :])
        if len(window) >= 768 and self._loop is None:
            self._check_near_loop(at_limit=at_limit)

    def _check_exact_loop(self, *, at_limit: bool) -> None:
        window = self._window
        repeat = floods.blank_flood(window) or loops.exact_loop(window)
        if repeat is None:
            self._loop = self.repeat = None
            return
        self.repeat = repeat = floods.allow_for_padding(repeat, window)
        # A long loop may have begun before the window does, so its start is remembered.
        start = self.seen - repeat.length
        if self._loop and self._loop[0] == repeat.period and repeat.length >= WINDOW:
            start = min(start, self._loop[1])
        self._loop = (repeat.period, start) if repeat.length >= 768 else None
        self._judge(repeat, start, self._runaway_chars, at_limit=at_limit)

    def _check_near_loop(self, *, at_limit: bool) -> None:
        window = self._window
        repeat = (
            loops.counted_loop(window[-4096:])
            or wobble.wobbling_loop(window, wobble.SPAN)
            or (wobble.wobbling_loop(window, wobble.SPAN_AT_LIMIT) if at_limit else None)
            or loops.reworded_loop(window, _REWORDED_SPAN_AT_LIMIT if at_limit else _REWORDED_SPAN)
        )
        if repeat is None:
            return
        start = self.seen - repeat.length
        if self._near and start <= self._near[1] + _OVERLAP and repeat.data == self._near[2]:
            # It reaches back to what an earlier check saw, so it is the same loop.
            start = min(start, self._near[0])
        self._near = start, self.seen, repeat.data
        self._judge(repeat, start, 4 * self._runaway_chars, at_limit=at_limit)

    def _judge(self, repeat: loops.Repeat, start: int, runaway: int, *, at_limit: bool) -> None:
        length = self.seen - start
        if length < (repeat.threshold_at_limit if at_limit else repeat.threshold):
            return
        explained = self._explained(repeat._replace(length=length))
        if explained is Explained.YES or (explained is Explained.IF_IT_ENDS and not at_limit):
            return
        doubtful = repeat.doubtful or explained is not Explained.NO
        detail = f"{length // repeat.period} repeats of {repeat.period} characters"
        self._record(repeat.cause, start, detail, doubtful=doubtful)
        if doubtful:
            return
        if self._repeated_until is not None:
            self._repeated_until = self.seen
        if length >= max(repeat.threshold, runaway):
            self.runaway_from = start + (0 if repeat.flood else repeat.period)

    def _explained(self, repeat: loops.Repeat) -> Explained:
        wanted = wanted_by(self._exemptions.context)
        explained = wanted.explains(repeat, repeat.unit or self._window[-repeat.period :])
        if explained is Explained.YES or not wanted.could_echo(repeat.length):
            return explained
        at = max(len(self._window) - repeat.length, 0)
        if self._exemptions.echoed(self._window[at : at + min(repeat.length // 2, 4096)]):
            return Explained.YES
        # Once the lookups are used up, an echo can no longer be ruled out.
        return max(explained, Explained.PERHAPS) if self._exemptions.exhausted else explained

    def _check_gibberish(self, text: str) -> None:
        if found := self._gibberish.check(text, self.seen):
            self._record(found.cause, found.start, found.detail)
            self._repeated_until = None
            since = self._gibberish.certain_since
            if since is not None and self.seen - since >= self._runaway_chars:
                self.runaway_from = since

    def _record(self, cause: Cause, offset: int, detail: str, *, doubtful: bool = False) -> None:
        """Keeps the first finding, but lets a certain one replace a doubtful one."""
        if self.finding is None or (self.finding.doubtful and not doubtful):
            at = max(len(self._window) - (self.seen - offset), 0)
            excerpt = Excerpt.around(self._window, at)
            self.finding = Finding(
                cause, self._place, offset, excerpt, detail, self._call, doubtful
            )
