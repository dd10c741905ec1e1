"""Recovery's metrics."""

import time
from collections.abc import Mapping
from enum import StrEnum

from prometheus_client import CollectorRegistry

from ..common.metrics import Families
from .outage import Phase
from .remedies.applied import LASTING, AppliedRemedy
from .remedies.check import RemedyOutcome
from .settings import Remedy


class RestartOutcome(StrEnum):
    RECOVERED = "recovered"
    FAILED = "failed"
    NOT_CURED = "not_cured"


class RecoveryMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        make = Families(registry, "engine")
        self.restarts = make.counter(
            "restarts_total",
            "Restarts, counted once their outcome is known: the engine recovered, the action "
            "failed, or the action succeeded but the engine did not recover.",
            "outcome",
        )
        self.remedies = make.counter(
            "spike_remedies_total",
            "Remedies that were begun for a leak spike or a corruption.",
            "remedy",
        )
        self._in_force = make.gauge(
            "remedy_in_force",
            "1 while a cap on concurrency or a bypass of the cache is in force.",
            "remedy",
        )
        self._ends = make.gauge(
            "remedy_end_timestamp_seconds",
            "When a bypass expires, or when a cap would end if its incident ended now; else 0.",
            "remedy",
        )
        self._outcome = make.gauge(
            "remedy_outcome",
            "1 for what the check of a recently applied remedy has found.",
            "remedy",
            "outcome",
        )
        self.last_restart = make.gauge(
            "last_restart_timestamp_seconds", "When the last restart began, or 0 if none has."
        )
        self.restarts_in_window = make.gauge(
            "restarts_in_window", "Automatic restarts that count against the budget now."
        )
        self._outages = make.counter(
            "outages_total", "Outages that have ended, with or without a restart by the watchdog."
        )
        self._outage_seconds = make.counter(
            "outage_seconds_total",
            "Time from the last token to the next, added when an outage ends. The phases add up "
            "to the whole.",
            "phase",
        )
        self._last_outage = make.gauge(
            "last_outage_seconds", "The phases of the last outage, or 0 if none has ended.", "phase"
        )
        self.gave_up = make.gauge("recovery_gave_up", "1 while no more restarts are tried.")
        self.paused = make.gauge("recovery_paused", "1 while an operator has paused recovery.")
        self.drained = make.gauge("drained", "1 while an operator has drained the engine.")
        self.history_saved = Families(registry).gauge(
            "restart_history_saved",
            "0 while the restart history cannot be written to the state directory.",
        )

    def add_engine(self, engine: str) -> None:
        self.last_restart.labels(engine)
        for outcome in RestartOutcome:
            self.restarts.labels(engine, outcome)
        for remedy in Remedy:
            self.remedies.labels(engine, remedy)
        self.show_remedies(engine, {})
        self._outages.labels(engine)
        for phase in Phase:
            self._outage_seconds.labels(engine, phase)
            self._last_outage.labels(engine, phase)

    def show_remedies(self, engine: str, applied: Mapping[Remedy, AppliedRemedy]) -> None:
        ahead = time.time() - time.monotonic()
        for remedy in Remedy:
            each = applied.get(remedy)
            for outcome in RemedyOutcome:
                found = each is not None and each.finding.outcome is outcome
                self._outcome.labels(engine, remedy, outcome).set(found)
            if remedy in LASTING:
                until = each.until if each else None
                self._in_force.labels(engine, remedy).set(until is not None)
                self._ends.labels(engine, remedy).set(round(until + ahead) if until else 0)

    def add_outage(self, engine: str, seconds: Mapping[Phase, float]) -> None:
        self._outages.labels(engine).inc()
        for phase, length in seconds.items():
            self._outage_seconds.labels(engine, phase).inc(length)
            self._last_outage.labels(engine, phase).set(length)
