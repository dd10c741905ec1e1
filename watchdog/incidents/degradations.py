"""Turns one engine's degradation into an incident."""

import time

from ..checks.pace.detector import Degradation, Detector, Symptom
from ..store.records import Incident, IncidentKind
from .joining import Joining
from .ledger import Ledger

_HEADLINES = {Symptom.ERRORS: "fails many requests", Symptom.SLOW: "is far slower than usual"}
_RESTATE_EVERY = 30.0


class DegradationTracker:
    def __init__(self, engine: str, detector: Detector, ledger: Ledger, joining: Joining) -> None:
        self._engine, self._detector, self._ledger = engine, detector, ledger
        self._joining = joining
        self._restated_at = time.monotonic()

    def resume(self, incident: Incident) -> None:
        symptom = Symptom.SLOW if incident.reason_code == Symptom.SLOW else Symptom.ERRORS
        now = time.monotonic()
        began_at = now - max(0.0, time.time() - incident.began_at)
        earlier = Degradation(symptom, incident.reason, began_at, incident.figures)
        self._detector.resume(earlier, now)

    def poll(self) -> None:
        found, now = self._detector.degradation, time.monotonic()
        incident = next(iter(self._ledger.unresolved(self._engine, IncidentKind.DEGRADED)), None)
        if found is None:
            if incident:
                why = self._detector.resolution or "it has not been seen since the watchdog started"
                self._ledger.resolve(
                    incident, f"Engine {self._engine} is no longer degraded: {why}"
                )
            return
        headline = f"Engine {self._engine} {_HEADLINES[found.symptom]}"
        if incident is None:
            # A router shows the faults of the engines behind it, and those are one fault.
            near = (*self._joining.serving(self._engine), *self._joining.served_by(self._engine))
            self._ledger.open(
                IncidentKind.DEGRADED,
                self._engine,
                headline=headline,
                reason=found.summary,
                reason_code=found.symptom.value,
                action="It still serves, so it is not restarted.",
                figures=dict(found.figures),
                lasted=max(0.0, now - found.began_at),
                joins=next(iter(self._joining.open_on(near, IncidentKind.DEGRADED)), None),
            )
            self._restated_at = now
            return
        is_news = found.figures.keys() - incident.figures.keys() or (
            found.symptom != incident.reason_code
        )
        if is_news or now - self._restated_at >= _RESTATE_EVERY:
            incident.reason_code, incident.figures = found.symptom.value, dict(found.figures)
            self._ledger.restate(incident, headline, found.summary)
            self._restated_at = now
        if is_news:
            self._ledger.note(incident, "state", incident.summary)
            self._ledger.update(incident)
