"""Counts an engine's recent responses for the status.

Unlike the spike detector, it counts a bad response whoever's fault it is, and it includes the
responses that the previous process stored. No spike is decided on these counts.
"""

import time
from dataclasses import replace

from ..common.window import BUCKETS, Window
from ..store.reader import Selection, Store


class RecentQuality:
    def __init__(self, seconds: float) -> None:
        self._all, self._tools = Window(seconds), Window(seconds)

    def resize(self, seconds: float) -> None:
        self._all.seconds = self._tools.seconds = seconds

    def load(self, store: Store, engine: str) -> None:
        """Call it before the first `add`."""
        seconds, now = self._all.seconds, time.time()
        to_monotonic, where = time.monotonic() - now, Selection(engine, now - seconds, now)
        for window, selection in (self._all, where), (self._tools, replace(where, min_tools=1)):
            for count in store.series(seconds / BUCKETS, selection):
                window.add(count.key + to_monotonic, count.bad, count.total)

    def add(self, now: float, *, is_bad: bool, has_tools: bool) -> None:
        self._all.add(now, is_bad)
        if has_tools:
            self._tools.add(now, is_bad)

    def status(self, now: float) -> dict[str, float]:
        every, with_tools = self._all.rate(now), self._tools.rate(now)
        return {
            "window": self._all.seconds,
            "responses": every.total,
            "bad": every.bad,
            "tool_responses": with_tools.total,
            "tool_bad": with_tools.bad,
        }
