"""Turns one engine's spikes into incidents, and finds out what their bad responses share."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import structlog

from ..checks.cache.interfaces import Probes
from ..checks.rates.settings import SpikeSettings
from ..checks.rates.spikes import Spike, SpikeDetector, TrafficKind
from ..common.durations import describe_duration
from ..common.errors import Unavailable
from ..common.logs import describe_fault
from ..inspection.advice import Known, advice_for
from ..inspection.verdicts import Cause
from ..store.records import Figures, Incident, IncidentKind
from .diagnosis import Pattern, describe_probes
from .joining import Joining
from .ledger import Ledger

JUDGE_INTERVAL = 0.5
BURST_WAIT = 300.0
SPLIT_AFTER = (0, 20, 80, 320)
"""A spike opens on few responses, so they are split again after this many more bad ones."""

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class DiagnosisSources:
    """What a diagnosis draws on. The mappings are by engine."""

    split: Callable[[str, float], Awaitable[Mapping[str, Any]]]
    probes: Mapping[str, Probes]
    flags: Mapping[str, Mapping[str, Any]]


@dataclass(slots=True)
class _Findings:
    """What this process has learnt about the open spike."""

    begins_at: int
    """The detector's count of bad responses at which it begins to look."""
    splits: int = 0
    has_probed: bool = False
    probes: str = ""
    corrupt: bool = False
    tasks: list[asyncio.Task[None]] = field(default_factory=list)


def _describe(spike: Spike, lasted: float) -> tuple[str, str, Figures]:
    """The cause of most of its responses, the incident's reason, and its figures."""
    [((verdict, cause), count)] = spike.faults.most_common(1)
    which = "responses to requests with tools" if spike.tools_only else "responses"
    share = spike.bad / spike.total
    reason = (
        f"{spike.bad} of {spike.total} {which} ({share:.0%}) in {describe_duration(lasted)}; "
        f"{count} are {verdict} ({cause})."
    )
    figures: Figures = {"bad": spike.bad, "responses": spike.total, "bad_share": round(share, 3)}
    return cause, reason, figures | {"parsed_calls": spike.parsed_calls}


class SpikeTracker:
    def __init__(
        self,
        engine: str,
        settings: SpikeSettings,
        ledger: Ledger,
        joining: Joining,
        sources: DiagnosisSources,
    ) -> None:
        self.detector = SpikeDetector(settings)
        self._engine = engine
        self._ledger = ledger
        self._joining = joining
        self._sources = sources
        self._found = _Findings(0)

    def resume(self, incident: Incident) -> None:
        """Take over an earlier process's spike, and look into it once a bad response renews it."""
        figures = incident.figures
        has_tools = figures.get("with_tools", "requests with tools" in incident.reason)
        rank = figures.get("bad_dp_rank")
        where = TrafficKind(bool(has_tools), None if rank is None else int(rank))
        counts = int(figures.get("bad", 0)), int(figures.get("responses", 0))
        self.detector.resume(time.monotonic(), where, *counts)
        is_diagnosed = bool(incident.diagnosis)
        self._found = _Findings(1, int(is_diagnosed), is_diagnosed, corrupt=self._corrupt(incident))

    def judge(self, group: asyncio.TaskGroup, action: str) -> None:
        """`action` is what a new incident says is being done. Diagnoses run in `group`."""
        if spike := self.detector.judge(time.monotonic()):
            self._open(spike, action)
        for incident in self._ledger.unresolved(self._engine, IncidentKind.LEAK_SPIKE):
            if (where := self.detector.uncured) is not None:
                if where.dp_rank is not None and not self._has_rank(where.dp_rank):
                    self.detector.uncured = where._replace(dp_rank=None)
                self._follow_cause(incident)
                self._look_into(incident, group)
            else:
                self._resolve(incident)

    @property
    def _headline(self) -> str:
        return f"Engine {self._engine} gives many bad responses"

    def _open(self, spike: Spike, action: str) -> None:
        cause, reason, figures = _describe(spike, lasted := time.monotonic() - spike.began_at)
        where = self.detector.uncured or TrafficKind()
        figures["with_tools"] = where.has_tools
        if where.dp_rank is not None:
            figures["bad_dp_rank"] = where.dp_rank
        corruption = self._joining.corruption_for(self._engine)
        self._found = _Findings(self.detector.bad_so_far, corrupt=corruption is not None)
        clean_share = 1 - spike.bad / spike.total
        known = Known(self._flags(), clean_share, spike.parsed_calls, corrupt=self._found.corrupt)
        self._ledger.open(
            IncidentKind.LEAK_SPIKE,
            self._engine,
            headline=self._headline,
            reason=reason,
            advice=advice_for(Cause(cause), known),
            reason_code=cause,
            action=action,
            figures=figures,
            lasted=lasted + JUDGE_INTERVAL,
            joins=corruption,
        )

    def _follow_cause(self, incident: Incident) -> None:
        """A spike's cause is that of most of its responses, and those keep coming."""
        if (spike := self.detector.spike) is None:
            return
        counts = {cause: count for (_, cause), count in spike.faults.items()}
        if max(counts.values()) > counts.get(incident.reason_code, 0):
            cause, incident.reason, figures = _describe(spike, time.monotonic() - spike.began_at)
            incident.reason_code, incident.figures = cause, incident.figures | figures
            self._ledger.note(incident, "diagnosis", f"The cause has changed: {incident.reason}")
            self._restate(incident)

    def _resolve(self, incident: Incident) -> None:
        for task in self._found.tasks:
            task.cancel()
        cure = self.detector.cure
        why = f"has ended: {cure.bad} of the last {cure.total} responses were bad"
        if not self.detector.all.settings.enabled:
            why = "is no longer judged (spikes.enabled)"
        self._ledger.resolve(incident, f"The spike on {self._engine} {why}.")

    def _has_rank(self, rank: int) -> bool:
        sizes = (flags.get("dp_size") for flags in self._flags())
        return any(not isinstance(size, int) or rank < size for size in sizes)

    def _look_into(self, incident: Incident, group: asyncio.TaskGroup) -> None:
        found = self._found
        if not found.corrupt and self._corrupt(incident):
            found.corrupt = True
            self._restate(incident)
        more_bad = self.detector.bad_so_far - found.begins_at
        is_paged = incident.receivers is not None
        if not is_paged or more_bad < 0:
            return
        if not (found.has_probed or found.corrupt):
            found.has_probed = True
            found.tasks.append(group.create_task(self._probe(incident)))
        if (due := sum(more_bad >= count for count in SPLIT_AFTER)) > found.splits:
            found.splits = due
            found.tasks.append(group.create_task(self._split(incident)))

    async def _split(self, incident: Incident) -> None:
        # Earlier responses are left out, or whatever has changed since would look like a cause.
        try:
            pattern = Pattern.of(await self._sources.split(self._engine, incident.began_at))
        except Unavailable as error:
            log.warning("a spike was not split", id=incident.id, reason=str(error))
            self._ledger.note(incident, "diagnosis", f"The responses were not compared: {error}.")
            return
        except Exception as error:
            log.error("a spike was not split", id=incident.id, fault=describe_fault(error))
            self._ledger.note(incident, "diagnosis", "The responses could not be compared.")
            return
        before = incident.figures.get("worse_by", "") if incident.diagnosis else None
        if before and not pattern.dimensions:
            return  # A cure hides a pattern, and does not refute it.
        incident.diagnosis, incident.suspect = pattern.sentence, pattern.suspect
        if pattern.dimensions:
            incident.figures = incident.figures | {"worse_by": pattern.dimensions}
        self._ledger.note(incident, "diagnosis", pattern.sentence)
        self._restate(incident, is_news=pattern.dimensions != before)

    async def _probe(self, incident: Incident) -> None:
        probes = {name: self._sources.probes[name] for name in self._joining.serving(self._engine)}
        usable = {name: each for name, each in probes.items() if not each.unavailable}
        began = time.monotonic()
        try:
            async with asyncio.timeout(BURST_WAIT):
                tallies = await asyncio.gather(*(each.burst() for each in usable.values()))
        except TimeoutError:
            tallies = [each.tally(began) for each in usable.values()]
        if any(each.corruption for each in usable.values()):
            return  # Its incident tells of it.
        why_none = None if usable else probes[self._engine].unavailable
        self._found.probes = describe_probes(dict(zip(usable, tallies, strict=True)), why_none)
        self._ledger.note(incident, "diagnosis", self._found.probes)
        self._restate(incident, is_news=any(tally.total for tally in tallies))

    def _restate(self, incident: Incident, *, is_news: bool = True) -> None:
        found, figures = self._found, incident.figures
        calls = figures.get("parsed_calls")
        known = Known(
            self._flags(),
            1 - float(figures.get("bad_share", 1)),
            None if calls is None else int(calls),
            incident.suspect,
            found.corrupt,
        )
        advice = [advice_for(cause, known) for cause in Cause if cause == incident.reason_code]
        probes = "" if found.corrupt else found.probes
        self._ledger.restate(
            incident, self._headline, incident.reason, incident.diagnosis, *advice, probes
        )
        if is_news:
            self._ledger.update(incident)

    def _corrupt(self, incident: Incident) -> bool:
        """Whether a corruption explains it, or did so before it ended."""
        shares = any(e.kind is IncidentKind.CORRUPTION for e in self._ledger.sharing(incident))
        return shares or bool(self._joining.corruption_for(self._engine))

    def _flags(self) -> tuple[Mapping[str, Any], ...]:
        own, *behind = self._joining.serving(self._engine)
        return tuple(self._sources.flags.get(name, {}) for name in behind or [own])
