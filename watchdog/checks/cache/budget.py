"""How many tokens the routine probes may have the engine compute. The time is passed in."""

from ...common.token_bucket import TokenBucket
from .settings import IntegritySettings

_SAVED_MINUTES = 2
"""Unused allowance is kept for this long, so that it cannot pile up into a flood."""


class Budget:
    """Each minute allows the floor, or the share of clients' tokens if that is more.

    A probe's cost is known only afterwards, so it may overdraw. The next one then waits.
    """

    def __init__(self, settings: IntegritySettings, now: float) -> None:
        self.settings = settings
        self._bucket = TokenBucket(settings.token_floor, now)
        self._client_tokens = 0

    def note_client_tokens(self, tokens: int) -> None:
        self._client_tokens += tokens

    def spend(self, tokens: int) -> None:
        self._bucket.take(tokens)

    def allows(self, now: float) -> bool:
        if (seconds := now - self._bucket.refilled_at) >= 60:
            share = self.settings.token_share * self._client_tokens
            per_minute = max(self.settings.token_floor, share * 60 / seconds)
            self._bucket.refill(now, rate=per_minute / 60, capacity=_SAVED_MINUTES * per_minute)
            self._client_tokens = 0
        return self._bucket.tokens > 0
