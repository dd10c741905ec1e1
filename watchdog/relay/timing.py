"""The relay's own intervals, in seconds. They are no settings, but tests pass shorter ones."""

from typing import NamedTuple


class RelayTiming(NamedTuple):
    resend_delay: float = 1.0
    """Before the next attempt, so that health can notice a failed engine."""
    sweep: float = 1.0
    """Between two checks of every request's time limits."""
    divert: float = 0.1
    """Between two rounds of taking requests away from an engine in trouble."""
    divert_idle: float = 0.5
    """Between two looks at an engine that is not in trouble."""
    repair_slice: float = 0.001
    """For which repair works on one response, before the other streams get a turn."""
