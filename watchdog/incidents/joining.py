"""Decides which incidents are one fault, and so share a page."""

from collections.abc import Sequence
from typing import NamedTuple

from ..engine.topology import Topology
from ..store.records import Incident, IncidentKind
from .ledger import Ledger

_NEWS_TAKES = 5.0
"""How long another watchdog may need to open an incident, and to report that."""
_RESOLVE_LAGS = 300.0
"""How much later than an engine's own watchdog its router's may see that a fault has ended."""


class Elsewhere(NamedTuple):
    """What the watchdogs of a router's engines report."""

    kinds: frozenset[IncidentKind] = frozenset()
    """The incidents that they and the router's would both open for one fault."""
    open_incidents: frozenset[tuple[str, str]] = frozenset()
    """The kind and the reason code of each."""
    sole_prefill: str | None = None
    gone: tuple[tuple[float, str], ...] = ()
    """Since when, and who: the engines that have vanished with their watchdogs."""

    def explains(self, kind: IncidentKind, code: str) -> bool:
        if kind is IncidentKind.LEAK_SPIKE:
            return any(each in (kind, IncidentKind.CORRUPTION) for each, _ in self.open_incidents)
        return (kind, code) in self.open_incidents


class Joining:
    def __init__(self, ledger: Ledger, topology: Topology) -> None:
        self._ledger, self._topology = ledger, topology
        self.elsewhere: dict[str, Elsewhere] = {}
        """By the router's name, if it has engines with watchdogs of their own."""
        self._left_until: dict[tuple[str, IncidentKind], float] = {}

    def leaves_to_others(
        self, router: str, kind: IncidentKind, code: str | None, now: float
    ) -> bool:
        """Whether what a router finds is, for now, for an engine's own watchdog to page.

        `code` is the reason for what it finds, or None if it finds nothing.
        """
        found, key = self.elsewhere.get(router, Elsewhere()), (router, kind)
        if code is None or kind not in found.kinds or self._ledger.open_incident(router, kind):
            self._left_until.pop(key, None)
            return False
        if found.explains(kind, code):
            self._left_until[key] = now + _RESOLVE_LAGS
        return now < self._left_until.setdefault(key, now + _NEWS_TAKES)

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
