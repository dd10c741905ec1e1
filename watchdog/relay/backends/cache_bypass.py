"""Salts clients' generation requests while recovery has them bypass the prefix cache."""

from dataclasses import dataclass, field

from ...wire.cache_salt import bypassing
from ...wire.marks import REPLAY_HEADER, Proofs
from ...wire.routes import api_for
from ..http.messages import HttpRequest


@dataclass(slots=True)
class CacheBypass:
    on: bool = False
    unsalted: int = 0
    """How many requests have passed as they were although it was on."""
    proofs: Proofs = field(default_factory=Proofs)

    def apply(self, request: HttpRequest, body: bytes | None) -> bytes | None:
        """The body to send. It is None for a request that is streamed through."""
        if self.proofs.accept(request.fields.get(REPLAY_HEADER)):
            return body  # Probes and replays read the cache on purpose.
        api = api_for(request.method.decode(), request.path)
        salted = bypassing(body, api) if body and api else None
        self.unsalted += salted is None
        return salted or body
