"""Opens and ends one engine's degradation, from its failures and its pace."""

from collections import defaultdict
from enum import StrEnum
from typing import NamedTuple

from ..common.durations import describe_duration
from .failures import Count, Failures
from .pace import Pace, Sample, Slow, Workload
from .settings import DegradedSettings

STREAMS = -1
"""Stands for the relay's streams where a DP rank's number is expected."""
_UNKNOWN_AFTER = 1800.0


class Symptom(StrEnum):
    ERRORS = "errors"
    SLOW = "slow"


class Degradation(NamedTuple):
    symptom: Symptom
    summary: str
    began_at: float
    figures: dict[str, str | int | float | bool]


class Detector:
    def __init__(self, settings: DegradedSettings, now: float) -> None:
        self.settings = settings
        self.resolution = ""
        """A clause on why the last degradation ended."""
        self._failures = Failures()
        self._paces: defaultdict[int, Pace] = defaultdict(Pace)
        self._found: dict[Symptom, Degradation] = {}
        self._slow_series: set[int] = set()
        self._heard_at = dict.fromkeys(Symptom, now)

    @property
    def degradation(self) -> Degradation | None:
        """Both symptoms as one, led by the errors."""
        found = [self._found[symptom] for symptom in Symptom if symptom in self._found]
        if len(found) < 2:
            return next(iter(found), None)
        errors, slow = found
        summary, began_at = f"{errors.summary} {slow.summary}", min(f.began_at for f in found)
        return Degradation(errors.symptom, summary, began_at, errors.figures | slow.figures)

    def failed_share(self, now: float) -> float:
        return self._failures.share(now)

    def slowdown(self, now: float) -> float:
        return max(filter(None, (pace.ratio(now) for pace in self._paces.values())), default=1.0)

    def add_requests(self, count: Count) -> None:
        self._failures.add(count)
        if count.total:
            self._heard_at[Symptom.ERRORS] = count.at

    def add_sample(self, series: int, sample: Sample) -> None:
        self._paces[series].add(sample, self.settings.slowdown)
        if series in self._slow_series:
            self._heard_at[Symptom.SLOW] = sample.at

    def note_outage(self) -> None:
        """An outage has its own incident, which explains what led up to it too."""
        self._failures.clear()
        for pace in self._paces.values():
            pace.clear_recent()

    def forget_record(self) -> None:
        """Another model or flag may rightly have another pace."""
        self._paces.clear()
        self._end(Symptom.SLOW, "it runs with other settings, for which it has no record yet")

    def resume(self, earlier: Degradation) -> None:
        """Take over what an earlier process found, with the record that it was judged by."""
        match earlier.figures:
            case {"series": int(series), "load": str(load), "usual_gap_seconds": float(usual)}:
                self._paces[series].remember(Workload(*map(float, load.split(","))), usual)
                self._slow_series = {series}
                self._found[Symptom.SLOW] = earlier._replace(symptom=Symptom.SLOW)
        if earlier.symptom is Symptom.ERRORS:
            both = Symptom.SLOW in self._found
            self._found[Symptom.ERRORS] = earlier._replace(summary="") if both else earlier

    def judge(self, now: float) -> None:
        if not self.settings.enabled:
            self._found, self.resolution = {}, "it is no longer judged (degraded.enabled)"
            return
        self._judge_failures(now)
        self._judge_pace(now)
        for symptom, heard_at in self._heard_at.items():
            if now - heard_at >= _UNKNOWN_AFTER:
                quiet = describe_duration(_UNKNOWN_AFTER)
                self._end(symptom, f"it has had no traffic for {quiet}, so the fault may remain")

    def _judge_failures(self, now: float) -> None:
        threshold = self.settings.failed_share
        if Symptom.ERRORS in self._found and (last := self._failures.recovered(threshold, now)):
            self._end(Symptom.ERRORS, f"{last[0]} of the last {last[1]} requests failed")
            self._failures.clear()
        elif failing := self._failures.failing(threshold, now):
            failed, total, since = failing
            summary = (
                f"{failed} of {total} requests ({failed / total:.0%}) in "
                f"{describe_duration(now - since)} got a server error or were aborted."
            )
            self._keep(Symptom.ERRORS, summary, since, {"failed": failed, "requests": total})

    def _judge_pace(self, now: float) -> None:
        limits = self.settings.slowdown, self.settings.slow_for, now
        slow = {n: found for n, pace in self._paces.items() if (found := pace.slow(*limits))}
        self._slow_series = {n for n in self._slow_series if not self._paces[n].recovered(*limits)}
        if not slow:
            # The streams may have gone elsewhere, while the ranks show that it has ended.
            ranks = [pace for n, pace in self._paces.items() if n != STREAMS]
            cleared = ranks and all(pace.recovered(*limits) for pace in ranks)
            idle = self._slow_series == {STREAMS} and self._paces[STREAMS].ratio(now) is None
            if not self._slow_series or (cleared and idle):
                self._end(Symptom.SLOW, "its tokens come at their usual pace again")
            return
        self._slow_series |= slow.keys()
        self._heard_at[Symptom.SLOW] = max(
            self._heard_at[Symptom.SLOW], *(s.since for s in slow.values())
        )
        series = max(slow, key=lambda n: (n != STREAMS, slow[n].step / slow[n].usual))
        ratios = {n: pace.ratio(now) for n, pace in self._paces.items() if n != STREAMS}
        normal = [n for n, ratio in ratios.items() if ratio and ratio < self.settings.slowdown / 2]
        at_fault = sorted(slow.keys() - {STREAMS}) if normal else []
        summary, figures = _describe(slow[series], at_fault)
        self._keep(Symptom.SLOW, summary, slow[series].since, figures | {"series": series})

    def _keep(
        self, symptom: Symptom, summary: str, since: float, figures: dict[str, str | int | float]
    ) -> None:
        began_at = self._found[symptom].began_at if symptom in self._found else since
        self._found[symptom] = Degradation(symptom, summary, began_at, figures)

    def _end(self, symptom: Symptom, why: str) -> None:
        if self._found.pop(symptom, None):
            self.resolution = why
        if symptom is Symptom.SLOW:
            self._slow_series = set()


def _describe(slow: Slow, ranks: list[int]) -> tuple[str, dict[str, str | int | float]]:
    summary = (
        f"A token takes {slow.step * 1000:,.0f} ms, which is {slow.step / slow.usual:,.0f} times "
        f"the {slow.usual * 1000:,.0f} ms that its record allows "
        f"in a batch of {slow.load.batch:,.0f}."
    )
    figures: dict[str, str | int | float] = {
        "gap_seconds": round(slow.step, 4),
        "usual_gap_seconds": round(slow.usual, 4),
        "load": ",".join(f"{figure:.0f}" for figure in slow.load),
    }
    if ranks:
        figures["slow_dp_ranks"] = named = ", ".join(map(str, ranks[:64]))
        which = f"ranks {named} are" if ranks[1:] else f"rank {named} is"
        summary += f" DP {which} slow, while others keep their pace."
    return summary, figures
