"""What is remembered about one engine. Times are readings of `time.monotonic`."""

from typing import Self

import msgspec
from msgspec.structs import replace

from .settings import Remedy

MAX_ATTEMPTS = 500
"""This holds the largest budget of every remedy. Only the latest manual restart is kept."""
MAX_LOAD_TIMES = 5


class RemedyAttempt(msgspec.Struct, frozen=True):
    remedy: Remedy
    at: float
    ended_at: float
    manual: bool = False


class RestartHistory(msgspec.Struct, frozen=True):
    attempts: tuple[RemedyAttempt, ...] = ()
    """Oldest first."""
    uncured: int = 0
    """Automatic restarts since the engine last served."""
    gave_up: bool = False
    paused_until: float | None = None
    pause_reason: str = ""
    load_times: tuple[float, ...] = ()
    """How many seconds its last few loads took, oldest first."""

    @property
    def load_time(self) -> float | None:
        return max(self.load_times, default=None)

    def loaded(self, seconds: float) -> Self:
        return replace(self, load_times=(*self.load_times, round(seconds, 1))[-MAX_LOAD_TIMES:])

    def attempted(self, remedy: Remedy, now: float, *, manual: bool = False) -> Self:
        """The history with a new attempt. It must be on disk before the action begins."""
        kept = [old for old in self.attempts if not (manual and old.manual)]
        if len(kept) >= MAX_ATTEMPTS:
            kinds = [old.remedy for old in kept]
            del kept[kinds.index(max(kinds, key=kinds.count))]
        return replace(
            self,
            attempts=(*kept, RemedyAttempt(remedy, now, now, manual)),
            uncured=self.uncured + (remedy is Remedy.RESTART and not manual),
        )

    def withdrawn(self) -> Self:
        """Take back the automatic attempt that was just recorded, since it was not made."""
        *earlier, last = self.attempts
        uncured = max(self.uncured - (last.remedy is Remedy.RESTART), 0)
        return replace(self, attempts=tuple(earlier), uncured=uncured)

    def ended(self, now: float) -> Self:
        *earlier, last = self.attempts
        return replace(self, attempts=(*earlier, replace(last, ended_at=now)))

    def served(self) -> Self:
        return replace(self, uncured=0, gave_up=False)

    def given_up(self) -> Self:
        return replace(self, gave_up=True)

    def paused(self, until: float | None, reason: str = "") -> Self:
        return replace(self, paused_until=until, pause_reason=reason)

    def is_paused(self, now: float) -> bool:
        return self.paused_until is not None and now < self.paused_until

    def last(self, remedy: Remedy) -> RemedyAttempt | None:
        return next((old for old in reversed(self.attempts) if old.remedy is remedy), None)

    def count(self, remedy: Remedy, since: float) -> int:
        """Count automatic attempts. An operator's restarts do not spend the budget."""
        return sum(
            old.remedy is remedy and old.at >= since and not old.manual for old in self.attempts
        )

    def shifted(self, seconds: float, latest: float) -> Self:
        """The same history on another clock, with no attempt later than `latest`."""

        def shift(moment: float) -> float:
            return min(moment + seconds, latest)

        attempts = [replace(a, at=shift(a.at), ended_at=shift(a.ended_at)) for a in self.attempts]
        paused_until = None if self.paused_until is None else self.paused_until + seconds
        return replace(self, attempts=tuple(attempts), paused_until=paused_until)
