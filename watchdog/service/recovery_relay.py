"""An engine's relay as recovery sees it, which includes the relay of a router before it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..common.traffic import OpenRequest, Traffic
from ..relay.backends.backend import Backend


class RecoveryRelay:
    """The members that recovery uses are described in its `RelayHandle`."""

    def __init__(
        self,
        backend: Backend,
        on_change: Callable[[], None],
        routed_requests: Callable[[], Sequence[OpenRequest]],
        entrances: Callable[[], Sequence["RecoveryRelay"]],
    ) -> None:
        """`entrances` gives the relays at which a cap or a bypass for this engine applies."""
        self._backend, self._on_change, self._routed_requests = backend, on_change, routed_requests
        self._entrances = entrances
        self.held = False
        # A router's relay obeys several engines, so each one's wish is kept by itself.
        self._caps: dict[RecoveryRelay, int] = {}
        self._bypasses: set[RecoveryRelay] = set()
        self._used: set[RecoveryRelay] = set()
        """Every relay that has been an entrance, so that what was set there is lifted there."""

    def traffic(self) -> Traffic:
        own = self._backend.traffic()
        return replace(own, requests=(*own.requests, *self._routed_requests()))

    def hold(self, on: bool) -> None:
        self.held = on
        self._on_change()

    def abandon(self, opened_before: float) -> None:
        self._backend.abandon(opened_before)

    def drain(self, on: bool) -> None:
        self._backend.drain(on)

    @property
    def carries_clients(self) -> bool:
        return bool(self._entrances())

    @property
    def unsalted(self) -> int:
        return sum(relay._backend.cache_bypass.unsalted for relay in self._used)

    def cap(self, limit: int | None) -> None:
        self._used.update(self._entrances())
        for relay in self._used:
            if limit is None:
                relay._caps.pop(self, None)
            else:
                relay._caps[self] = limit
            relay._backend.cap(min(relay._caps.values(), default=None))

    def bypass_cache(self, on: bool) -> None:
        self._used.update(self._entrances())
        for relay in self._used:
            relay._bypasses = relay._bypasses | {self} if on else relay._bypasses - {self}
            relay._backend.cache_bypass.on = bool(relay._bypasses)
