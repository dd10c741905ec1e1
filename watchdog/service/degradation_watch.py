"""Feeds one engine's degradation detector from its relay and its schedulers' statistics."""

import asyncio
from collections.abc import Callable
from pathlib import PurePosixPath
from statistics import median
from time import monotonic

from prometheus_client import CollectorRegistry

from ..checks.health.assessment import HealthReason, State
from ..checks.health.monitor import Monitor
from ..checks.pace.detector import STREAMS, Detector
from ..checks.pace.pace import BatchLoad, PaceSample
from ..checks.pace.settings import DegradedSettings
from ..common.metrics import Families
from ..common.rate import Rate
from ..common.traffic import Traffic
from ..engine.loads import MAX_RANKS
from ..relay.backends.backend import Backend
from ..relay.metrics import TokenGapHistogram
from .lost_watch import LostWatch

_INTERVAL = 2.0
_FEWEST_GAPS, _LEAST_SECONDS = 4, 0.05
_SMALL_PROMPTS = 4096
"""Bytes that are added to the prompts' total size, so that all small loads count as alike."""
_SMALL_CONTEXT = 1024
"""The same in tokens."""
_ABORTING_CALLS = ("/abort_request", "/pause")
_ORDINARY_WORK = (HealthReason.QUEUE_FULL, HealthReason.TOOL_CALL, HealthReason.LONG_PREFILL)
"""An engine that is busy for these reasons should still decode at its usual pace."""


class DegradationMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        make = Families(registry, "engine")
        self.failed = make.gauge(
            "failed_ratio",
            "The share of the last minute's generation requests that got a server error or were "
            "aborted.",
        )
        self.slowdown = make.gauge(
            "slowdown_ratio",
            "The time between tokens over the engine's own record at like load. 1 is usual.",
        )


class DegradationWatch:
    def __init__(
        self,
        monitor: Monitor,
        backend: Backend,
        gaps: TokenGapHistogram,
        settings: DegradedSettings,
        metrics: DegradationMetrics,
        partner_is_out: Callable[[], bool],
    ) -> None:
        self.detector = Detector(settings)
        self._monitor, self._backend, self._gaps = monitor, backend, gaps
        self._partner_is_out = partner_is_out
        self.lost = LostWatch(monitor, backend)
        self._failed = metrics.failed.labels(monitor.name)
        self._slowdown = metrics.slowdown.labels(monitor.name)
        self._slowdown.set(1)
        self._sampled_at = monotonic()
        self._loads: list[BatchLoad] = []
        """The load at each tick since the gaps between tokens were last sampled."""

    def status(self) -> dict[str, object] | None:
        found = self.detector.degradation
        return {"reason_code": found.symptom, "summary": found.summary} if found else None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            self._sample(now := monotonic())
            self._sampled_at = now
            # A long stall may turn out to be a wedge, which has its own page.
            if self._monitor.assessment.stalled_for < self._monitor.settings.wedged_after / 2:
                self.detector.judge(now)
            self._failed.set(self.detector.failed_share(now))
            self._slowdown.set(self.detector.slowdown(now))

    def _sample(self, now: float) -> None:
        assessment, traffic = self._monitor.assessment, self._backend.traffic()
        failed, aborted, succeeded = self._backend.take_outcomes()
        if not assessment.ready or self._partner_is_out():
            self.detector.note_outage()
        elif assessment.state is not State.BUSY or assessment.reason in _ORDINARY_WORK:
            if not _aborted_on_purpose(traffic, self._sampled_at - _INTERVAL):
                failed += aborted
            self.detector.add_requests(now, Rate(failed, failed + succeeded))
            if self.detector.settings.enabled:
                self.detector.add_losses(now, *self.lost.look(now, served=succeeded))
            else:
                self.lost.forget()
            self._sample_ranks()
            self._sample_streams(traffic, now)
            return
        self.lost.forget()
        self._gaps.forget_typical()
        self._loads.clear()

    def _sample_ranks(self) -> None:
        by_rank = self._monitor.decode_steps()
        if (identity := self._monitor.identity) and identity.model_path:
            # Until its schedulers have reported, every engine seems to have one rank.
            ranks = self._monitor.probe_window().dp_ranks if by_rank else range(MAX_RANKS)
            self.detector.note_engine(PurePosixPath(identity.model_path).name, ranks)
        for rank, steps in by_rank.items():
            if steps.at > self._sampled_at:
                load = BatchLoad(max(steps.batch, 1.0), steps.context + _SMALL_CONTEXT)
                self.detector.add_sample(rank, PaceSample(steps.at, load, steps.seconds))

    def _sample_streams(self, traffic: Traffic, now: float) -> None:
        if requests := traffic.requests:
            context = sum(request.size for request in requests) + _SMALL_PROMPTS
            waiting = sum(r.size for r in requests if r.streamed and r.last_output is None)
            load = BatchLoad(len(requests), context, waiting + 4 * _SMALL_PROMPTS)
            self._loads = [*self._loads[-30:], load]
        if (gap := self._gaps.take_typical(_FEWEST_GAPS, _LEAST_SECONDS)) is not None:
            # The load is unknown if no tick saw the requests, or if they may be at the fallback.
            if self._loads and not self._backend.in_trouble:
                load = BatchLoad(*map(median, zip(*self._loads, strict=True)))
                self.detector.add_sample(STREAMS, PaceSample(now, load, gap))
            self._loads.clear()


def _aborted_on_purpose(traffic: Traffic, since: float) -> bool:
    calls = (call for call in traffic.admin_calls if call.path.startswith(_ABORTING_CALLS))
    return any(call.accepted and call.known_at >= since for call in calls)
