"""Which of a watchdog's own engines stand behind which router, or work together. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from .roles import Role

Names = tuple[str, ...]


class Placement(NamedTuple):
    """What is known of one engine's place in the deployment."""

    role: Role = Role.REGULAR
    peers: Names | None = None
    """Its `peers` setting. Names that are not among the engines are ignored."""
    has_relay: bool = False
    confirmed: bool = False
    """The engine has told its role. Until then, the role is a presumption."""
    routed_elsewhere: bool = False
    """Another watchdog has a relay before its router."""


class Topology:
    """All parts of a watchdog share one. Its answers change, so ask each time and keep none.

    For a name that it does not know, every answer is empty.
    """

    def __init__(self, engines: Mapping[str, Placement]) -> None:
        self.set_engines(engines)

    def set_engines(self, engines: Mapping[str, Placement]) -> None:
        self.engines = engines
        self.routers: Mapping[str, Names] = {
            name: self._find_behind(each.peers)
            for name, each in engines.items()
            if each.role is Role.ROUTER
        }
        """The engines behind each router."""
        self._entering = {
            name: tuple(each for each in (name, *self.behind(name)) if name in self.entrances(each))
            for name in engines
        }

    def learn_role(self, name: str, role: Role) -> None:
        self._place(name, self.engines[name]._replace(role=role, confirmed=True))

    def learn_routing(self, name: str, *, elsewhere: bool) -> None:
        self._place(name, self.engines[name]._replace(routed_elsewhere=elsewhere))

    def _place(self, name: str, placement: Placement) -> None:
        if placement != self.engines[name]:
            self.set_engines({**self.engines, name: placement})

    @property
    def confirmed(self) -> bool:
        return all(each.confirmed for each in self.engines.values())

    def behind(self, name: str) -> Names:
        """The engines to which a router sends requests. Any other engine has none."""
        return self.routers.get(name, ())

    def discovers(self, name: str) -> bool:
        """Whether it is a router whose engines must be learned from itself."""
        return self.routers.get(name) == () and self.engines[name].peers is None

    def routers_of(self, name: str) -> Names:
        return tuple(router for router, behind in self.routers.items() if name in behind)

    def peers(self, name: str) -> Names:
        """The engines that this one waits for: those behind a router, or a pair's other half."""
        own = self.engines.get(name)
        if own is None or not own.role.is_disaggregated:
            return self.behind(name)
        if own.peers is not None:
            return tuple(peer for peer in own.peers if peer in self.engines and peer != name)
        other = Role.DECODE if own.role is Role.PREFILL else Role.PREFILL
        return tuple(peer for peer, each in self.engines.items() if each.role is other)

    def entrances(self, name: str) -> Names:
        """The engines whose relays read this one's responses, and so apply its cap or its bypass.

        That is its own relay, unless it has none, or is half of a pair whose router has one.
        """
        own = self.engines.get(name, Placement())
        itself = (name,) if own.has_relay else ()
        if itself and not own.role.is_disaggregated:
            return itself
        return tuple(r for r in self.routers_of(name) if self.engines[r].has_relay) or itself

    def reads_responses(self, name: str) -> bool:
        """A prefill server gives no answers, and a pair's are not judged twice."""
        own = self.engines.get(name, Placement())
        if own.role is Role.DECODE:
            return name in self.entrances(name) and not own.routed_elsewhere
        return own.role is not Role.PREFILL

    def entering_at(self, name: str) -> Names:
        """The engines that have this one among their entrances."""
        return self._entering.get(name, ())

    def is_assumed(self, router: str) -> bool:
        """Whether its engines only share its config file, so that it may well have others."""
        regular = all(self.engines[name].role is Role.REGULAR for name in self.behind(router))
        return regular and self.engines[router].peers is None

    def _find_behind(self, peers: Names | None) -> Names:
        """The named peers, or else the prefill and decode servers, or else all but routers."""
        servers = {n: each.role for n, each in self.engines.items() if each.role is not Role.ROUTER}
        if peers is not None:
            return tuple(name for name in servers if name in peers)
        return tuple([name for name, role in servers.items() if role.is_disaggregated] or servers)
