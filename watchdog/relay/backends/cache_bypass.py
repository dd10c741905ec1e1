"""Salts clients' generation requests, so that they do not read cache entries that may be wrong.

While recovery has them bypass the cache, each request gets a salt of its own. Otherwise only a
conversation whose entries are spoilt gets one, and keeps it, so that it is computed anew once.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from time import monotonic

from ...wire.cache_salt import SALT_HEADER, new_salt, own_salt, under_salt
from ...wire.conversation import conversation_key
from ...wire.marks import REPLAY_HEADER, Proofs
from ...wire.routes import api_for
from ..http.messages import HttpRequest

MAX_CONVERSATIONS = 4096
IDLE_LIMIT = 3 * 3600.0
"""A conversation that has been silent for so long is forgotten."""


@dataclass(slots=True)
class CacheBypass:
    on: bool = False
    unsalted: int = 0
    """How many requests have passed as they were although it was on."""
    proofs: Proofs = field(default_factory=Proofs)
    conversations: OrderedDict[bytes, tuple[str, float]] = field(default_factory=OrderedDict)
    """The salt that each keeps, and when it was last used. The longest unused comes first."""

    def apply(self, request: HttpRequest, body: bytes | None) -> bytes | None:
        """The body to send. It is None for a request that is streamed through."""
        if self.proofs.accept(request.fields.get(REPLAY_HEADER)):
            return body  # Probes and replays read the cache on purpose.
        api = api_for(request.method.decode(), request.path)
        salt = new_salt() if self.on else body and self._kept_salt(request, body)
        salted = under_salt(body, api, salt) if body and api and salt else None
        self.unsalted += self.on and salted is None
        return salted or body

    def keep(self, body: bytes, client_key: bytes, salt: str) -> None:
        """Send the later turns of this request's conversation under this salt."""
        if key := conversation_key(body, client_key):
            self._use(key, salt)

    def renew(self, body: bytes, client_key: bytes, spoilt: str | None) -> None:
        """Give the conversation a new salt, unless it has left the `spoilt` one already."""
        key = conversation_key(body, client_key)
        if key and self.conversations.get(key, (None,))[0] == spoilt:
            self._use(key, new_salt())

    def _use(self, key: bytes, salt: str) -> None:
        self.conversations[key] = salt, monotonic()
        self.conversations.move_to_end(key)
        if len(self.conversations) > MAX_CONVERSATIONS:
            self.conversations.popitem(last=False)

    def _kept_salt(self, request: HttpRequest, body: bytes) -> str | None:
        kept, unused_since = self.conversations, monotonic() - IDLE_LIMIT
        while kept and next(iter(kept.values()))[1] < unused_since:
            kept.popitem(last=False)
        # A second answer comes with a salt that is newer still.
        has_salt = own_salt(body) or SALT_HEADER in request.fields
        key = None if has_salt else conversation_key(body, request.client_key)
        if key is None or key not in kept:
            return None
        self._use(key, salt := kept[key][0])
        return salt
