"""How many tokens routine probes and audits may have the engine compute. The time is passed in."""

from enum import Enum

from ...common.token_bucket import TokenBucket
from .settings import IntegritySettings

_SAVED_MINUTES = 2
"""Unused allowance is kept for this long, so that it cannot pile up into a flood."""


class Account(Enum):
    """Each has its own part of the allowance, so that one long prefill does not stop the others."""

    PROBES = "probes"
    CACHED_TURNS = "cached_turns"
    FRESH_TURNS = "fresh_turns"


_PARTS = {Account.PROBES: 0.25, Account.CACHED_TURNS: 0.5, Account.FRESH_TURNS: 0.25}


class Budget:
    """Each minute allows the floor, or the share of clients' tokens if that is more.

    A request's cost is known only afterwards, so it may overdraw. The next one then waits.
    """

    def __init__(self, settings: IntegritySettings, now: float) -> None:
        self.settings = settings
        self._per_minute: float = settings.token_floor
        self._buckets = {a: TokenBucket(settings.token_floor * _PARTS[a], now) for a in Account}
        self._client_tokens, self._counted_since = 0, now

    def note_client_tokens(self, tokens: int) -> None:
        self._client_tokens += tokens

    def spend(self, account: Account, tokens: int) -> None:
        self._buckets[account].take(tokens)

    def allows(self, account: Account, now: float) -> bool:
        self._refill(now)
        return self._buckets[account].tokens > 0

    def has_savings(self, account: Account, now: float) -> bool:
        """Whether it holds a minute's allowance, so that a doubt would still find some left."""
        self._refill(now)
        return self._buckets[account].tokens >= self._per_minute * _PARTS[account]

    def _refill(self, now: float) -> None:
        """An account that is full leaves its part to the others."""
        room = {account: _SAVED_MINUTES * self._per_minute * _PARTS[account] for account in Account}
        wanting = [account for account in Account if self._buckets[account].tokens < room[account]]
        for account, bucket in self._buckets.items():
            part = (
                _PARTS[account] / sum(map(_PARTS.__getitem__, wanting)) if account in wanting else 0
            )
            bucket.refill(now, rate=part * self._per_minute / 60, capacity=room[account])
        if (seconds := now - self._counted_since) >= 60:
            share = self.settings.token_share * self._client_tokens
            self._per_minute = max(self.settings.token_floor, share * 60 / seconds)
            self._client_tokens, self._counted_since = 0, now
