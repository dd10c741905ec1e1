"""Opens and ends one engine's degradation, from its failures, its lost requests and its pace."""

from collections import defaultdict
from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ...common.cure import Cure
from ...common.durations import describe_duration
from ...common.rate import Rate
from ...common.window import Window
from ..rates.alarm import CALM, AlarmLimits, RateAlarm
from .pace import BatchLoad, Pace, PaceSample, Slow
from .settings import DegradedSettings

STREAMS = -1
"""Stands for the relay's streams where a DP rank's number is expected."""
_FAILURE_WINDOW, _METRIC_WINDOW = 300.0, 60.0
_MIN_FAILURE_SPAN = 10.0
"""One bad batch fails many requests at once. Only failures that go on are a state of the engine."""
_RESOLVE_TIME, _RESOLVE_REQUESTS = 30.0, 50
_SEVERAL, _LOSS_WINDOW = 3, 600.0
_LOSS_SHOWS_WITHIN = 60.0
"""A loss is found about this late, so a shorter lull shows nothing."""
_MAX_NAMED_RANKS = 64


class Symptom(StrEnum):
    ERRORS = "errors"
    LOST = "lost"
    SLOW = "slow"


class DegradedFigures(Struct, frozen=True, omit_defaults=True):
    """They are stored with the incident, and another process resumes from them."""

    failed: int = 0
    requests: int = 0
    gap_seconds: float = 0.0
    usual_gap_seconds: float = 0.0
    load: str = ""
    """The `BatchLoad` at which the gaps were measured. Lists are joined by commas."""
    slow_dp_ranks: str = ""
    """Set only while other ranks keep their pace."""
    series: int | None = None
    """The rank, or `STREAMS`, that the gaps are from."""
    slow_series: str = ""
    """Those that must be seen at their usual pace again."""
    model: str = ""
    lost: int = 0
    """Requests that the engine dropped while it served others."""


class Degradation(NamedTuple):
    symptom: Symptom
    summary: str
    began_at: float
    figures: DegradedFigures


class Detector:
    def __init__(self, settings: DegradedSettings) -> None:
        self.settings = settings
        self.resolution = "it has not been seen since the watchdog started"
        """A clause on why the last degradation ended."""
        self._failures, self._failures_cure = RateAlarm(_FAILURE_WINDOW), Cure()
        self._losses, self._losses_cure = Window(_LOSS_WINDOW), Cure()
        self._lost = self._missing = 0
        """Those found since the symptom began, and those known to be gone but not which."""
        self._paces: defaultdict[int, Pace] = defaultdict(Pace)
        self._found: dict[Symptom, Degradation] = {}
        self._model = ""
        self._ranks_were_slow = False

    @property
    def degradation(self) -> Degradation | None:
        """All symptoms as one, led by the first in `Symptom`."""
        found = [self._found[symptom] for symptom in Symptom if symptom in self._found]
        if not found:
            return None
        figures = found[-1].figures
        if errors := self._found.get(Symptom.ERRORS):
            figures = replace(
                figures, failed=errors.figures.failed, requests=errors.figures.requests
            )
        lost = self._found.get(Symptom.LOST)
        return Degradation(
            found[0].symptom,
            " ".join(each.summary for each in found if each.summary),
            min(each.began_at for each in found),
            replace(figures, lost=lost.figures.lost if lost else 0),
        )

    def failed_share(self, now: float) -> float:
        return self._failures.window.rate(now, since=now - _METRIC_WINDOW).share

    def slowdown(self, now: float) -> float:
        return max(filter(None, (pace.ratio(now) for pace in self._paces.values())), default=1.0)

    def add_requests(self, now: float, failed: Rate) -> None:
        self._failures.add(now, failed.bad, failed.total)
        self._failures_cure.add(now, failed, CALM * self.settings.failed_share)

    def add_losses(self, now: float, lost: Rate, missing: int) -> None:
        """`lost` has the requests found lost, and those served while no other may have been."""
        self._losses.add(now, lost.bad, lost.total)
        self._losses_cure.add(now, lost, 0.0)
        self._lost += lost.bad
        self._missing = missing

    def add_sample(self, series: int, sample: PaceSample) -> None:
        self._paces[series].add(sample, self.settings.slowdown)

    def note_outage(self) -> None:
        """An outage has its own incident, which explains what led up to it too."""
        self._failures.window.clear()
        self._losses.clear()
        self._missing = 0
        for pace in self._paces.values():
            pace.clear_recent()

    def forget_record(self) -> None:
        """Call it when the engine's flags change, since its usual pace may change with them."""
        for pace in self._paces.values():
            pace.forget_record()

    def note_engine(self, model: str, dp_ranks: Collection[int]) -> None:
        """A slowdown ends with its model or its rank, since nothing could show its cure then."""
        kept = (STREAMS, *dp_ranks) if self._model in ("", model) else ()
        self._model = model
        gone = [self._paces.pop(series) for series in list(self._paces) if series not in kept]
        if gone and not any(pace.found for pace in self._paces.values()):
            self._end(Symptom.SLOW, "the model or the DP rank that was slow no longer runs")

    def resume(self, earlier: Degradation, now: float) -> None:
        """Take over what an earlier process found, with the record that it was judged by."""
        figures = earlier.figures
        if figures.load:
            load = BatchLoad(*map(float, figures.load.split(",")))
            slow = Slow(now, figures.gap_seconds, figures.usual_gap_seconds, load)
            named = figures.slow_series or figures.slow_dp_ranks or str(figures.series)
            for each in named.split(","):
                self._paces[int(each)].resume(slow, now)
            self._model = figures.model
            self._resume_as(Symptom.SLOW, earlier)
        if figures.lost:
            self._resume_as(Symptom.LOST, earlier)
            self._lost = figures.lost
            self._losses_cure.begin(now, Rate())
        if earlier.symptom is Symptom.ERRORS:
            self._resume_as(Symptom.ERRORS, earlier)
            self._failures_cure.begin(now, Rate(figures.failed, figures.requests))

    def _resume_as(self, symptom: Symptom, earlier: Degradation) -> None:
        summary = "" if self._found else earlier.summary  # One summary tells of all symptoms.
        self._found[symptom] = earlier._replace(symptom=symptom, summary=summary)

    def judge(self, now: float) -> None:
        if not self.settings.enabled:
            self._found, self.resolution = {}, "it is no longer judged (degraded.enabled)"
            for pace in self._paces.values():
                pace.found = None
            self._losses.clear()
            return
        self._judge_failures(now)
        self._judge_losses(now)
        self._judge_pace(now)

    def _judge_failures(self, now: float) -> None:
        limits = AlarmLimits(self.settings.failed_share, min_span=_MIN_FAILURE_SPAN)
        cure, is_open = self._failures_cure, Symptom.ERRORS in self._found
        may_end = is_open and cure.lull.total >= _RESOLVE_REQUESTS
        if may_end and cure.try_to_end(now, limits.threshold, _RESOLVE_TIME):
            why = f"{cure.lull.bad} of the last {cure.lull.total} requests failed"
            self._end(Symptom.ERRORS, why)
            self._failures.window.clear()
        elif rise := self._failures.judge(now, limits):
            rate = self._failures.window.rate(now, since=rise.began_at)
            if not is_open:
                cure.begin(now, rate)
            summary = (
                f"{rate.bad} of {rate.total} requests ({rate.share:.0%}) in "
                f"{describe_duration(now - rise.began_at)} got a server error or were aborted."
            )
            figures = DegradedFigures(failed=rate.bad, requests=rate.total)
            self._keep(Degradation(Symptom.ERRORS, summary, rise.began_at, figures))

    def _judge_losses(self, now: float) -> None:
        cure, recent = self._losses_cure, self._losses.rate(now)
        if not (known := self._found.get(Symptom.LOST)):
            self._lost = recent.bad
            if self._lost + self._missing < _SEVERAL:
                return
            cure.begin(now, recent + Rate(self._missing, self._missing))
        may_end = known and not self._missing and cure.lull.total >= _RESOLVE_REQUESTS
        if may_end and cure.try_to_end(now, self.settings.failed_share, _LOSS_SHOWS_WITHIN):
            self._end(Symptom.LOST, f"it lost none of the last {cure.lull.total} requests")
            self._losses.clear()
            return
        count = max(self._lost + self._missing, known.figures.lost if known else 0)
        summary = f"It has lost {count} requests while it served others, as its own counts show."
        if self._missing:
            summary += f" {self._missing} still hang, since the counts do not show which they are."
        self._keep(Degradation(Symptom.LOST, summary, now, DegradedFigures(lost=count)))

    def _judge_pace(self, now: float) -> None:
        limits = self.settings.slowdown, self.settings.slow_for, now
        slow = {n: found for n, pace in self._paces.items() if (found := pace.judge(*limits))}
        uncured = {n for n, pace in self._paces.items() if pace.found}
        self._ranks_were_slow |= bool(uncured - {STREAMS})
        if slow:
            self._keep(self._slowness(slow, uncured, now))
            return
        # The streams may have gone elsewhere, while the ranks show that it has ended.
        only_streams = uncured == {STREAMS} and self._ranks_were_slow
        if only_streams and self._paces[STREAMS].ratio(now) is None:
            self._paces[uncured.pop()].found = None
        if not uncured:
            self._ranks_were_slow = False
            self._end(Symptom.SLOW, "its tokens come at their usual pace again")

    def _slowness(self, slow: dict[int, Slow], uncured: set[int], now: float) -> Degradation:
        """It is told by the slowest rank, or by the streams if no rank is slow."""
        series = max(slow, key=lambda n: (n != STREAMS, slow[n].step / slow[n].usual))
        since, step, usual, load = slow[series]
        ratios = (pace.ratio(now) for n, pace in self._paces.items() if n != STREAMS)
        keeps_pace = min(self.settings.slowdown, step / usual) / 2
        others_keep_pace = any(ratio and ratio < keeps_pace for ratio in ratios)
        ranks = sorted(slow.keys() - {STREAMS}) if others_keep_pace else []
        named = ", ".join(map(str, ranks[:_MAX_NAMED_RANKS]))
        summary = (
            f"A token takes {step * 1000:,.0f} ms, which is {step / usual:,.1f} times the "
            f"{usual * 1000:,.0f} ms that its record allows in a batch of {load.batch:,.0f}."
        )
        if ranks:
            which = f"ranks {named} are" if ranks[1:] else f"rank {named} is"
            summary += f" DP {which} slow, while others keep their pace."
        # A rank's load has other units than the streams', so one record cannot serve both.
        alike = [STREAMS] if series == STREAMS else sorted(uncured - {STREAMS})
        figures = DegradedFigures(
            gap_seconds=round(step, 4),
            usual_gap_seconds=round(usual, 4),
            load=",".join(f"{figure:.0f}" for figure in load),
            slow_dp_ranks=named,
            series=series,
            slow_series=",".join(map(str, alike[:_MAX_NAMED_RANKS])),
            model=self._model,
        )
        return Degradation(Symptom.SLOW, summary, since, figures)

    def _keep(self, found: Degradation) -> None:
        began_at = self._found.get(found.symptom, found).began_at
        self._found[found.symptom] = found._replace(began_at=began_at)

    def _end(self, symptom: Symptom, why: str) -> None:
        if self._found.pop(symptom, None):
            self.resolution = why
