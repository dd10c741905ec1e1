"""The condition of an engine that fails or loses requests, or crawls."""

import time

from ..checks.pace.detector import Degradation, DegradedFigures, Detector, Symptom
from ..store.records import Incident, IncidentKind
from .condition import EngineCondition
from .joining import Elsewhere, Joining

_REPLICA_GONE = "replica_gone"
_MAX_NAMED = 8
_HEADLINES = {
    Symptom.ERRORS: "fails many requests",
    Symptom.LOST: "loses requests",
    Symptom.SLOW: "is far slower than usual",
}


class DegradationSource:
    kind = IncidentKind.DEGRADED
    figures_type = DegradedFigures
    action = "It still serves, so it is not restarted."

    def __init__(self, engine: str, detector: Detector, joining: Joining) -> None:
        self.engine, self._detector, self._joining = engine, detector, joining
        self._is_short = False
        """Whether its last condition was that of a lost replica."""

    def current(self) -> EngineCondition[DegradedFigures] | None:
        found, now = self._detector.degradation, time.monotonic()
        code = found.symptom.value if found else None
        if self._joining.leaves_to_others(self.engine, self.kind, code, now) or found is None:
            return self._engines_gone()
        self._is_short = False
        figures = found.figures
        return EngineCondition(
            code=found.symptom.value,
            headline=f"Engine {self.engine} {_HEADLINES[found.symptom]}",
            reason=found.summary,
            figures=figures,
            began_at=found.began_at,
            update_key=tuple(map(bool, (figures.load, figures.slow_dp_ranks, figures.lost))),
        )

    def _engines_gone(self) -> EngineCondition[DegradedFigures] | None:
        """A router's watchdog speaks for replicas whose own cannot."""
        if not (gone := self._joining.elsewhere.get(self.engine, Elsewhere()).gone):
            return None
        self._is_short, names = True, ", ".join(name for _, name in gone[:_MAX_NAMED])
        return EngineCondition(
            code=_REPLICA_GONE,
            headline=f"Engine {self.engine} has lost a replica",
            reason=f"The watchdog of {names} cannot be reached, and so neither can the engine.",
            figures=DegradedFigures(),
            began_at=gone[0][0],
            update_key=names,
        )

    def resume(self, earlier: EngineCondition[DegradedFigures]) -> None:
        if earlier.code == _REPLICA_GONE:
            self._is_short = True
            return
        found = Degradation(
            Symptom(earlier.code), earlier.reason, earlier.began_at, earlier.figures
        )
        self._detector.resume(found, time.monotonic())

    def resolution(self) -> str:
        if self._is_short:
            return f"Engine {self.engine} no longer knows of a replica that cannot be reached."
        return f"Engine {self.engine} is no longer degraded: {self._detector.resolution}."

    def same_fault(self) -> Incident | None:
        """A router shows the faults of the engines behind it."""
        near = (*self._joining.serving(self.engine), *self._joining.served_by(self.engine))
        return next(iter(self._joining.open_on(near, self.kind)), None)
