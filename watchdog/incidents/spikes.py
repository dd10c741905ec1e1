"""The condition of an engine that gives many bad responses, with what they have in common."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import structlog
from msgspec import Struct, structs

from ..checks.cache.audit import NEXT_STEPS, AuditOutcome, sum_up
from ..checks.cache.prober import Prober
from ..checks.rates.spikes import Spike, SpikeDetector, TrafficKind
from ..common.durations import describe_duration
from ..common.errors import Unavailable
from ..common.logs import describe_fault
from ..common.rate import Rate
from ..engine.layout import dp_size
from ..inspection.advice import Known, advice_for
from ..inspection.verdicts import Cause
from ..store.records import Incident, IncidentKind
from .condition import EngineCondition
from .diagnosis import Pattern, describe_probes
from .joining import Joining
from .ledger import Ledger

BURST_WAIT = 300.0
SPLIT_AFTER = (0, 20, 80, 320)
"""A spike opens on few responses, so they are split again after this many more bad ones."""
_FIRST_ROW_MARGIN = 0.5
"""An incident begins this much earlier, so that a split includes its first bad response."""

log = structlog.get_logger()


class SpikeFigures(Struct, frozen=True, omit_defaults=True):
    bad: int
    responses: int
    bad_share: float
    parsed_calls: int | None = None
    with_tools: bool | None = None
    bad_dp_rank: int | None = None
    worse_by: str = ""
    audit: str = ""
    """What the audits of its responses have shown, as an `AuditOutcome`."""


@dataclass(frozen=True, slots=True)
class DiagnosisSources:
    """What a diagnosis draws on, by engine."""

    split: Callable[[str, float], Awaitable[Mapping[str, Any]]]
    probes: Mapping[str, Prober]
    flags: Callable[[str], tuple[Mapping[str, Any], ...]]


@dataclass(slots=True)
class _OpenSpike:
    condition: EngineCondition[SpikeFigures]
    first_bad: int
    """The diagnosis begins when the detector has counted this many bad responses."""
    corrupt: bool
    splits: int = 0
    has_probed: bool = False
    probes: str = ""
    """A sentence on what the probes showed."""
    probes_answered: bool = False
    audited: tuple[AuditOutcome, str] | None = None
    """What the audits of its own responses show, and a sentence on them."""
    tasks: list[asyncio.Task[None]] = field(default_factory=list)


class SpikeSource:
    kind = IncidentKind.LEAK_SPIKE
    figures_type = SpikeFigures
    action = ""

    def __init__(
        self,
        engine: str,
        detector: SpikeDetector,
        ledger: Ledger,
        joining: Joining,
        sources: DiagnosisSources,
    ) -> None:
        self.engine, self.detector = engine, detector
        self._ledger, self._joining, self._sources = ledger, joining, sources
        self._open: _OpenSpike | None = None

    def current(self) -> EngineCondition[SpikeFigures] | None:
        spike, now = self._open, time.monotonic()
        code = spike.condition.code if spike else None
        if self._joining.leaves_to_others(self.engine, self.kind, code, now) or spike is None:
            return None
        found = spike.condition
        key = spike.corrupt, spike.probes_answered, bool(found.diagnosis), found.figures.worse_by
        return replace(found, update_key=(key, found.figures.audit))

    def resume(self, earlier: EngineCondition[SpikeFigures]) -> None:
        """What is left of the diagnosis waits for a new bad response."""
        figures, is_diagnosed = earlier.figures, bool(earlier.diagnosis)
        has_tools = figures.with_tools
        if has_tools is None:  # Earlier releases stored this only in words.
            has_tools = "requests with tools" in earlier.reason
        where = TrafficKind(has_tools, figures.bad_dp_rank)
        self.detector.resume(time.monotonic(), where, Rate(figures.bad, figures.responses))
        self._open = _OpenSpike(earlier, 1, self._is_corrupt(), int(is_diagnosed), is_diagnosed)

    def resolution(self) -> str:
        lull = self.detector.cure.lull
        why = f"has ended: {lull.bad} of the last {lull.total} responses were bad"
        if not self.detector.settings.enabled:
            why = "is no longer judged (spikes.enabled)"
        return f"The spike on {self.engine} {why}."

    def same_fault(self) -> Incident | None:
        return self._joining.corruption_for(self.engine)

    def judge(self, group: asyncio.TaskGroup) -> None:
        """Bring the condition up to date. Diagnoses run in `group`."""
        detector = self.detector
        detector.judge(time.monotonic())
        if (where := detector.uncured) is None:
            for task in self._open.tasks if self._open else ():
                task.cancel()
            self._open = None
            return
        if where.dp_rank is not None and not self._has_rank(where.dp_rank):
            detector.uncured = where._replace(dp_rank=None)
        if detector.spike:
            self._follow_cause(detector.spike, where)
        if self._open:
            self._follow_audits(self._open)
        if self._open and (incident := self._ledger.open_incident(self.engine, self.kind)):
            self._look_into(self._open, incident, group)

    def _follow_cause(self, spike: Spike, where: TrafficKind) -> None:
        """A spike's cause is that of most of its responses, and those keep coming."""
        [(cause, count)] = spike.causes.most_common(1)
        if self._open and count <= spike.causes[self._open.condition.code]:
            return
        rate, which = spike.rate, " to requests with tools" if spike.tools_only else ""
        reason = (
            f"{rate.bad} of {rate.total} responses{which} ({rate.share:.0%}) in "
            f"{describe_duration(time.monotonic() - spike.began_at)}; "
            f"{count} are {Cause(cause).verdict} ({cause})."
        )
        share = round(rate.share, 3)
        figures = SpikeFigures(rate.bad, rate.total, share, spike.parsed_calls, *where)
        if self._open is None:
            began_at = spike.began_at - _FIRST_ROW_MARGIN
            found = EngineCondition(code=cause, reason=reason, figures=figures, began_at=began_at)
            self._open = _OpenSpike(found, self.detector.bad_so_far, self._is_corrupt())
        figures = structs.replace(figures, worse_by=self._open.condition.figures.worse_by)
        self._restate(self._open, code=cause, reason=reason, figures=figures)

    def _follow_audits(self, spike: _OpenSpike) -> None:
        probes = (self._sources.probes[name] for name in self._joining.serving(self.engine))
        since = spike.condition.began_at
        outcomes = [found for each in probes for found in each.audits.of_bad_responses(since)]
        if outcomes and (audited := sum_up(outcomes)) != spike.audited:
            spike.audited = audited
            self._restate(spike)

    def _look_into(self, spike: _OpenSpike, incident: Incident, group: asyncio.TaskGroup) -> None:
        if not spike.corrupt and self._is_corrupt():
            spike.corrupt = True
            self._restate(spike)
        more_bad = self.detector.bad_so_far - spike.first_bad
        is_paged = incident.receivers is not None
        if not is_paged or more_bad < 0:
            return
        if not (spike.has_probed or spike.corrupt):
            spike.has_probed = True
            spike.tasks.append(group.create_task(self._probe(spike, incident)))
        if (due := sum(more_bad >= count for count in SPLIT_AFTER)) > spike.splits:
            spike.splits = due
            spike.tasks.append(group.create_task(self._split(spike, incident)))

    async def _split(self, spike: _OpenSpike, incident: Incident) -> None:
        # Earlier responses are left out, or whatever has changed since would look like a cause.
        try:
            pattern = Pattern.of(await self._sources.split(self.engine, incident.began_at))
        except Unavailable as error:
            log.warning("a spike was not split", id=incident.id, reason=str(error))
            self._ledger.note(incident, "diagnosis", f"The responses were not compared: {error}.")
            return
        except Exception as error:
            log.error("a spike was not split", id=incident.id, fault=describe_fault(error))
            self._ledger.note(incident, "diagnosis", "The responses could not be compared.")
            return
        if spike.condition.figures.worse_by and not pattern.dimensions:
            return  # Keep the earlier diagnosis, since a remedy may have removed the pattern.
        self._ledger.note(incident, "diagnosis", pattern.sentence)
        figures = structs.replace(spike.condition.figures, worse_by=pattern.dimensions)
        self._restate(spike, diagnosis=pattern.sentence, suspect=pattern.suspect, figures=figures)

    async def _probe(self, spike: _OpenSpike, incident: Incident) -> None:
        probes = {name: self._sources.probes[name] for name in self._joining.serving(self.engine)}
        usable = {name: each for name, each in probes.items() if each.reads_anything}
        began = time.monotonic()
        try:
            async with asyncio.timeout(BURST_WAIT):
                tallies = await asyncio.gather(*(each.burst() for each in usable.values()))
        except TimeoutError:
            tallies = [each.tally(began) for each in usable.values()]
        if any(each.corruption for each in usable.values()):
            return  # The corruption has an incident of its own.
        why_none = None if usable else probes[self.engine].unavailable
        spike.probes = describe_probes(dict(zip(usable, tallies, strict=True)), why_none)
        self._follow_audits(spike)
        if not spike.audited:
            why = filter(None, (p.not_audited or p.audits.last_skip for p in probes.values()))
            spike.probes += f" None of its responses was audited. {next(why, '')}".rstrip()
        spike.probes_answered = any(tally.total for tally in tallies)
        self._ledger.note(incident, "diagnosis", spike.probes)
        self._restate(spike)

    def _restate(self, spike: _OpenSpike, **changes: Any) -> None:
        """Change the condition, and fit its advice to what is known now."""
        found = replace(spike.condition, **changes)
        clean_share, calls = 1 - found.figures.bad_share, found.figures.parsed_calls
        outcome, audited = spike.audited or (AuditOutcome.UNKNOWN, "")
        flags, step = self._sources.flags(self.engine), NEXT_STEPS[outcome]
        known = Known(flags, clean_share, calls, found.suspect, spike.corrupt, audited=step)
        advice = [advice_for(cause, known) for cause in Cause if cause == found.code]
        details = " ".join(
            [audited, found.diagnosis, *advice, "" if spike.corrupt else spike.probes]
        )
        if audited:
            found = replace(found, figures=structs.replace(found.figures, audit=outcome.value))
        headline = f"Engine {self.engine} gives many bad responses"
        spike.condition = replace(found, headline=headline, details=details)

    def _is_corrupt(self) -> bool:
        """Whether a corruption explains the spike, or did so before it ended."""
        incident = self._ledger.open_incident(self.engine, self.kind)
        sharing = self._ledger.sharing(incident) if incident else []
        shares = any(each.kind is IncidentKind.CORRUPTION for each in sharing)
        return shares or self.same_fault() is not None

    def _has_rank(self, rank: int) -> bool:
        sizes = map(dp_size, self._sources.flags(self.engine))
        return any(size is None or rank < size for size in sizes)
