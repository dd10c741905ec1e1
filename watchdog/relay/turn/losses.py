"""What has gone wrong for one request so far. No I/O; the time is passed in."""

import math

from ..http.upstream_connection import UpstreamFailure
from .failure_policy import MAX_RESENDS

RESEND_DELAY = 1.0
"""Seconds before the next attempt, in which the health monitor can notice a failed engine."""
_MAX_DOUBLINGS = 5


class Losses:
    def __init__(self) -> None:
        self.resends = 0
        """How often an engine has lost it, after it may have read it."""
        self.refusals = 0
        """How often a router has refused it while no outage was known."""
        self.delay = RESEND_DELAY
        """How long to wait before the next attempt."""
        self._fallback_failures = 0
        self._fallback_at = -math.inf

    def add(self, failure: UpstreamFailure, *, outage_known: bool) -> None:
        self.resends += failure.delivered
        self.delay = RESEND_DELAY
        if failure.refused and not outage_known:
            self.delay *= 2**self.refusals
            self.refusals += 1

    def note_fallback_failure(self, now: float) -> None:
        self._fallback_failures += 1
        self._fallback_at = now + RESEND_DELAY * 2 ** min(self._fallback_failures, _MAX_DOUBLINGS)

    def rule_out_fallback(self) -> None:
        self._fallback_at = math.inf

    def may_move(self, now: float) -> bool:
        """A request's last try is kept for its own engine, so that a fallback cannot fail it."""
        return self.resends < MAX_RESENDS and now >= self._fallback_at
