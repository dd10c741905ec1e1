"""Opens and ends one engine's degradation, from its failures and its pace."""

from collections import defaultdict
from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple

from ...common.durations import describe_duration
from ..rates.failures import Count, Failures
from .pace import BatchLoad, Pace, PaceSample, Slow
from .settings import DegradedSettings

STREAMS = -1
"""Stands for the relay's streams where a DP rank's number is expected."""


class Symptom(StrEnum):
    ERRORS = "errors"
    SLOW = "slow"


class Degradation(NamedTuple):
    symptom: Symptom
    summary: str
    began_at: float
    figures: dict[str, str | int | float | bool]


class Detector:
    def __init__(self, settings: DegradedSettings) -> None:
        self.settings = settings
        self.resolution = ""
        """A clause on why the last degradation ended."""
        self._failures = Failures()
        self._paces: defaultdict[int, Pace] = defaultdict(Pace)
        self._found: dict[Symptom, Degradation] = {}
        self._model = ""
        self._ranks_were_slow = False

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
        self._failures.add(count, self.settings.failed_share)

    def add_sample(self, series: int, sample: PaceSample) -> None:
        self._paces[series].add(sample, self.settings.slowdown)

    def note_outage(self) -> None:
        """An outage has its own incident, which explains what led up to it too."""
        self._failures.clear()
        for pace in self._paces.values():
            pace.clear_recent()

    def forget_record(self) -> None:
        """Other flags may rightly have another pace."""
        for pace in self._paces.values():
            pace.forget_record()

    def note_engine(self, model: str, dp_ranks: Collection[int]) -> None:
        """A model or a rank that no longer runs cannot be seen to work."""
        kept = (STREAMS, *dp_ranks) if self._model in ("", model) else ()
        self._model = model
        gone = [self._paces.pop(series) for series in list(self._paces) if series not in kept]
        if gone and not any(pace.found for pace in self._paces.values()):
            self._end(Symptom.SLOW, "the model or the DP rank that was slow no longer runs")

    def resume(self, earlier: Degradation, now: float) -> None:
        """Take over what an earlier process found, with the record that it was judged by."""
        figures = earlier.figures
        match figures:
            case {"series": int(series), "load": str(load), "usual_gap_seconds": float(usual)}:
                step = float(figures.get("gap_seconds", usual * self.settings.slowdown))
                slow = Slow(now, step, usual, BatchLoad(*map(float, load.split(","))))
                named = str(figures.get("slow_series", figures.get("slow_dp_ranks", series)))
                for each in named.split(","):
                    self._paces[int(each)].resume(slow, now)
                self._model = str(figures.get("model", ""))
                self._found[Symptom.SLOW] = earlier._replace(symptom=Symptom.SLOW)
        if earlier.symptom is Symptom.ERRORS:
            both = Symptom.SLOW in self._found
            self._found[Symptom.ERRORS] = earlier._replace(summary="") if both else earlier
            counts = int(figures.get("failed", 0)), int(figures.get("requests", 0))
            self._failures.cure.begin(now, *counts)

    def judge(self, now: float) -> None:
        if not self.settings.enabled:
            self._found, self.resolution = {}, "it is no longer judged (degraded.enabled)"
            for pace in self._paces.values():
                pace.found = None
            return
        self._judge_failures(now)
        self._judge_pace(now)

    def _judge_failures(self, now: float) -> None:
        threshold, cure = self.settings.failed_share, self._failures.cure
        if Symptom.ERRORS in self._found and self._failures.recovered(threshold, now):
            self._end(Symptom.ERRORS, f"{cure.bad} of the last {cure.total} requests failed")
            cure.end(now)
            self._failures.clear()
        elif failing := self._failures.failing(threshold, now):
            failed, total, since = failing
            if Symptom.ERRORS not in self._found:
                cure.begin(now, failed, total)
            summary = (
                f"{failed} of {total} requests ({failed / total:.0%}) in "
                f"{describe_duration(now - since)} got a server error or were aborted."
            )
            self._keep(Symptom.ERRORS, summary, since, {"failed": failed, "requests": total})

    def _judge_pace(self, now: float) -> None:
        limits = self.settings.slowdown, self.settings.slow_for, now
        slow = {n: found for n, pace in self._paces.items() if (found := pace.judge(*limits))}
        uncured = {n for n, pace in self._paces.items() if pace.found}
        self._ranks_were_slow |= bool(uncured - {STREAMS})
        if not slow:
            # The streams may have gone elsewhere, while the ranks show that it has ended.
            only_streams = uncured == {STREAMS} and self._ranks_were_slow
            if only_streams and self._paces[STREAMS].ratio(now) is None:
                self._paces[uncured.pop()].found = None
            if not uncured:
                self._ranks_were_slow = False
                self._end(Symptom.SLOW, "its tokens come at their usual pace again")
            return
        series = max(slow, key=lambda n: (n != STREAMS, slow[n].step / slow[n].usual))
        ratios = {n: pace.ratio(now) for n, pace in self._paces.items() if n != STREAMS}
        normal = [n for n, ratio in ratios.items() if ratio and ratio < self.settings.slowdown / 2]
        at_fault = sorted(slow.keys() - {STREAMS}) if normal else []
        summary, figures = _describe(slow[series], at_fault)
        # A rank's load has other units than the streams', so one record cannot serve both.
        alike = sorted(uncured - {STREAMS})[:64]
        figures |= {"series": series, "model": self._model}
        figures["slow_series"] = ",".join(map(str, [series] if series == STREAMS else alike))
        self._keep(Symptom.SLOW, summary, slow[series].since, figures)

    def _keep(
        self, symptom: Symptom, summary: str, since: float, figures: dict[str, str | int | float]
    ) -> None:
        began_at = self._found[symptom].began_at if symptom in self._found else since
        self._found[symptom] = Degradation(symptom, summary, began_at, figures)

    def _end(self, symptom: Symptom, why: str) -> None:
        if self._found.pop(symptom, None):
            self.resolution = why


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
