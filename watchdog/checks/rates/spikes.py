"""Decides when the share of bad responses deserves a page. The caller passes the time in."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ...common.cure import Cure
from ...common.statistics import exceeds
from .settings import SpikeSettings

_BUCKETS = 300

# A burst is the latest few bad responses with the clean ones among them. It shows a sudden rise
# long before a window full of clean traffic would. It is looked for again at every bad response,
# so it must meet a far stricter bound than the window.
_BURST_SIZES = (2, 4, 8)  # times `min_bad`
_BURST_STRICTNESS = 1000

Fault = tuple[str, str]
"""A verdict and its cause."""
_MOSTLY, _LATEST_BAD = 0.8, 20


class TrafficKind(NamedTuple):
    """What a response was to, or what nearly all of a spike's bad responses were to."""

    has_tools: bool = False
    dp_rank: int | None = None

    @classmethod
    def shared_by(cls, bad: Sequence["TrafficKind"]) -> Self:
        [(rank, count)] = Counter(each.dp_rank for each in bad).most_common(1)
        most = _MOSTLY * len(bad)
        return cls(sum(each.has_tools for each in bad) >= most, rank if count >= most else None)

    def could_show(self, fault: "TrafficKind") -> bool:
        elsewhere = None not in (self.dp_rank, fault.dp_rank) and self.dp_rank != fault.dp_rank
        return self.has_tools >= fault.has_tools and not elsewhere


@dataclass(slots=True)
class Spike:
    tools_only: bool
    is_burst: bool
    total: int
    began_at: float
    """When the first bad response that it counts came."""
    faults: Counter[Fault]
    parsed_calls: int
    """Clean responses with a tool call in that time."""

    @property
    def bad(self) -> int:
        return self.faults.total()


@dataclass(slots=True)
class _Bucket:
    began_at: float
    total: int = 0
    parsed_calls: int = 0
    excused: int = 0
    faults: Counter[Fault] = field(default_factory=Counter)


class _Window:
    """The recent responses to all requests, or to those with tools."""

    def __init__(self, settings: SpikeSettings, *, tools_only: bool) -> None:
        self.settings = settings
        self.total = 0
        self.bad = 0
        self.excused = 0
        """Bad responses that are not the engine's fault. They are not among `bad`."""
        self._tools_only = tools_only
        self._buckets: deque[_Bucket] = deque()
        self._bucket_ends = -1.0
        self._seen = 0
        self._latest_bad: deque[tuple[int, float, Fault]] = deque()
        self._has_new_bad = False

    @property
    def share(self) -> float:
        return self.bad / self.total if self.total else 0.0

    def add(self, now: float, fault: Fault | None, has_calls: bool, excused: bool) -> None:
        if now >= self._bucket_ends or not self._buckets:
            self.expire(now)
            self._buckets.append(_Bucket(now))
            self._bucket_ends = now + self.settings.window / _BUCKETS
        bucket = self._buckets[-1]
        bucket.total += 1
        bucket.parsed_calls += has_calls and fault is None
        bucket.excused += excused
        self.excused += excused
        self.total += 1
        self._seen += 1
        if fault is not None:
            bucket.faults[fault] += 1
            self.bad += 1
            self._has_new_bad = True
            self._latest_bad.append((self._seen, now, fault))
            while len(self._latest_bad) > _BURST_SIZES[-1] * self.settings.min_bad:
                self._latest_bad.popleft()

    def expire(self, now: float) -> None:
        while self._buckets and self._buckets[0].began_at <= now - self.settings.window:
            bucket = self._buckets.popleft()
            self.total -= bucket.total
            self.excused -= bucket.excused
            self.bad -= bucket.faults.total()
        while len(self._latest_bad) > self.bad:
            self._latest_bad.popleft()

    def forget_bursts(self) -> None:
        self._latest_bad.clear()

    def spike(self) -> Spike | None:
        """Only a new bad response can raise an alarm; clean ones leaving the window cannot."""
        if not self._has_new_bad:
            return None
        self._has_new_bad = False
        return self._sustained() or self._burst()

    def _sustained(self) -> Spike | None:
        settings = self.settings
        if self.bad < settings.min_bad:
            return None
        if not exceeds(self.bad, self.total, settings.threshold, settings.confidence):
            return None
        with_faults = [bucket for bucket in self._buckets if bucket.faults]
        faults: Counter[Fault] = Counter()
        for bucket in with_faults:
            faults.update(bucket.faults)
        began_at = with_faults[0].began_at
        calls = self._parsed_calls(began_at)
        return Spike(self._tools_only, False, self.total, began_at, faults, calls)

    def _parsed_calls(self, since: float) -> int:
        """Earlier ones may come from an engine that ran with other flags."""
        width = self.settings.window / _BUCKETS
        return sum(each.parsed_calls for each in self._buckets if each.began_at + width > since)

    def _burst(self) -> Spike | None:
        confidence = 1 - (1 - self.settings.confidence) / _BURST_STRICTNESS
        for size in _BURST_SIZES:
            bad = size * self.settings.min_bad
            if bad > len(self._latest_bad):
                break
            first, began_at, _ = self._latest_bad[-bad]
            total = self._latest_bad[-1][0] - first + 1
            if exceeds(bad, total, self.settings.threshold, confidence):
                faults = Counter(fault for _, _, fault in list(self._latest_bad)[-bad:])
                calls = self._parsed_calls(began_at)
                return Spike(self._tools_only, True, total, began_at, faults, calls)
        return None


class SpikeDetector:
    """Watches one engine. Call `add` for every response, and `judge` a few times a second."""

    def __init__(self, settings: SpikeSettings) -> None:
        self.all = _Window(settings, tools_only=False)
        self.tools = _Window(settings, tools_only=True)
        self.firing = False
        """Whether the window shows a spike. Silence ends this, and with it the remedies."""
        self.uncured: TrafficKind | None = None
        """Where the last spike was, until responses from there have shown that it is gone."""
        self.cure = Cure()
        self.spike: Spike | None = None
        """The uncured one, with every response that this process has seen of it."""
        self.bad_so_far = 0
        self._settings = settings
        self._hold_until = 0.0
        self._latest_bad: deque[TrafficKind] = deque(maxlen=_LATEST_BAD)

    def reconfigure(self, settings: SpikeSettings) -> None:
        self._settings = self.all.settings = self.tools.settings = settings

    def resume(self, now: float, where: TrafficKind, bad: int, total: int) -> None:
        """Take over a spike from before a restart. It takes a full window to show that it ended."""
        self.firing, self.uncured = True, where
        self.cure.begin(now, bad, total)
        self._hold_until = now + self._settings.window

    def add(
        self,
        now: float,
        has_tools: bool,
        fault: Fault | None,
        has_calls: bool = False,
        *,
        excused: bool = False,
        dp_rank: int | None = None,
    ) -> None:
        traffic = TrafficKind(has_tools, dp_rank)
        if fault:
            self._latest_bad.append(traffic)
        if not excused and traffic.could_show(self.uncured or traffic):
            self.cure.add(now, fault is not None, 1, self._calm)
        self.bad_so_far += fault is not None
        self.all.add(now, fault, has_calls, excused)
        if has_tools:
            self.tools.add(now, fault, has_calls, excused)
        if self.spike and fault and not has_tools:
            self.spike.tools_only = False
        if self.spike and (has_tools or not self.spike.tools_only):
            self.spike.total += 1
            self.spike.parsed_calls += has_calls and fault is None
            self.spike.faults.update([fault] if fault else [])

    def judge(self, now: float) -> Spike | None:
        """Update `firing` and `uncured`. Return the spike if it has just begun."""
        settings, windows = self._settings, (self.tools, self.all)
        for window in windows:
            window.expire(now)
        if not settings.enabled:
            self.firing, self.spike, self.uncured = False, None, None
            return None
        if spikes := [spike for window in windows if (spike := window.spike())]:
            # A burst may be too small to lift the window's share. Without the longer hold, bursts
            # a minute apart would page once each.
            only_bursts = all(spike.is_burst for spike in spikes)
            self._hold_until = now + (settings.window if only_bursts else settings.resolve_after)
            self.firing = True
            # Report the spike with more bad responses. In a tie that is the one with tools.
            self.spike = spike = self.spike or max(spikes, key=lambda spike: spike.bad)
            if self.uncured is not None:
                return None
            self.uncured = TrafficKind.shared_by(list(self._latest_bad)[-spike.bad :])
            self.cure.begin(now, spike.bad, spike.total)
            return spike
        if self.uncured is None:
            return None
        if any(window.share >= self._calm for window in windows):
            self._hold_until = max(self._hold_until, now + settings.resolve_after)
        elif now >= self._hold_until:
            if self.firing:
                self.firing = False
                for window in windows:
                    window.forget_bursts()
            if self.cure.is_shown(now, settings.threshold, 0.0):
                self.cure.end(now)
                self.spike = self.uncured = None
        return None

    @property
    def _calm(self) -> float:
        return self._settings.resolve_below or 0.75 * self._settings.threshold
