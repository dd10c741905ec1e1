"""Follows one engine through its outages, and reports how long each phase took."""

import math
from collections.abc import Callable, Mapping

from ..checks.health.assessment import OUT_STATES, Assessment, State
from ..common.traffic import Traffic
from .outage import Phase, beginning, describe, ending


class OutageTimer:
    """The engine's state sets the phase, except during a restart, which reports its own steps.

    It reads no clock, since every call is given its time.
    """

    def __init__(
        self, traffic: Callable[[], Traffic], on_end: Callable[[Mapping[Phase, float]], None]
    ) -> None:
        self._traffic, self._on_end = traffic, on_end
        self._phase: Phase | None = None
        """None between outages. A phase can come twice, as when the first restart fails."""
        self._since = 0.0
        """When the present phase began."""
        self._spent: dict[Phase, float] = {}
        """The seconds of each phase before that. Every moment belongs to exactly one."""
        self._restarting = False
        self._last_end: float | None = None
        """When the last outage ended. None until it has served, as the first load is no outage."""

    @property
    def awaits_token(self) -> bool:
        return self._phase is Phase.RESUMING

    def observe(self, assessment: Assessment, served: bool, now: float) -> None:
        if self._restarting:
            return
        state = assessment.state
        if self._last_end is None and assessment.ready:
            self._last_end = -math.inf
        self._end_if_over(now)
        if state in OUT_STATES:
            if self._phase is None and self._last_end is not None:
                began = beginning(self._traffic(), assessment.stalled_for, now)
                self._begin(Phase.DETECTING, max(began, self._last_end))
            self._enter(Phase.LOADING if state is State.STARTING else Phase.WAITING, now)
        elif self._phase and served:
            # A wedge that is now taken for a long step has not ended until progress is seen.
            loaded = state is State.BUSY and self._phase is Phase.LOADING
            if state is State.HEALTHY or loaded:
                self._enter(Phase.RESUMING, now)

    def restart_began(self, decided_at: float, now: float) -> None:
        """The restart that was decided at `decided_at` now begins to stop the old engine."""
        self._end_if_over(now)
        if self._phase is None and self._last_end is not None:
            # The engine was serving, and may have delivered tokens while it was drained.
            began = max(decided_at, self._traffic().last_output or decided_at)
            self._begin(Phase.PREPARING, began)
        self._enter(Phase.PREPARING, decided_at)
        self._enter(Phase.STOPPING, now)
        self._restarting = True

    def old_engine_ended(self, at: float) -> None:
        self._enter(Phase.LOADING, at)

    def restart_succeeded(self, now: float) -> str:
        """Returns the figures so far as a sentence, which is empty if there was no outage."""
        self._restarting = False
        self._enter(Phase.RESUMING, now)
        return describe(self._spent) if self._phase else ""

    def restart_failed(self, now: float) -> None:
        self._restarting = False
        self._enter(Phase.WAITING, now)

    def _begin(self, phase: Phase, at: float) -> None:
        self._phase, self._since, self._spent = phase, at, dict.fromkeys(Phase, 0.0)

    def _enter(self, phase: Phase, at: float) -> None:
        """Does nothing between outages. A time before the present phase counts as its start."""
        if self._phase and self._phase is not phase:
            at = max(at, self._since)
            self._spent[self._phase] += at - self._since
            self._phase, self._since = phase, at

    def _end_if_over(self, now: float) -> None:
        if self.awaits_token and (end := ending(self._traffic(), self._since, now)) is not None:
            self._spent[Phase.RESUMING] += end - self._since
            self._phase, self._last_end = None, end
            self._on_end(self._spent)
