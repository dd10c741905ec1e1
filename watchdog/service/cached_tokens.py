"""Tells the remedies whether a response used the prefix cache. No I/O."""

from ..wire.cache_use import CacheReporting, CacheUse
from ..wire.deltas import Usage


class CachedTokens:
    def __init__(self) -> None:
        self._reporting = CacheReporting()

    def on_launch(self) -> None:
        self._reporting = CacheReporting()

    def were_read(self, api: str, usage: Usage, *, reported: bool) -> bool | None:
        """None if the response cannot tell. `reported`: the engine has `--enable-cache-report`."""
        use = self._reporting.read(api, usage, has_flag=reported)
        return None if use is CacheUse.UNKNOWN else use is CacheUse.HIT
