"""Where a watchdog keeps what must outlive it."""

import os
from pathlib import Path

from .errors import UserError


def _root() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(home), "sglang-watchdog")


def default_state_dir(listen_port: int) -> Path:
    """One directory for each relay port, so that watchdogs on one host need no flag to coexist."""
    return _root() / str(listen_port)


def find_state_dir(given: Path | None) -> Path:
    """The directory that an offline command should read: the given one, or the only default."""
    if given is not None:
        return given.expanduser()
    found = sorted(path for path in _root().glob("*") if path.is_dir())
    if len(found) == 1:
        return found[0]
    if not found:
        raise UserError(f"no watchdog has kept state under {_root()}; give --state-dir")
    raise UserError(f"several watchdogs keep state under {_root()}; choose one with --state-dir")
