"""What recovery wants of the relays through which one engine's requests pass."""

from collections.abc import Callable, Sequence
from time import monotonic

from ..common.traffic import Traffic
from ..relay.backends.backend import Backend


class RecoveryRelay:
    """The members that recovery uses are described in its `RelayHandle`."""

    def __init__(
        self,
        on_change: Callable[[], None],
        traffic: Callable[[], Traffic],
        entrances: Callable[[], Sequence[Backend]],
    ) -> None:
        self._on_change, self.traffic, self._entrances = on_change, traffic, entrances
        self.held = self.draining = self.bypass = False
        self.limit: int | None = None
        self.abandoned_before: float | None = None

    def hold(self, on: bool) -> None:
        self.held = on
        self._on_change()

    def abandon(self, opened_before: float) -> None:
        self.abandoned_before = min(opened_before, monotonic())
        self._on_change()

    def drain(self, on: bool) -> None:
        self.draining = on
        self._on_change()

    def cap(self, limit: int | None) -> None:
        self.limit = limit
        self._on_change()

    def bypass_cache(self, on: bool) -> None:
        self.bypass = on
        self._on_change()

    @property
    def carries_clients(self) -> bool:
        return bool(self._entrances())

    @property
    def unsalted(self) -> int:
        return sum(backend.cache_bypass.unsalted for backend in self._entrances())
