"""Decides which spike and corruption are one fault, and so share a page."""

from collections.abc import Sequence

from ..engine.topology import Topology
from ..store.records import Incident, IncidentKind
from .ledger import Ledger


class Joining:
    def __init__(self, ledger: Ledger, topology: Topology) -> None:
        self._ledger, self._topology = ledger, topology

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
