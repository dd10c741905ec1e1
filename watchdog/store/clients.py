"""Tells clients apart by a keyed hash of their names, which are never stored.

The key has a file of its own, so that a copy of the database does not let anyone try out names.
"""

import hashlib
import secrets
from pathlib import Path

from ..common.errors import UserError
from ..common.private_files import write_private

KEY_FILE = "clients.key"
_KEY_SIZE = 32
_HASH_SIZE = 5


def new_key() -> bytes:
    return secrets.token_bytes(_KEY_SIZE)


def read_key(state_dir: Path) -> bytes:
    path = state_dir / KEY_FILE
    try:
        key = path.read_bytes()
    except OSError as error:
        raise UserError(
            f"cannot read {path}, the key of clients' hashes: {error.strerror}"
        ) from None
    if len(key) != _KEY_SIZE:
        raise UserError(f"{path} is damaged; the watchdog replaces it at its next start")
    return key


def stored_key(state_dir: Path, fresh: bytes) -> bytes:
    """The key on disk, which becomes `fresh` if there is none. Raises `OSError`."""
    try:
        return read_key(state_dir)
    except UserError:
        write_private(state_dir / KEY_FILE, fresh)
        return fresh


def client_hash(key: bytes, name: bytes) -> int | None:
    if not (name := name.strip()):
        return None
    return int.from_bytes(hashlib.blake2b(name, key=key, digest_size=_HASH_SIZE).digest())


def spelled(client: int) -> str:
    return f"{client:0{2 * _HASH_SIZE}x}"
