"""The relay's metrics. No label takes a value that a client chose."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import accumulate
from time import monotonic

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from ..common.metrics import NAMESPACE, Families
from ..inspection.judge.judgement import Judgement, Skip
from ..inspection.verdicts import Cause, Verdict
from ..wire.cache_use import CacheUse
from ..wire.routes import ApiFormat
from .backends.recent_requests import RecentRequests
from .continuation.obstacles import Obstacle
from .repair.actions import PAIRS

_FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
_GAP_BUCKETS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
_GAP_BATCH, _MAX_BATCHES = 256, 1024
_CONCURRENCY_LIMITS = (1, 4, 16, 32, 64, 128, 256)
CONCURRENCY_BANDS = ("1", "2-4", "5-16", "17-32", "33-64", "65-128", "129-256", "257+")
_REFUSALS = (
    "bad_request", "body_too_large", "draining", "engine_unavailable", "head_too_large",
    "hold_expired", "hold_full", "quarantined", "request_timeout", "too_many_connections",
)  # fmt: skip
_BYPASS = {CacheUse.MISS: "confirmed", CacheUse.HIT: "contradicted", CacheUse.UNKNOWN: "unknown"}
OTHER_ROUTE = "other"
CONTINUED = "continued"


class RequestOutcome(StrEnum):
    OK = "ok"
    CLIENT_ERROR = "client_error"
    ENGINE_ERROR = "engine_error"
    FAILED = "failed"
    REFUSED = "refused"
    CANCELLED = "cancelled"

    @classmethod
    def of_status(cls, status: int) -> "RequestOutcome":
        return cls.OK if status < 400 else cls.CLIENT_ERROR if status < 500 else cls.ENGINE_ERROR

    @property
    def is_failure(self) -> bool:
        return self in (RequestOutcome.ENGINE_ERROR, RequestOutcome.FAILED, RequestOutcome.REFUSED)


class TurnResult(StrEnum):
    """Whether a client could use its turn."""

    CLEAN = "clean"
    REPAIRED = "repaired"
    BAD = "bad"
    EXCUSED = "excused"
    """It is not clean, but the finding is doubtful, or the request accounts for it."""
    FAILED = "failed"
    UNINSPECTED = "uninspected"


class SkipReason(StrEnum):
    """The relay's own reasons for not inspecting a response."""

    OVERLOAD = "overload"
    REQUEST_NOT_KEPT = "request_not_kept"
    ERROR = "inspection_error"
    FALLBACK = "fallback"
    CONTINUATION = "continuation"
    UPGRADE = "upgrade"


class Moved(StrEnum):
    """Where a request was when it went to the fallback."""

    NEW = "new"
    HELD = "held"
    OPEN = "open"


class TokenGapHistogram:
    """A histogram that is cheap enough to observe on every event; the library's takes locks."""

    __slots__ = ("_typical", "counts", "total", "unsorted")

    def __init__(self) -> None:
        self.unsorted: list[float] = []
        """Gaps that are not counted yet."""
        self.counts = [0] * (len(_GAP_BUCKETS) + 1)
        self.total = 0.0
        self._typical: deque[tuple[float, int]] = deque(maxlen=_MAX_BATCHES)

    def observe(self, seconds: float) -> None:
        self.unsorted.append(seconds)
        self.settle_if_full()

    def settle_if_full(self) -> None:
        if len(self.unsorted) >= _GAP_BATCH:
            self.settle()

    def take_typical(self, fewest: int, least_seconds: float) -> float | None:
        """A gap from the lower third of those since the last answer, once there are so many.

        Longer ones are spent waiting for other requests' prefill, or for a parser that holds text.
        At that pace they must also add up to `least_seconds`, since a few events that arrive
        together say nothing about the engine's steps.
        """
        self.settle()
        total = sum(count for _, count in self._typical)
        left = total / 2
        for gap, count in sorted(self._typical):
            if (left := left - count) <= 0:
                if total < fewest or gap * total < least_seconds:
                    break
                self._typical.clear()
                return gap
        return None

    def forget_typical(self) -> None:
        self.settle()
        self._typical.clear()

    def settle(self) -> None:
        gaps = self.unsorted
        gaps.sort()
        self.total += sum(gaps)
        if gaps:
            self._typical.append((gaps[len(gaps) // 3], len(gaps)))
        counted = 0
        while counted < len(gaps):
            bucket = bisect_left(_GAP_BUCKETS, gaps[counted])
            last = bucket == len(_GAP_BUCKETS)
            end = len(gaps) if last else bisect_right(gaps, _GAP_BUCKETS[bucket])
            self.counts[bucket] += end - counted
            counted = end
        gaps.clear()


class _GapCollector(Collector):
    def __init__(self) -> None:
        self.engines: dict[str, TokenGapHistogram] = {}

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(
            f"{NAMESPACE}_token_gap_seconds",
            "Time between two pieces of one streamed answer.",
            labels=["engine"],
        )
        bounds = [*map(str, _GAP_BUCKETS), "+Inf"]
        for engine, gaps in self.engines.items():
            gaps.settle()
            buckets = list(zip(bounds, accumulate(gaps.counts), strict=True))
            family.add_metric([engine], buckets, gaps.total)
        yield family


class RelayMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        make = Families(registry, "engine")
        self.responses = make.counter(
            "responses", "Inspected responses, by what the engine first produced.", "verdict"
        )
        self.tool_responses = make.counter(
            "tool_responses", "The same, for requests that declare tools.", "verdict"
        )
        self.findings = make.counter(
            "findings", "Responses with a finding of this verdict and cause.", "verdict", "cause"
        )
        self.by_concurrency = make.counter(
            "responses_by_concurrency",
            "Inspected responses, by how many requests were open as they arrived.",
            "concurrency",
            "quality",
        )
        self.not_inspected = make.counter(
            "responses_not_inspected", "Generation responses that got no verdict.", "reason"
        )
        self.inspection_errors = make.counter(
            "inspection_errors", "Faults in inspection or repair. Traffic passes regardless."
        )
        self.repairs = make.counter("repairs", "Repairs tried in repair mode.", "action", "outcome")
        self.retry_bypasses = make.counter(
            "retry_cache_bypasses",
            "Answered retries, by whether their count of cached tokens confirms the cache bypass.",
            "bypass",
        )
        self.repairable = make.counter(
            "repairable_responses", "Turns that repair mode would have saved, in observe mode."
        )
        self.requests = make.counter("requests", "Finished client requests.", "route", "outcome")
        self.turns = make.counter(
            "turns",
            "Generation requests by whether their client could use the answer. Of several "
            "watchdogs on a request's way, only the first counts it.",
            "result",
        )
        self.repaired_behind_router = make.counter(
            "turns_repaired_behind_router",
            "Turns that were repaired here, and so looked clean to the router's watchdog.",
        )
        self.available = make.gauge(
            "engine_available",
            "0 while the engine is stalled, wedged, down or being restarted. For a router, also "
            "while it has no engine of a role that it needs.",
        )
        self.resent = make.counter(
            "resent_requests", "Requests sent again after the engine lost them."
        )
        self.lost = make.counter(
            "lost_requests", "Open requests that a serving engine's counts showed to be gone."
        )
        self.continuations = make.counter(
            "stream_continuations",
            "Streams that the engine lost after some output: `continued`, or why not.",
            "outcome",
        )
        self.moved = make.counter(
            "moved_requests", "Requests sent to the fallback, by where they were.", "request"
        )
        self.fallback_usable = make.gauge(
            "fallback_usable", "1 if the fallback answers and serves the same model."
        )
        self.refused = make.counter(
            "refused_requests", "Requests that the relay turned away.", "reason"
        )
        self.cancellations = make.counter(
            "cancellations", "Generation requests whose client hung up."
        )
        self.storms = make.counter(
            "cancel_storms", "Bursts of hang-ups of relay.storm_size or more."
        )
        self.in_flight = make.gauge("requests_in_flight", "Generation requests open at the engine.")
        self.held = make.gauge("held_requests", "Generation requests that wait in the relay.")
        self.connections = make.gauge("client_connections", "Open client connections.")
        self.first_token = make.histogram(
            "time_to_first_token_seconds",
            "Time from a streamed request's arrival to its first output, holding included.",
            _FIRST_TOKEN_BUCKETS,
        )
        self.gaps = _GapCollector()
        registry.register(self.gaps)


class EngineMetrics:
    """One engine's series, all made at once so that they exist from the start."""

    def __init__(self, families: RelayMetrics, engine: str) -> None:
        def each(family: Counter, values: Iterable[str]) -> dict[str, Counter]:
            return {value: family.labels(engine, value) for value in values}

        def pairs(
            family: Counter, values: Iterable[tuple[str, str]]
        ) -> dict[tuple[str, str], Counter]:
            return {pair: family.labels(engine, *pair) for pair in values}

        routes = (*ApiFormat, OTHER_ROUTE)
        self._responses = each(families.responses, Verdict)
        self._tool_responses = each(families.tool_responses, Verdict)
        self._findings = pairs(families.findings, ((cause.verdict, cause) for cause in Cause))
        self._by_concurrency = pairs(
            families.by_concurrency, ((b, q) for b in CONCURRENCY_BANDS for q in ("clean", "bad"))
        )
        self.not_inspected = each(families.not_inspected, (*Skip, *SkipReason))
        self.repairs = pairs(families.repairs, PAIRS)
        self.retry_bypasses = {
            use: families.retry_bypasses.labels(engine, label) for use, label in _BYPASS.items()
        }
        self.requests = pairs(families.requests, ((r, o) for r in routes for o in RequestOutcome))
        self.turns = each(families.turns, TurnResult)
        self.repaired_behind_router = families.repaired_behind_router.labels(engine)
        self.available = families.available.labels(engine)
        self.recent = RecentRequests(monotonic())
        self.refused = each(families.refused, _REFUSALS)
        self.continuations = each(families.continuations, (CONTINUED, *Obstacle))
        self.moved = each(families.moved, Moved)
        self.inspection_errors = families.inspection_errors.labels(engine)
        self.repairable = families.repairable.labels(engine)
        self.resent = families.resent.labels(engine)
        self.lost = families.lost.labels(engine)
        self.cancellations = families.cancellations.labels(engine)
        self.storms = families.storms.labels(engine)
        self.in_flight = families.in_flight.labels(engine)
        self.held = families.held.labels(engine)
        self.connections = families.connections.labels(engine)
        self.first_token = families.first_token.labels(engine)
        self.gaps = families.gaps.engines[engine] = TokenGapHistogram()

    def count(self, judgement: Judgement, concurrency: int) -> None:
        verdict = judgement.verdict
        if verdict is None:
            self.not_inspected[judgement.skipped or SkipReason.ERROR].inc()
            return
        self._responses[verdict].inc()
        if judgement.request.tools:
            self._tool_responses[verdict].inc()
        band = CONCURRENCY_BANDS[bisect_left(_CONCURRENCY_LIMITS, concurrency)]
        if verdict is Verdict.CLEAN:
            self._by_concurrency[band, "clean"].inc()
            return
        self._by_concurrency[band, "bad"].inc()
        for pair in {(finding.verdict, finding.cause) for finding in judgement.findings}:
            self._findings[pair].inc()
