"""Turns what one engine's known-answer probes find into an incident."""

import time

from ..checks.cache.interfaces import Probes
from ..checks.cache.reads import TIERS, USUAL_SHARE, Corruption, Fault, ReadCounts
from ..store.records import Figures, Incident, IncidentKind
from .joining import Joining
from .ledger import Ledger

_HEADLINES = {
    Fault.CACHE: "reads wrong data from its prefix cache",
    Fault.TRANSFER: "passes wrong data from prefill to decode",
    Fault.COMPUTATION: "gives wrong answers, with or without its cache",
    Fault.KV_CANARY: "reports a corrupt KV cache",
}
_NO_ACTION = "Nothing has been done so far."


class CorruptionTracker:
    def __init__(self, engine: str, probes: Probes, ledger: Ledger, joining: Joining) -> None:
        self._engine = engine
        self._probes = probes
        self._ledger = ledger
        self._joining = joining
        self._seen: Corruption | None = None
        self._sound_since = time.monotonic()

    @property
    def incident(self) -> Incident | None:
        return next(iter(self._ledger.unresolved(self._engine, IncidentKind.CORRUPTION)), None)

    def resume(self, incident: Incident) -> None:
        """Hand the probes a fault that an earlier process found."""
        self._seen = _corruption_of(incident)
        self._probes.resume(self._seen)

    def poll(self) -> None:
        found, incident = self._probes.corruption, self.incident
        before, self._seen = self._seen, found
        if found is None:
            if incident:
                self._ledger.resolve(incident, self._resolution())
            return
        if incident is None or self._probes.tally(self._sound_since).wrong:
            self._sound_since = time.monotonic()
        headline = f"Engine {self._engine} {_HEADLINES[found.fault]}"
        if incident is None:
            self._ledger.open(
                IncidentKind.CORRUPTION,
                self._engine,
                headline=headline,
                reason=found.summary,
                reason_code=found.fault.value,
                action=_NO_ACTION,
                figures=_figures(found),
                lasted=max(0.0, time.monotonic() - found.began_at),
                joins=self._joining.spike_for(self._engine),
            )
        elif before is None or _is_news(before, found):
            incident.reason_code, incident.figures = found.fault.value, _figures(found)
            self._ledger.restate(incident, headline, found.summary)
            if before is None or _place(before) != _place(found):
                self._ledger.note(incident, "state", incident.summary)
                self._ledger.update(incident)

    def _resolution(self) -> str:
        if why := self._probes.unavailable:
            return f"Engine {self._engine} is no longer probed, so the fault may remain. {why}"
        sound = self._probes.tally(self._sound_since)
        if not sound.cached + sound.uncached:
            return f"Engine {self._engine} no longer shows the fault, but no probe confirms it yet."
        return (
            f"Engine {self._engine} answers probes rightly again: the last {sound.cached} cached "
            f"and {sound.uncached} uncached reads were sound."
        )


def _place(corruption: Corruption) -> object:
    return corruption.fault, corruption.tiers, corruption.dp_ranks


def _is_news(before: Corruption, found: Corruption) -> bool:
    """Sound reads are none: those after a cure would only water down the fault's figures."""
    return _place(before) != _place(found) or found.tally.wrong > before.tally.wrong


def _figures(corruption: Corruption) -> Figures:
    counts = corruption.tally
    figures: Figures = {
        "cached_reads": counts.cached,
        "cached_wrong": counts.cached_wrong,
        "uncached_reads": counts.uncached,
        "uncached_wrong": counts.uncached_wrong,
    }
    if corruption.fault is not Fault.KV_CANARY:
        figures["least_wrong_share"] = round(corruption.share, 4)
    if corruption.tiers:
        figures["tiers"] = ",".join(corruption.tiers)
    if corruption.dp_ranks:
        figures["wrong_dp_ranks"] = ",".join(map(str, corruption.dp_ranks[:64]))
    return figures


def _corruption_of(incident: Incident) -> Corruption:
    """Read a fault back from its incident. The counts stay with the incident."""
    tiers = str(incident.figures.get("tiers", "")).split(",")
    ranks = str(incident.figures.get("wrong_dp_ranks", "")).split(",")
    return Corruption(
        next((fault for fault in Fault if fault == incident.reason_code), Fault.COMPUTATION),
        incident.reason,
        time.monotonic() - max(0.0, time.time() - incident.began_at),
        ReadCounts(),
        tuple(tier for tier in TIERS if tier in tiers),
        tuple(int(rank) for rank in ranks if rank),
        float(incident.figures.get("least_wrong_share", USUAL_SHARE)),
    )
