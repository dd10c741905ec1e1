"""Restarts an engine by running the operator's own command."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import IO

from ...common.durations import format_duration
from ...engine.processes import HOOK_VARIABLE
from ..child.process import describe_exit, inherited_environment
from ..errors import RestartError
from ..release import POLL
from ..replacement import Replacement
from .base import Restarter, Supervision

MAX_LOG_BYTES = 16 * 1024 * 1024
_TAIL_BYTES = 2000


class CommandRestarter(Restarter):
    """The command may start the engine in the background, or even `exec` it.

    So it runs in a session of its own and writes to a file. With a pipe, the watchdog would wait
    for the engine to close it, and the watchdog's exit would give the engine SIGPIPE.
    """

    name = "command"
    is_hook = True

    def __init__(self, command: tuple[str, ...], log_file: Path) -> None:
        self._command = command
        self._log_file = log_file
        # Messages name only the program, because its arguments may contain a key.
        self._label = f"the restart command {command[0]}"

    async def restart(self, replacement: Replacement) -> str:
        await self.check()
        if replacement.engine.restart.kill_first:
            await replacement.kill_old()
        try:
            hook = await asyncio.to_thread(self._start, replacement)
        except OSError as error:
            raise RestartError(f"{self._label} cannot be run: {error.strerror}") from None
        try:
            return await self._wait(hook, replacement)
        except RestartError as error:
            error.output = await asyncio.to_thread(self._tail)
            raise
        finally:
            # The command runs on even at shutdown, since an interrupted restart leaves no engine.
            if hook.returncode is None:
                threading.Thread(target=hook.wait, name="restart-command", daemon=True).start()

    async def check(self) -> str:
        program = self._command[0]
        if path := await asyncio.to_thread(shutil.which, program):
            return f"{path} can be run; only a restart can show what it is allowed to do"
        if await asyncio.to_thread(shutil.which, program, os.F_OK):
            raise RestartError(f"{self._label} is not executable", fix=f"chmod +x {program}")
        raise RestartError(
            f"{self._label} was not found",
            fix="Give its full path. It runs without a shell; for pipes or && use sh -c '...'.",
        )

    async def supervision(self) -> Supervision:
        await asyncio.to_thread(self._trim_log)
        return Supervision()

    async def _wait(self, hook: subprocess.Popen[bytes], replacement: Replacement) -> str:
        left_running = f"{self._label} has replaced the engine, and is left running"
        while (status := hook.poll()) is None:
            if replacement.old_engine_gone and replacement.recovered:
                return left_running
            if time.monotonic() >= replacement.deadline:
                if await replacement.may_be_loading():
                    return left_running
                # The command is not reaped yet, so its process group id cannot have been reused.
                with contextlib.suppress(OSError):
                    os.killpg(hook.pid, signal.SIGKILL)
                limit = format_duration(replacement.engine.restart.timeout)
                raise RestartError(f"{self._label} timed out after {limit}, and was killed")
            await asyncio.sleep(POLL)
        if status != 0:
            raise RestartError(f"{self._label} {describe_exit(status)}")
        return f"{self._label} exited with status 0"

    def _start(self, replacement: Replacement) -> subprocess.Popen[bytes]:
        variables = {
            HOOK_VARIABLE: replacement.engine.name,
            "RESTART_REASON": replacement.decision.reason.value,
            "RESTART_PIDS": " ".join(str(process.pid) for process in replacement.old_processes),
        }
        with self._open_log() as output:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                env=inherited_environment() | variables,
            )

    def _open_log(self) -> IO[bytes]:
        """On a full disk the output is dropped, since a write that fails could end the command."""
        with contextlib.suppress(OSError):
            self._log_file.unlink(missing_ok=True)
            if shutil.disk_usage(self._log_file.parent).free > 1024 * 1024:
                self._log_file.touch(0o600)
                return self._log_file.open("ab")
        return open(os.devnull, "wb")

    def _tail(self) -> str:
        with contextlib.suppress(OSError), self._log_file.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read(_TAIL_BYTES).decode(errors="replace").strip()
        return ""

    def _trim_log(self) -> None:
        """Limit the log's size, since an engine that the command started goes on writing to it."""
        with contextlib.suppress(OSError):
            if self._log_file.stat().st_size > MAX_LOG_BYTES:
                os.truncate(self._log_file, 0)
