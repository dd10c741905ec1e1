"""Reads from a response's token counts whether it used the prefix cache. No I/O."""

from enum import StrEnum

from .deltas import Usage
from .routes import ApiFormat

_ZERO_BY_DEFAULT = (ApiFormat.RESPONSES, ApiFormat.MESSAGES)
"""These may give a count of zero where the engine reports none."""


class CacheUse(StrEnum):
    HIT = "hit"
    MISS = "miss"
    UNKNOWN = "unknown"


class CacheReporting:
    """Learns in which formats one launch of an engine reports cached tokens.

    Without `--enable-cache-report`, only `/generate` does. With it, some releases leave out a count
    of zero. So a missing count is a miss only where the engine is known to report.
    """

    def __init__(self) -> None:
        self._reporting: set[str] = {ApiFormat.GENERATE}

    def reports(self, api: str) -> bool:
        return api in self._reporting

    def read(self, api: str, usage: Usage, *, has_flag: bool = False) -> CacheUse:
        """`has_flag` says that the engine is known to run with `--enable-cache-report`."""
        cached = usage.cached_tokens
        if cached or (cached == 0 and api not in _ZERO_BY_DEFAULT):
            self._reporting.add(api)
        if cached:
            return CacheUse.HIT
        has_counts = cached == 0 or usage.prompt_tokens is not None
        return CacheUse.MISS if has_counts and (has_flag or self.reports(api)) else CacheUse.UNKNOWN
