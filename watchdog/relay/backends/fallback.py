"""The second engine, to which requests go while the first is out."""

from ...wire.decoding import Unreadable
from ...wire.request import with_fields
from .backend import Backend
from .diversion import GradualReturn
from .orders import RelayOrders


def without_rank(body: bytes) -> bytes:
    """The request without its data-parallel rank, which the fallback may not have."""
    try:
        return with_fields(body, {"routed_dp_rank": None, "data_parallel_rank": None})
    except Unreadable:
        return body


class Fallback:
    def __init__(self, backend: Backend, own: Backend) -> None:
        self.backend = backend
        self.problem: str | None = "It has not been checked yet."
        """Why no request is sent to it."""
        self._own = own
        self._return = GradualReturn()
        backend.is_fallback = own.gate.has_fallback = True
        backend.gate.probation.suspects = own.gate.probation.suspects

    @property
    def usable(self) -> bool:
        return self.problem is None

    def give_up(self, now: float) -> None:
        """Take back the requests that are there, since it hangs and is not ours to restart."""
        self.backend.apply(RelayOrders(abandoned_before=now))

    def note_time(self, now: float) -> None:
        if self._own.is_out:
            self._return.out_at = now

    def takes_next(self, now: float) -> bool:
        """Whether the next request that may move goes here."""
        if not self.usable:
            return False
        return self._own.is_out or self._return.diverts(self.backend.settings.return_over, now)

    def status(self) -> dict[str, object]:
        in_flight = len(self.backend.gate.active)
        return {"url": self.backend.url, "problem": self.problem, "in_flight": in_flight}
