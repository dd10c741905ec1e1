"""One watchdog for each state directory: two would each spend a full restart budget."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import UserError


@contextlib.contextmanager
def lock_state_dir(state_dir: Path) -> Iterator[None]:
    """Create the directory and hold it. The kernel lets go however the process ends."""
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Locking the directory itself works on a full or read-only disk, and leaves no file
        # whose removal would let a second watchdog in.
        directory = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"cannot use the state directory {state_dir}: {cause}") from None
    try:
        _take(directory, state_dir)
        yield
    finally:
        os.close(directory)


def _take(directory: int, state_dir: Path) -> None:
    pid_file = state_dir / "watchdog.pid"
    try:
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = ""
        with contextlib.suppress(OSError, ValueError):
            holder = f" (pid {int(pid_file.read_text())})"
        raise UserError(
            f"another watchdog{holder} is already using the state directory {state_dir}; "
            "stop it, or give this one its own --state-dir"
        ) from None
    except OSError as error:
        raise UserError(f"cannot lock the state directory {state_dir}: {error.strerror}") from None
    with contextlib.suppress(OSError):
        pid_file.write_text(f"{os.getpid()}\n")
