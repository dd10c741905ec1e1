"""How many tokens the routine probes may have the engine compute. The time is passed in."""

from .settings import IntegritySettings

_SAVED_MINUTES = 2
"""Unused allowance is kept for this long, so that it cannot pile up into a flood."""


class Budget:
    """Each minute allows the floor, or the share of clients' tokens if that is more.

    A probe's cost is known only afterwards, so it may overdraw. The next one then waits.
    """

    def __init__(self, settings: IntegritySettings, now: float) -> None:
        self.settings = settings
        self._left = float(settings.token_floor)
        self._minute_began = now
        self._client_tokens = 0

    def note_client_tokens(self, tokens: int) -> None:
        self._client_tokens += tokens

    def spend(self, tokens: int) -> None:
        self._left -= tokens

    def allows(self, now: float) -> bool:
        if (minutes := (now - self._minute_began) / 60) >= 1:
            settings = self.settings
            earned = max(settings.token_floor * minutes, settings.token_share * self._client_tokens)
            self._left = min(self._left + earned, _SAVED_MINUTES * earned / minutes)
            self._minute_began, self._client_tokens = now, 0
        return self._left > 0
