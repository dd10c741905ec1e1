"""Times the model loads outside the watchdog's own restarts. No I/O and no clock."""

from ..checks.health.assessment import FAILED_STATES, State

_SHORTEST_PART = 10.0
"""An engine that is found running is also `starting`, until it has answered its first probes."""


class LoadTimer:
    def __init__(self, now: float) -> None:
        self._watched_since = now
        """A process that has started since then has been watched through its whole load."""
        self._starting_since: float | None = None
        self._launched_at: float | None = None

    def launched(self, now: float) -> None:
        """The watchdog itself has started the engine."""
        self._launched_at = self._starting_since = now

    def reset(self, now: float) -> None:
        """Forget the load that is under way, because it is over or a restart has timed it."""
        self._watched_since, self._starting_since, self._launched_at = now, None, None

    def observe(self, state: State, now: float) -> None:
        if state in FAILED_STATES:
            self._starting_since = self._launched_at = None
        elif state is State.STARTING and self._starting_since is None:
            self._starting_since = now

    def served(
        self, process_started_at: float | None, known: float | None, now: float
    ) -> float | None:
        """The seconds of the load that has just ended, or None if there is nothing to learn.

        If its beginning was not seen, the part that was counts only if it is longer than `known`.
        """
        seen_since, began = self._starting_since, self._launched_at
        if began is None and (process_started_at or 0) > self._watched_since:
            began = process_started_at
        self.reset(now)
        if seen_since is None:
            return None
        if began is not None:
            return now - began
        return now - seen_since if now - seen_since > max(known or 0, _SHORTEST_PART) else None
