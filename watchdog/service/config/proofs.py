"""The secrets from which a watchdog or a command makes the proofs in its marks."""

from contextlib import suppress
from pathlib import Path

from ...common.errors import UserError
from ...common.state_dir import user_state_dir
from ...store.clients import new_key, read_key, stored_key
from ...wire.marks import Proofs
from .model import Config


def users_key() -> list[bytes]:
    """One key for all of a user's watchdogs and commands on a host, if their home is writable."""
    try:
        user_state_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        return [stored_key(user_state_dir(), new_key())]
    except OSError:
        return []


def marking_secrets(config: Config, *keys: bytes) -> list[bytes]:
    """Watchdogs on different hosts share only their admin token."""
    token = config.admin_token
    return [*keys, *([token.get_secret_value().encode()] if token else [])]


def stored_proofs(config: Config, state_dir: Path | None) -> Proofs:
    """For a command. Root reads the key of another user's watchdog from its state directory."""
    keys = []
    for each in filter(None, (user_state_dir(), state_dir or config.state_dir)):
        with suppress(UserError):
            keys.append(read_key(each.expanduser()))
    return Proofs(marking_secrets(config, *keys))
