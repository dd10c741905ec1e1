"""Inspects responses after they have been forwarded, in short slices between the loop's turns."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

import structlog

from ..common.logs import describe_fault
from ..judging.judge import Judge
from ..judging.judgement import Judgement
from ..judging.observer import Observer
from ..wire.api import Api
from .metrics import EngineMetrics, Unseen
from .settings import RelaySettings

log = structlog.get_logger()

BATCH = 8 * 1024
SLICE = 0.0005
"""Seconds of inspection after which the loop gets a turn."""
GATHER = 0.02
"""Seconds for which jobs gather. Done together they cost far less, since the caches are warm."""
MAX_JOBS = 8192
FAULT_LOG_INTERVAL = 10.0


class Circumstances(NamedTuple):
    api: Api
    concurrency: int
    dp_rank: int | None
    """From the request's header; one in the body is in the judgement."""
    replayed: bool
    client_key: bytes
    """Only so that it can be masked, should the text repeat it."""


Report = Callable[[Judgement, bytes, Circumstances], None]
"""Takes each judgement with its request's body."""


class Tap:
    """A copy of one response on its way to inspection."""

    __slots__ = ("api", "content_type", "dropped", "encoding", "observer", "pending", "request")

    def __init__(self, api: Api, request: bytes, content_type: str, encoding: str) -> None:
        self.api = api
        self.request = request
        self.content_type = content_type
        self.encoding = encoding
        self.pending = bytearray()
        self.observer: Observer | None = None
        self.dropped: Unseen | None = None


class _End(NamedTuple):
    complete: bool
    circumstances: Circumstances


class Inspector:
    def __init__(
        self,
        engine: str,
        judge: Judge,
        settings: RelaySettings,
        metrics: EngineMetrics,
        report: Report,
    ) -> None:
        self.judge = judge
        self.settings = settings
        self._engine = engine
        self._metrics = metrics
        self._report = report
        self._jobs: deque[tuple[Tap, bytes, _End | None]] = deque()
        self._backlog = 0
        self._requests_waiting = 0
        self._scheduled = False
        self._fault_logged_at = -FAULT_LOG_INTERVAL

    @property
    def idle(self) -> bool:
        return not self._jobs

    def flush(self, tap: Tap) -> None:
        """Queue what the tap has gathered."""
        pending, tap.pending = bytes(tap.pending), bytearray()
        for start in range(0, len(pending), 4 * BATCH):
            self._queue(tap, pending[start : start + 4 * BATCH], None)

    def close(self, tap: Tap, complete: bool, circumstances: Circumstances) -> None:
        if self._queue(tap, bytes(tap.pending), _End(complete, circumstances)):
            self._requests_waiting += len(tap.request)
        else:
            self.skip(tap.dropped or Unseen.OVERLOAD)

    def skip(self, reason: Unseen) -> None:
        self._metrics.not_inspected[reason].inc()

    def conclude(self, judgement: Judgement, request: bytes, circumstances: Circumstances) -> None:
        self._metrics.count(judgement, circumstances.concurrency)
        self._report(judgement, request, circumstances)

    def fault(self, error: Exception) -> None:
        self._metrics.inspection_errors.inc()
        if monotonic() - self._fault_logged_at >= FAULT_LOG_INTERVAL:
            self._fault_logged_at = monotonic()
            log.error("inspection failed", engine=self._engine, fault=describe_fault(error))

    def _queue(self, tap: Tap, data: bytes, end: _End | None) -> bool:
        if not tap.dropped and self._overloaded():
            self._drop(tap, Unseen.OVERLOAD)
        if tap.dropped:
            return False
        self._backlog += len(data)
        self._jobs.append((tap, data, end))
        self._schedule(GATHER)
        return True

    def _overloaded(self) -> bool:
        return (
            self._backlog >= self.settings.inspection_backlog
            or self._requests_waiting >= self.settings.keep_total
            or len(self._jobs) >= MAX_JOBS
        )

    def _drop(self, tap: Tap, reason: Unseen) -> None:
        tap.dropped = reason
        tap.observer = None

    def _schedule(self, delay: float) -> None:
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_later(delay, self._work)

    def _work(self) -> None:
        self._scheduled = False
        deadline = monotonic() + SLICE
        while self._jobs:
            tap, data, end = self._jobs.popleft()
            self._backlog -= len(data)
            if not tap.dropped:
                try:
                    self._inspect(tap, data, end)
                except Exception as error:
                    self.fault(error)
                    self._drop(tap, Unseen.ERROR)
            if end:
                self._requests_waiting -= len(tap.request)
                if tap.dropped:
                    self.skip(tap.dropped)
            if self._jobs and monotonic() >= deadline:
                self._schedule(0)
                return

    def _inspect(self, tap: Tap, data: bytes, end: _End | None) -> None:
        if tap.observer is None:
            tap.observer = self.judge.observer(tap.api, tap.request, tap.content_type, tap.encoding)
        tap.observer.feed(data)
        if end:
            judgement = tap.observer.finish(end.complete)
            if judgement.repairable:
                self._metrics.repairable.inc()
            self.conclude(judgement, tap.request, end.circumstances)
