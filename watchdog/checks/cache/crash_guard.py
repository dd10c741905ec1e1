"""Stops probes or audits that seem to bring their engine down. The time is passed in.

Logprobs take a path through the engine that most traffic does not, and some releases crash on it.
Without this guard, such an engine would be restarted and crashed again until recovery gave up.
"""

import math

_SOON_AFTER = 10.0
_HARMLESS_ANSWERS = 20
"""An engine that has answered this many probes since its last outage can bear them."""


class CrashGuard:
    def __init__(self, crashes: int = 0, what: str = "probes") -> None:
        self._answers, self._crashes, self._what = 0, crashes, what
        self._blamed_until = -math.inf
        """An outage that begins before this time is blamed on a probe."""
        self._in_outage = False

    @property
    def objection(self) -> str | None:
        if self._crashes < 2:
            return None
        return (
            f"The engine failed twice in a row during one of its first {self._what}, so they are "
            "off until an integrity setting is changed."
        )

    def crashes_to_store(self, now: float) -> int:
        """An unanswered probe counts as a crash, since the watchdog may die with the engine."""
        return self._crashes + self._is_to_blame(now)

    def note_probe_withdrawn(self) -> None:
        self._blamed_until = -math.inf

    def note_probe_sent(self) -> None:
        self._blamed_until = math.inf

    def note_probe_ended(self, now: float) -> None:
        """A crash breaks the probe's connection a little before the outage is known."""
        self._blamed_until = min(self._blamed_until, now + _SOON_AFTER)

    def note_answer(self) -> None:
        self._answers, self._blamed_until = self._answers + 1, -math.inf
        self._in_outage = False
        if self._answers >= _HARMLESS_ANSWERS:
            self._crashes = 0

    def note_recovery(self) -> None:
        self._in_outage = False

    def note_outage(self, now: float) -> None:
        """It may be called many times for one outage, in which the engine may also look busy."""
        self._crashes += self._is_to_blame(now)
        self._answers, self._blamed_until, self._in_outage = 0, -math.inf, True

    def _is_to_blame(self, now: float) -> bool:
        at_risk = now <= self._blamed_until and self._answers < _HARMLESS_ANSWERS
        return at_risk and not self._in_outage
