"""Decides which spike and corruption are one fault, and so share a page."""

from collections.abc import Sequence
from typing import NamedTuple

from ..engine.topology import Topology
from ..store.records import Incident, IncidentKind
from .ledger import Ledger

_NEWS_TAKES = 3.0
"""How long another watchdog may need to open an incident, and to report that."""


class Elsewhere(NamedTuple):
    """What the watchdogs of a router's engines report."""

    read_answers: bool = False
    answers_are_paged: bool = False
    sole_prefill: str | None = None


class Joining:
    def __init__(self, ledger: Ledger, topology: Topology) -> None:
        self._ledger, self._topology = ledger, topology
        self.elsewhere: dict[str, Elsewhere] = {}
        """By the router's name, if it has engines with watchdogs of their own."""

    def leaves_to_others(self, router: str, lasted: float) -> bool:
        """Whether a new spike at a router is left to the engine's own watchdog, for now."""
        found = self.elsewhere.get(router, Elsewhere())
        is_theirs = found.read_answers and (found.answers_are_paged or lasted < _NEWS_TAKES)
        return is_theirs and not self._ledger.open_incident(router, IncidentKind.LEAK_SPIKE)

    def cache_owner(self, engine: str) -> str:
        """How a page names the engine whose cache this one's probes read."""
        prefill = self.elsewhere.get(engine, Elsewhere()).sole_prefill
        return f"{prefill}, behind {engine}," if prefill else engine

    def serving(self, engine: str) -> tuple[str, ...]:
        """The engines that have a part in this engine's responses, itself first."""
        return (engine, *self._topology.behind(engine))

    def served_by(self, engine: str) -> tuple[str, ...]:
        """The engines whose responses this engine has a part in, itself first."""
        return (engine, *self._topology.routers_of(engine))

    def corruption_for(self, engine: str) -> Incident | None:
        """The open corruption that explains a spike of this engine's."""
        return next(iter(self.open_on(self.serving(engine), IncidentKind.CORRUPTION)), None)

    def spike_for(self, engine: str) -> Incident | None:
        """The open spike that a new corruption explains, and that no other open one does."""
        for spike in self.open_on(self.served_by(engine), IncidentKind.LEAK_SPIKE):
            if self.corruption_for(spike.engine) is None:
                return spike
        return None

    def open_on(self, engines: Sequence[str], *kinds: IncidentKind) -> list[Incident]:
        return [found for engine in engines for found in self._ledger.unresolved(engine, *kinds)]
