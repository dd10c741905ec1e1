"""The last bad responses' requests, which stay in memory because prompts are not written."""

import secrets
import threading
from collections.abc import Collection
from pathlib import Path

from ..common.holder import Contact, own_holder, write_holder
from ..common.masking import mask_bytes
from ..common.tls import TlsSettings
from . import text_files

MAX_HELD = 256
MAX_HELD_BYTES = 32 << 20


class HeldRequests:
    """Any thread may call it, and every call blocks.

    Commands ask the admin listener for a request. They find its address, and a key for this, in
    the state directory. So whoever can read a capture can also replay it.
    """

    def __init__(self, state_dir: Path) -> None:
        self.key = secrets.token_hex(16)
        self._state_dir = state_dir
        self._holder: Contact | None = None
        self._held: dict[str, tuple[bytes, Collection[str]]] = {}
        self._lock, self._announcing = threading.Lock(), threading.Lock()

    def add(self, capture_id: str, request: bytes, keys: Collection[str]) -> None:
        """`keys` are masked when the request is read."""
        with self._lock:
            self._held[capture_id] = request, keys
            size = sum(len(body) for body, _ in self._held.values())
            while size > MAX_HELD_BYTES or len(self._held) > MAX_HELD:
                size -= len(self._held.pop(next(iter(self._held)))[0])
        self.announce()

    def serve_at(self, url: str, tls: TlsSettings, *, takes_port: bool) -> None:
        """`url` is where this machine reaches the admin listener."""
        self._holder = own_holder(url, self.key, tls, takes_port=takes_port)
        self.announce()

    def announce(self) -> None:
        """Tell commands where to ask."""
        if self._holder:
            with self._announcing:
                write_holder(self._state_dir, self._holder)

    def read(self, capture_id: str) -> bytes | None:
        self.tidy()
        found = self._held.get(capture_id)
        return mask_bytes(*found) if found else None

    def tidy(self) -> None:
        """Forget the requests whose captures have expired or were purged."""
        with self._lock:
            for capture_id in list(self._held):
                if not text_files.capture_path(self._state_dir, capture_id).exists():
                    del self._held[capture_id]
