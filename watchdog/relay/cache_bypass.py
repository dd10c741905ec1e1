"""Salts clients' generation requests while recovery has them bypass the prefix cache."""

from dataclasses import dataclass

from ..wire.cache_salt import REPLAY_HEADER, SALT_HEADER, bypassing, own_salt
from ..wire.routes import api_for
from .http.messages import HttpRequest

_OWN_HEADERS = (SALT_HEADER, REPLAY_HEADER, b"x-watchdog-replay", b"x-watchdog-probe")
"""They mark the watchdog's probes and replays, and what a relay further out has salted."""


@dataclass(slots=True)
class CacheBypass:
    on: bool = False
    unsalted: int = 0
    """How many requests have passed as they were although it was on."""

    def apply(self, request: HttpRequest, body: bytes | None) -> bytes | None:
        """The body to send. It is None for a request that is streamed through."""
        if any(name in request.fields for name in _OWN_HEADERS) or (body and own_salt(body)):
            return body
        api = api_for(request.method.decode(), request.path)
        salted = bypassing(body, api) if body and api else None
        self.unsalted += salted is None
        return salted or body
