"""Finds and locks the directory where a watchdog keeps its state between runs."""

import contextlib
import fcntl
import os
from pathlib import Path

from .errors import UserError

_PID_FILE = "watchdog.pid"


def user_state_dir() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(home), "sglang-watchdog")


def default_state_dir(listen_port: int) -> Path:
    """One directory for each relay port, so that watchdogs on one host need no flag to coexist."""
    return user_state_dir() / str(listen_port)


def find_state_dir(given: Path | None) -> Path:
    """The directory that an offline command should read: the given one, or the only default."""
    if given is not None:
        return given.expanduser()
    found = sorted(path for path in user_state_dir().glob("*") if path.is_dir())
    if len(found) == 1:
        return found[0]
    if not found:
        raise UserError(f"no watchdog has kept state under {user_state_dir()}; give --state-dir")
    raise UserError(
        f"several watchdogs keep state under {user_state_dir()}; choose one with --state-dir"
    )


def lock_state_dir(state_dir: Path) -> int:
    """Create the directory and lock it, since two watchdogs would each spend a restart budget.

    The lock lasts until every copy of the returned descriptor is closed, so it can be handed over.
    """
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Locking the directory itself works on a full or read-only disk, and leaves no file
        # whose removal would let a second watchdog in.
        directory = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"cannot use the state directory {state_dir}: {cause}") from None
    try:
        _lock(directory, state_dir)
    except UserError:
        os.close(directory)
        raise
    with contextlib.suppress(OSError):  # It names an earlier watchdog, until this one serves.
        (state_dir / _PID_FILE).unlink()
    return directory


def record_owner(state_dir: Path) -> None:
    with contextlib.suppress(OSError):
        (state_dir / _PID_FILE).write_text(f"{os.getpid()}\n")


def _lock(directory: int, state_dir: Path) -> None:
    try:
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = ""
        with contextlib.suppress(OSError, ValueError):
            holder = f" (pid {int((state_dir / _PID_FILE).read_text())})"
        raise UserError(
            f"another watchdog{holder} is already using the state directory {state_dir}; "
            "stop it, or give this one its own --state-dir"
        ) from None
    except OSError as error:
        raise UserError(f"cannot lock the state directory {state_dir}: {error.strerror}") from None
