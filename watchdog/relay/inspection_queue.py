"""Inspects responses after they have been forwarded, in short slices between the loop's turns."""

import asyncio
import zlib
from collections import deque
from collections.abc import Callable
from time import monotonic

import structlog
from msgspec import Struct

from ..common.logs import describe_fault
from ..common.slices import Job, pause_point
from ..common.traffic import RequestMeta
from ..inspection.judge.empty_answers import EmptyAnswers
from ..inspection.judge.judgement import Judgement
from ..inspection.judge.observer import Judge, Observer
from ..wire.routes import ApiFormat
from .metrics import EngineMetrics, SkipReason
from .settings import RelaySettings

log = structlog.get_logger()

PIECE = 8 * 1024
"""A copy is queued for inspection whenever it has gathered this many bytes."""
DENSE_PIECE = 1024
MAX_COMPRESSED = 32
"""Compressed pieces that a copy keeps before they are queued. Most responses end sooner."""
GATHER = 0.01
"""Seconds for which jobs collect. Run together they cost far less, as the caches are warm."""
GATHER_WHEN_BUSY = 0.1
BUSY = 4
"""After a round with this many jobs, the next one collects for `GATHER_WHEN_BUSY`."""
MAX_JOBS = 8192
FAULT_LOG_INTERVAL = 10.0
_RAW = frozenset(api for api in ApiFormat if api.raw)


OnJudgement = Callable[[Judgement, bytes, RequestMeta], None]
"""Takes each judgement with its request's body."""
Judged = Callable[[Judgement | None], None]
"""Called once for a response, with None if it could not be judged."""


class ResponseCopy(Struct):
    """A copy of one response on its way to inspection."""

    api: ApiFormat
    request: bytes
    content_type: str
    encoding: str
    compressed: list[bytes] = []
    pending: bytearray = bytearray()
    observer: Observer | None = None
    dropped: SkipReason | None = None


class _End(Struct, gc=False):
    complete: bool
    meta: RequestMeta
    then: Judged


def pace(jobs: int, waiting: int) -> tuple[float, float]:
    """The seconds to inspect for, and the seconds to leave the event loop to traffic afterwards.

    A token that arrives during a slice waits for it, so a slice grows only with the `jobs` of this
    round. With so many `waiting` that responses would soon be skipped, it grows further. Traffic
    that needs the whole core still gets it, because its own turns have no time limit.
    """
    if waiting > MAX_JOBS // 8:
        return 0.004, 0.0
    return min(0.00005 + 0.00001 * jobs, 0.0005), 0.001 if jobs < 32 else 0.0


class InspectionQueue:
    def __init__(
        self,
        engine: str,
        judge: Judge,
        settings: RelaySettings,
        metrics: EngineMetrics,
        on_judgement: OnJudgement,
    ) -> None:
        self.judge = judge
        self.settings = settings
        self._engine = engine
        self._metrics = metrics
        self._on_judgement = on_judgement
        self._pieces: deque[tuple[ResponseCopy, bytes, _End | None]] = deque()
        self._empty_answers = EmptyAnswers()
        self._worker: Job[None] | None = None
        self._backlog = 0
        self._requests_waiting = 0
        self._scheduled = False
        self._round = 0
        """Jobs since the queue was last empty."""
        self._fault_logged_at = -FAULT_LOG_INTERVAL

    @property
    def idle(self) -> bool:
        return not self._pieces

    def add(self, copy: ResponseCopy, data: bytes, *, dense: bool = False) -> None:
        """`dense` data is batched text without each event's framing. It is buffered compressed."""
        copy.pending += data
        if len(copy.pending) >= PIECE:
            self._queue_compressed(copy)
            pending, copy.pending = bytes(copy.pending), bytearray()
            for start in range(0, len(pending), 4 * PIECE):
                self._queue(copy, pending[start : start + 4 * PIECE], None)
        elif dense and len(copy.pending) >= DENSE_PIECE:
            copy.compressed.append(zlib.compress(copy.pending, 1))
            copy.pending = bytearray()
            if len(copy.compressed) >= MAX_COMPRESSED:
                self._queue_compressed(copy)

    def close(self, copy: ResponseCopy, complete: bool, meta: RequestMeta, then: Judged) -> None:
        if copy.compressed:
            self._queue_compressed(copy)
        if self._queue(copy, bytes(copy.pending), _End(complete, meta, then)):
            self._requests_waiting += len(copy.request)
        else:
            self.skip(copy.dropped or SkipReason.OVERLOAD)
            then(None)

    def skip(self, reason: SkipReason) -> None:
        self._metrics.not_inspected[reason].inc()

    def conclude(self, judgement: Judgement, request: bytes, meta: RequestMeta) -> Judgement:
        if meta.api not in _RAW:
            judgement = self._empty_answers.rejudge(judgement)
        self._metrics.count(judgement, meta.concurrency)
        self._on_judgement(judgement, request, meta)
        return judgement

    def fault(self, error: Exception) -> None:
        self._metrics.inspection_errors.inc()
        if monotonic() - self._fault_logged_at >= FAULT_LOG_INTERVAL:
            self._fault_logged_at = monotonic()
            log.error("inspection failed", engine=self._engine, fault=describe_fault(error))

    def _queue_compressed(self, copy: ResponseCopy) -> None:
        compressed, copy.compressed = copy.compressed, []
        for piece in compressed:
            self._queue(copy, zlib.decompress(piece), None)

    def _queue(self, copy: ResponseCopy, data: bytes, end: _End | None) -> bool:
        if not copy.dropped and self._overloaded():
            self._drop(copy, SkipReason.OVERLOAD)
        if copy.dropped:
            return False
        self._backlog += len(data)
        self._pieces.append((copy, data, end))
        if not self._scheduled:
            self._schedule(GATHER_WHEN_BUSY if self._round >= BUSY else GATHER)
            self._round = 0
        self._round += 1
        return True

    def _overloaded(self) -> bool:
        return (
            self._backlog >= self.settings.inspection_backlog
            or self._requests_waiting >= self.settings.keep_total
            or len(self._pieces) >= MAX_JOBS
        )

    def _drop(self, copy: ResponseCopy, reason: SkipReason) -> None:
        copy.dropped = reason
        copy.observer = None

    def _schedule(self, delay: float) -> None:
        self._scheduled = True
        asyncio.get_running_loop().call_later(delay, self._work)

    def _work(self) -> None:
        self._scheduled = False
        length, rest = pace(self._round, len(self._pieces))
        self._worker = worker = self._worker or Job(self._inspect_all)
        if worker.advance(length):
            self._worker = None
        else:
            self._schedule(rest)

    def _inspect_all(self) -> None:
        """A piece stays in the queue until it has been inspected."""
        while self._pieces:
            pause_point()
            self._inspect(*self._pieces[0])
            self._pieces.popleft()

    def _inspect(self, copy: ResponseCopy, data: bytes, end: _End | None) -> None:
        final = None
        try:
            observer = copy.observer
            if observer is None and not copy.dropped:
                observer = self.judge.observer(
                    copy.api, copy.request, copy.content_type, copy.encoding
                )
                copy.observer = observer
                pause_point()
            if observer:
                observer.feed(data)
            if observer and end:
                judgement = observer.finish(end.complete)
                pause_point()
                if judgement.repairable:
                    self._metrics.repairable.inc()
                final = self.conclude(judgement, copy.request, end.meta)
        except Exception as error:
            self.fault(error)
            self._drop(copy, SkipReason.ERROR)
        self._backlog -= len(data)
        if end:
            self._requests_waiting -= len(copy.request)
            if copy.dropped:
                self.skip(copy.dropped)
            end.then(final)
