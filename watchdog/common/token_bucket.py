"""A token bucket whose rate and capacity may change at each refill. The time is passed in."""


class TokenBucket:
    def __init__(self, tokens: float, now: float) -> None:
        self.tokens = tokens
        self.refilled_at = now

    def refill(self, now: float, *, rate: float, capacity: float) -> None:
        """Add `rate` tokens for each second since the last refill, up to `capacity`."""
        earned = rate * max(now - self.refilled_at, 0)
        self.tokens = min(self.tokens + earned, capacity)
        self.refilled_at = now

    def take(self, tokens: float = 1) -> None:
        """It may overdraw, and later refills then pay the debt first."""
        self.tokens -= tokens
