"""The condition of an engine that fails or loses requests, or crawls."""

import time

from ..checks.pace.detector import Degradation, DegradedFigures, Detector, Symptom
from ..store.records import Incident, IncidentKind
from .condition import EngineCondition
from .joining import Joining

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

    def current(self) -> EngineCondition[DegradedFigures] | None:
        found, now = self._detector.degradation, time.monotonic()
        code = found.symptom.value if found else None
        if self._joining.leaves_to_others(self.engine, self.kind, code, now) or found is None:
            return None
        figures = found.figures
        return EngineCondition(
            code=found.symptom.value,
            headline=f"Engine {self.engine} {_HEADLINES[found.symptom]}",
            reason=found.summary,
            figures=figures,
            began_at=found.began_at,
            update_key=tuple(map(bool, (figures.load, figures.slow_dp_ranks, figures.lost))),
        )

    def resume(self, earlier: EngineCondition[DegradedFigures]) -> None:
        found = Degradation(
            Symptom(earlier.code), earlier.reason, earlier.began_at, earlier.figures
        )
        self._detector.resume(found, time.monotonic())

    def resolution(self) -> str:
        return f"Engine {self.engine} is no longer degraded: {self._detector.resolution}."

    def same_fault(self) -> Incident | None:
        """A router shows the faults of the engines behind it."""
        near = (*self._joining.serving(self.engine), *self._joining.served_by(self.engine))
        return next(iter(self._joining.open_on(near, self.kind)), None)
