"""The proofs with which a command marks its requests, should they pass through a watchdog."""

from contextlib import suppress
from pathlib import Path

from ..common.errors import UserError
from ..common.state_dir import default_state_dirs
from ..store.clients import read_key
from ..wire.marks import Proofs
from .model import Config


def marking_secrets(config: Config, *keys: bytes) -> list[bytes]:
    """Watchdogs on different hosts share only their admin token."""
    token = config.admin_token
    return [*keys, *([token.get_secret_value().encode()] if token else [])]


def stored_proofs(config: Config, state_dir: Path | None) -> Proofs:
    """Without a state directory, those of all this user's watchdogs in the default place."""
    given, keys = state_dir or config.state_dir, []
    for each in [given.expanduser()] if given else default_state_dirs():
        with suppress(UserError):
            keys.append(read_key(each))
    return Proofs(marking_secrets(config, *keys))
