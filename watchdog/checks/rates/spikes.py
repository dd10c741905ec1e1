"""Decides when the share of bad responses deserves a page. The caller passes the time in."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ...common.cure import Cure
from ...common.rate import Rate
from ...common.window import Window
from .alarm import CALM, AlarmLimits, RateAlarm, Rise
from .settings import SpikeSettings

_MOSTLY, _LATEST_BAD = 0.8, 20
_BURST_STRICTNESS = 1000
"""A burst may be very short, and is looked for at every bad response, so it must be surer."""


class TrafficKind(NamedTuple):
    """The kind of one request, or of nearly all requests that got a spike's bad responses."""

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
    began_at: float
    total: int
    causes: Counter[str]
    parsed_calls: int
    """Clean responses with a tool call since it began. Earlier ones may have had other flags."""

    @property
    def rate(self) -> Rate:
        return Rate(self.causes.total(), self.total)


class SpikeDetector:
    """Watches one engine. Call `add` for every response, and `judge` a few times a second."""

    def __init__(self, settings: SpikeSettings) -> None:
        self.settings = settings
        self.all, self.tools = RateAlarm(settings.window), RateAlarm(settings.window)
        self.firing = False
        """Whether the window shows a spike. Silence ends this, and with it the remedies."""
        self.uncured: TrafficKind | None = None
        """Where the last spike was, until responses from there have shown that it is gone."""
        self.cure = Cure()
        self.spike: Spike | None = None
        """The uncured one, with every response that this process has seen of it."""
        self.bad_so_far = 0
        self._parsed_calls = Window(settings.window)
        self._hold_until = 0.0
        self._latest_bad: deque[TrafficKind] = deque(maxlen=_LATEST_BAD)

    def reconfigure(self, settings: SpikeSettings) -> None:
        self.settings = settings
        for window in self.all.window, self.tools.window, self._parsed_calls:
            window.seconds = settings.window

    def resume(self, now: float, where: TrafficKind, rate: Rate) -> None:
        """Take over a spike from before a restart. It takes a full window to show that it ended."""
        self.firing, self.uncured = True, where
        self.cure.begin(now, rate)
        self._hold_until = now + self.settings.window

    def add(
        self,
        now: float,
        traffic: TrafficKind,
        cause: str | None,
        *,
        has_calls: bool = False,
        excused: bool = False,
    ) -> None:
        """`cause` is set if it is bad by the engine's fault, and `excused` if by the client's."""
        is_bad = cause is not None
        self.all.add(now, is_bad, label=cause)
        if traffic.has_tools:
            self.tools.add(now, is_bad, label=cause)
        if is_bad:
            self.bad_so_far += 1
            self._latest_bad.append(traffic)
        elif has_calls:
            self._parsed_calls.add(now, bad=0)
        if not excused and traffic.could_show(self.uncured or traffic):
            self.cure.add(now, Rate(is_bad, 1), self._calm)
        if self.spike and is_bad and not traffic.has_tools:
            self.spike.tools_only = False
        if self.spike and (traffic.has_tools or not self.spike.tools_only):
            self.spike.total += 1
            self.spike.parsed_calls += has_calls and not is_bad
            self.spike.causes.update([cause] if cause else [])

    def judge(self, now: float) -> None:
        """Update `firing`, `uncured` and `spike`."""
        settings, alarms = self.settings, (self.tools, self.all)
        limits = AlarmLimits(
            settings.threshold,
            settings.confidence,
            settings.min_bad,
            burst_confidence=1 - (1 - settings.confidence) / _BURST_STRICTNESS,
            min_burst=2 * settings.min_bad,
        )
        if not settings.enabled:
            self.firing, self.spike, self.uncured = False, None, None
        elif rises := {alarm: rise for alarm in alarms if (rise := alarm.judge(now, limits))}:
            self._fire(now, rises)
        elif self.uncured is None:
            return
        elif any(alarm.window.rate(now).share >= self._calm for alarm in alarms):
            self._hold_until = max(self._hold_until, now + settings.resolve_after)
        elif now >= self._hold_until:
            if self.firing:
                self.firing = False
                for alarm in alarms:
                    alarm.forget_bursts(now)
            if self.cure.try_to_end(now, settings.threshold, hold=0.0):
                self.spike = self.uncured = None

    def _fire(self, now: float, rises: dict[RateAlarm, Rise]) -> None:
        # A burst may be too small to lift the window's share. Without the longer hold, bursts a
        # minute apart would page once each.
        only_bursts = all(rise.is_burst for rise in rises.values())
        hold = self.settings.window if only_bursts else self.settings.resolve_after
        self.firing, self._hold_until = True, now + hold
        # The rise with more bad responses describes the spike. In a tie that is the one with tools.
        alarm = max(rises, key=lambda alarm: rises[alarm].rate.bad)
        rate, began_at, _ = rises[alarm]
        if self.spike is None:
            causes = alarm.window.labels(now, began_at)
            calls = self._parsed_calls.rate(now, began_at).total
            self.spike = Spike(alarm is self.tools, began_at, rate.total, causes, calls)
        if self.uncured is None:
            self.uncured = TrafficKind.shared_by(list(self._latest_bad)[-rate.bad :])
            self.cure.begin(now, rate)

    @property
    def _calm(self) -> float:
        return self.settings.resolve_below or CALM * self.settings.threshold
