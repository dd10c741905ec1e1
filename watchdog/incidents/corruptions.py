"""The condition of an engine whose probes or audits get wrong data."""

import math
import time

from msgspec import Struct

from ..checks.cache.prober import Prober
from ..checks.cache.reads import TIERS, USUAL_SHARE, Corruption, Fault
from ..store.records import Incident, IncidentKind
from .condition import EngineCondition
from .joining import Joining

_HEADLINES = {
    Fault.CACHE: "reads wrong data from its prefix cache",
    Fault.TRANSFER: "passes wrong data from prefill to decode",
    Fault.COMPUTATION: "gives wrong answers, with or without its cache",
    Fault.KV_CANARY: "reports a corrupt KV cache",
}


class CorruptionFigures(Struct, frozen=True, omit_defaults=True):
    cached_reads: int
    cached_wrong: int
    uncached_reads: int
    uncached_wrong: int
    least_wrong_share: float | None = None
    tiers: str = ""
    """Joined by commas, like the ranks."""
    wrong_dp_ranks: str = ""
    least_prompt_tokens: int = 0
    """Set if only real turns went wrong."""
    unseen_seconds: int | None = None
    """For how long before its first wrong read the fault may have gone on."""


class CorruptionSource:
    kind = IncidentKind.CORRUPTION
    figures_type = CorruptionFigures
    action = "Nothing has been done so far."

    def __init__(self, engine: str, probes: Prober, joining: Joining) -> None:
        self.engine, self._probes, self._joining = engine, probes, joining
        self._seen: Corruption | None = None
        self._condition: EngineCondition[CorruptionFigures] | None = None
        self._correct_since = time.monotonic()

    def current(self) -> EngineCondition[CorruptionFigures] | None:
        before, found = self._seen, self._probes.corruption
        self._seen = found
        if found is None:
            return None
        if before is None or self._probes.tally(self._correct_since).wrong:
            self._correct_since = time.monotonic()
        # Only wrong reads update the figures. Correct ones after a cure would dilute them.
        if not before or _place(before) != _place(found) or found.tally.wrong > before.tally.wrong:
            self._condition = self._describe(found)
        return self._condition

    def resume(self, earlier: EngineCondition[CorruptionFigures]) -> None:
        figures, unseen = earlier.figures, earlier.figures.unseen_seconds
        self._seen = Corruption(
            Fault(earlier.code),
            earlier.reason,
            earlier.began_at,
            tiers=tuple(tier for tier in TIERS if tier in figures.tiers.split(",")),
            dp_ranks=tuple(int(rank) for rank in figures.wrong_dp_ranks.split(",") if rank),
            share=USUAL_SHARE if figures.least_wrong_share is None else figures.least_wrong_share,
            least_tokens=figures.least_prompt_tokens,
            exposed_since=earlier.began_at - (math.inf if unseen is None else unseen),
        )
        self._condition = self._describe(self._seen)
        self._probes.resume(self._seen)

    def resolution(self) -> str:
        if (why := self._probes.unavailable) and not self._probes.reads_anything:
            return f"Engine {self.engine} is no longer probed, so the fault may remain. {why}"
        needs_audits = self._condition and self._condition.figures.least_prompt_tokens
        if needs_audits and (why := self._probes.not_audited):
            return f"Engine {self.engine} is no longer audited, so the fault may remain. {why}"
        reads = self._probes.tally(self._correct_since)
        if not reads.cached + reads.uncached:
            return f"Engine {self.engine} no longer shows the fault, but no probe confirms it yet."
        return (
            f"Engine {self.engine} computes rightly again: the last {reads.cached} cached "
            f"and {reads.uncached} uncached reads were correct."
        )

    def same_fault(self) -> Incident | None:
        return self._joining.spike_for(self.engine)

    def _describe(self, found: Corruption) -> EngineCondition[CorruptionFigures]:
        reads, unseen = found.tally, found.began_at - found.exposed_since
        name = self._joining.cache_owner(self.engine) if found.fault is Fault.CACHE else self.engine
        return EngineCondition(
            code=found.fault.value,
            headline=f"Engine {name} {_HEADLINES[found.fault]}",
            reason=found.summary,
            figures=CorruptionFigures(
                reads.cached,
                reads.cached_wrong,
                reads.uncached,
                reads.uncached_wrong,
                None if found.fault is Fault.KV_CANARY else round(found.share, 4),
                ",".join(found.tiers),
                ",".join(map(str, found.dp_ranks[:64])),
                found.least_tokens,
                math.ceil(max(unseen, 0)) if math.isfinite(unseen) else None,
            ),
            began_at=found.began_at,
            update_key=_place(found),
        )


def _place(corruption: Corruption) -> object:
    return corruption.fault, corruption.tiers, corruption.dp_ranks
