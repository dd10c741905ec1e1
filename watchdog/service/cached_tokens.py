"""Reads from a response's counts whether it used the prefix cache. No I/O."""

from ..wire.cache_salt import Bypass, judge_bypass
from ..wire.deltas import Usage
from ..wire.routes import ApiFormat


class CachedTokens:
    """Without `--enable-cache-report`, only `/generate` counts; the others give none, or zero."""

    def __init__(self) -> None:
        self._counting: set[str] = {ApiFormat.GENERATE}

    def on_launch(self) -> None:
        self._counting = {ApiFormat.GENERATE}

    def were_read(self, api: str, usage: Usage, *, reported: bool) -> bool | None:
        """None if the response cannot tell. `reported` says that the engine has that flag."""
        if usage.cached_tokens:
            self._counting.add(api)
            return True
        counts = reported or api in self._counting
        confirmed = counts and judge_bypass(usage, engine_counts=True) is Bypass.CONFIRMED
        return False if confirmed else None
