"""Looks for a relay's silent requests in its engine's counts, and gives up those that are gone."""

from collections.abc import Mapping
from typing import Any

from ..checks.health.monitor import Monitor
from ..checks.pace.lost import LostFinder
from ..common.rate import Rate
from ..common.traffic import LONG_SILENCE, Stay
from ..engine.layout import dp_size
from ..relay.backends.backend import Backend
from ..relay.turn.generation import Generation


class LostWatch:
    def __init__(self, monitor: Monitor, backend: Backend) -> None:
        self._monitor, self._backend = monitor, backend
        self._finder = LostFinder()
        self._ranks, self._counts_all = 1, True

    def note_arguments(self, arguments: Mapping[str, Any]) -> None:
        """A pipeline counts one micro-batch, and a diffusion model has a queue of its own."""
        self._ranks = dp_size(arguments) or 1
        is_pipeline = arguments.get("pp_size") not in (None, 1)
        self._counts_all = not (is_pipeline or arguments.get("dllm_algorithm"))

    def forget(self) -> None:
        self._finder.forget()
        self._backend.seeks_lost = False
        self._backend.ended_stays.clear()

    def give_up_before(self, sent_before: float, now: float) -> None:
        """For a router, none of whose engines has a request that was sent before this time."""
        for generation, stay in self._stays(now):
            is_lost = stay.sent_at < sent_before and now - stay.quiet_since >= LONG_SILENCE
            if is_lost and generation.give_up_attempt():
                self._backend.note_lost(stay)

    def _stays(self, now: float) -> list[tuple[Generation, Stay]]:
        generations = (each for each in self._backend.gate.active if isinstance(each, Generation))
        return [(each, stay) for each in generations if (stay := each.stay(now))]

    def look(self, now: float, *, served: int) -> tuple[Rate, int]:
        """The requests newly lost, among all whose fate is known; and how many more are missing."""
        backend, stays = self._backend, self._stays(now)
        if all(now - stay.quiet_since < LONG_SILENCE for _, stay in stays):
            self.forget()
            return Rate(0, served), 0
        counts = self._monitor.request_counts()
        known = [count for count in counts if count]
        if not self._counts_all or len(known) < max(len(counts), self._ranks):
            self.forget()
            return Rate(), 0
        self._finder.add(known, max(backend.served_sent_at, self._monitor.canary_passed_at))
        backend.seeks_lost = True
        losses = self._finder.judge([stay for _, stay in stays], backend.ended_stays)
        lost = 0
        for generation, stay in (stays[place] for place in losses.gone):
            is_new = not generation.was_dropped
            if generation.give_up_attempt():
                backend.note_lost(stay)
                lost += is_new  # One request that is lost each time is no state of the engine.
        return Rate(lost, lost + (0 if losses.in_doubt else served)), losses.missing
