"""Turns one engine's states, and what recovery does about them, into incidents."""

import time

from ..checks.health.assessment import Assessment, State
from ..common.durations import describe_duration
from ..recovery.interfaces import EventKind, RecoveryEvent
from ..recovery.policy import DecisionReason
from ..store.records import Figures, Incident, IncidentKind
from .ledger import Ledger

_OUTAGES = {State.WEDGED: IncidentKind.WEDGE, State.DOWN: IncidentKind.DOWN}
_NO_ACTION = "Nothing has been done so far."

# A page waits a moment to learn what is being done, which the `_ACTIONS` events say. A restart
# that has just begun may still fail in that moment, so only `_SETTLED` events end the wait.
_SETTLED = (EventKind.WITHHELD, EventKind.RESTART_FAILED, EventKind.GAVE_UP)
_ACTIONS = (
    *_SETTLED,
    EventKind.RESTART_STARTED,
    EventKind.RESTART_DONE,
    EventKind.RECOVERED,
)


class OutageTracker:
    """An outage is one incident from its first symptom until each rank is seen to work.

    It may pass through `down`, `starting` and `wedged` again on the way.
    """

    def __init__(self, engine: str, ledger: Ledger) -> None:
        self._engine = engine
        self._ledger = ledger
        self._latest: Assessment | None = None
        self._is_planned = False
        self._failed_action: str | None = None

    @property
    def incident(self) -> Incident | None:
        return next(iter(self._ledger.unresolved(self._engine, *_OUTAGES.values())), None)

    @property
    def incidents(self) -> list[Incident]:
        """The outage, and `gave_up` if that is open too."""
        return self._ledger.unresolved(self._engine, *_OUTAGES.values(), IncidentKind.GAVE_UP)

    def on_assessment(self, assessment: Assessment) -> Incident | None:
        """Returns the incident that this assessment opens, if it opens one."""
        self._latest = assessment
        if assessment.works:
            self._failed_action = None
            self._resolve(*(kind for kind in IncidentKind if kind.is_outage))
            return None
        if incident := self.incident:
            self._ledger.note(incident, "state", f"Now {assessment.state}: {assessment.summary}")
            return None
        if _is_own_outage(assessment) and not self._is_planned:
            return self._open(assessment)
        is_paged = assessment.follows_peer or self._ledger.unresolved(
            self._engine, IncidentKind.PAUSED
        )
        if assessment.keeps_clients_waiting and not is_paged:
            return self._open_pause(assessment)
        return None

    def on_recovery(self, event: RecoveryEvent) -> None:
        self._track_restart(event)
        if event.kind is EventKind.GAVE_UP:
            self._give_up(event)
        line = f"{event.summary} {event.output}"
        for incident in self.incidents:
            self._ledger.note(incident, "recovery", line)
            if event.kind in _ACTIONS and incident.kind is not IncidentKind.GAVE_UP:
                self._ledger.set_action(incident, event.summary)
                if event.kind in _SETTLED:
                    self._ledger.announce(incident)
        if event.kind is EventKind.GAVE_UP_ENDED:
            self._resolve(IncidentKind.GAVE_UP)

    def _track_restart(self, event: RecoveryEvent) -> None:
        """An engine that is down for a planned restart has no incident, unless the restart fails.

        A restart is planned unless this engine's own failure has caused it.
        """
        if event.kind is EventKind.RESTART_STARTED:
            failed = event.reason in (DecisionReason.DOWN, DecisionReason.WEDGED)
            self._is_planned = not (failed and event.caused_by == self._engine)
        elif event.kind is EventKind.RECOVERED:
            self._is_planned = False
        elif event.kind is EventKind.RESTART_FAILED:
            self._is_planned = False
            self._failed_action = event.summary
            if self.incident is None and self._latest and _is_own_outage(self._latest):
                self._open(self._latest)

    def _open(self, assessment: Assessment) -> Incident:
        partly = "partly " if assessment.partial else ""
        return self._ledger.open(
            _OUTAGES[assessment.state],
            self._engine,
            headline=f"Engine {self._engine} is {partly}{assessment.state}",
            reason=assessment.summary,
            reason_code=assessment.reason.value,
            action=self._failed_action or _NO_ACTION,
            figures=_figures(assessment),
            lasted=assessment.stalled_for,
        )

    def _open_pause(self, assessment: Assessment) -> Incident:
        return self._ledger.open(
            IncidentKind.PAUSED,
            self._engine,
            headline=f"Engine {self._engine} keeps clients waiting",
            reason=assessment.summary,
            reason_code=assessment.reason.value,
            action="It is not restarted for this.",
            figures={"open_requests": assessment.evidence.get("open_requests", 0)},
        )

    def _give_up(self, event: RecoveryEvent) -> None:
        is_healthy = self._latest is not None and self._latest.works
        if is_healthy or self._ledger.unresolved(self._engine, IncidentKind.GAVE_UP):
            return
        outage = self.incident
        incident = self._ledger.open(
            IncidentKind.GAVE_UP,
            self._engine,
            headline=f"Engine {self._engine} needs a person",
            reason=f"{event.summary} {outage.summary if outage else ''}",
            reason_code=IncidentKind.GAVE_UP.value,
            action="No more restarts are tried until the engine serves again.",
            figures={"outage": outage.id, **outage.figures} if outage else {},
        )
        if outage:
            self._ledger.set_action(outage, event.summary)
            self._ledger.announce(outage)
        self._ledger.announce(incident)

    def _resolve(self, *kinds: IncidentKind) -> None:
        for incident in self._ledger.unresolved(self._engine, *kinds):
            lasted = describe_duration(max(0.0, time.time() - incident.began_at))
            self._ledger.resolve(incident, f"Engine {self._engine} serves again after {lasted}.")


def _is_own_outage(assessment: Assessment) -> bool:
    """One fault gives one page, so an engine that only waits for a failed one has no incident."""
    return assessment.state in _OUTAGES and not assessment.follows_peer


def _figures(assessment: Assessment) -> Figures:
    figures: Figures = {
        "seconds_without_progress": round(assessment.stalled_for, 1),
        "proven": assessment.proven,
    }
    if len(assessment.ranks) > 1 and assessment.wedged_ranks:
        figures["wedged_dp_ranks"] = ",".join(map(str, assessment.wedged_ranks[:64]))
        figures["dp_ranks"] = len(assessment.ranks)
    for name in ("open_requests", "cancels_last_minute"):
        if isinstance(count := assessment.evidence.get(name), int):
            figures[name] = count
    return figures
