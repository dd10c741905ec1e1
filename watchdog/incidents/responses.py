"""Counts one engine's recent responses, for its spike detector, its metrics and its status."""

import time
from dataclasses import replace
from typing import Any

from prometheus_client import Gauge

from ..checks.rates.settings import SpikeSettings
from ..checks.rates.spikes import SpikeDetector, TrafficKind
from ..common.window import BUCKETS, Window
from ..inspection.judge.blame import engine_fault
from ..inspection.judge.judgement import Judgement
from ..store.reader import Selection, Store


class RecentResponses:
    """The status counts a bad response whoever's fault it is, and those of the previous process.

    The detector counts neither, so the status has windows of its own.
    """

    def __init__(self, engine: str, settings: SpikeSettings, bad_share: Gauge) -> None:
        self.detector = SpikeDetector(settings)
        self._engine, self._bad_share = engine, bad_share
        self._all, self._tools = Window(settings.window), Window(settings.window)
        self.show_bad_share()

    def reconfigure(self, settings: SpikeSettings) -> None:
        self.detector.reconfigure(settings)
        self._all.seconds = self._tools.seconds = settings.window

    def load(self, store: Store) -> None:
        """Call it before the first `add`."""
        seconds, now = self._all.seconds, time.time()
        to_monotonic, where = time.monotonic() - now, Selection(self._engine, now - seconds, now)
        for window, selection in (self._all, where), (self._tools, replace(where, min_tools=1)):
            for count in store.series(seconds / BUCKETS, selection):
                window.add(count.key + to_monotonic, count.bad, count.total)

    def add(self, judgement: Judgement, dp_rank: int | None) -> None:
        now, is_bad, has_tools = time.monotonic(), judgement.bad, judgement.request.tools > 0
        self._all.add(now, is_bad)
        if has_tools:
            self._tools.add(now, is_bad)
        fault = engine_fault(judgement) if is_bad else None
        self.detector.add(
            now,
            TrafficKind(has_tools, dp_rank),
            fault.cause.value if fault else None,
            has_calls=not is_bad and any(choice.output.calls for choice in judgement.choices),
            excused=is_bad and not fault,
        )

    def show_bad_share(self) -> None:
        for requests, alarm in ("all", self.detector.all), ("tools", self.detector.tools):
            share = alarm.window.rate(time.monotonic()).share
            self._bad_share.labels(self._engine, requests).set(share)

    def status(self) -> dict[str, Any]:
        every, with_tools = self._all.rate(now := time.monotonic()), self._tools.rate(now)
        return {
            "window": self._all.seconds,
            "responses": every.total,
            "bad": every.bad,
            "tool_responses": with_tools.total,
            "tool_bad": with_tools.bad,
            "spiking": self.detector.firing,
        }
