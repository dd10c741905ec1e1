"""Restart a systemd unit, through `systemctl`."""

import asyncio
import os
import subprocess
import time

from ..child.process import inherited_environment
from ..errors import RestartError
from ..policy import SupervisorStatus
from ..replacement import Replacement
from ..settings import SystemdSettings
from .base import Restarter, Supervision

_CALL_TIMEOUT = 30.0
_KILL_GRACE = 5.0
_OWN_UNIT = "sglang-watchdog.service"
_TIMESTAMPS = [f"{m}TimestampMonotonic" for m in ("ExecMainStart", "ActiveExit", "ExecMainExit")]
_PROPERTIES = ("LoadState", "ActiveState", "SubState", "InvocationID", "Result", *_TIMESTAMPS)
_STATUS = {
    "active": SupervisorStatus.RUNNING,
    "reloading": SupervisorStatus.RUNNING,
    "activating": SupervisorStatus.RESTARTING,
    "deactivating": SupervisorStatus.RESTARTING,
    "inactive": SupervisorStatus.STOPPED,
    "failed": SupervisorStatus.DEAD,
}


class SystemdRestarter(Restarter):
    """Kills the unit with SIGKILL, and then starts it.

    `systemctl restart` would wait out SIGTERM, and after a kill it could hit the engine that
    `Restart=` has just started. `start` does nothing to a unit that is already on its way up.
    """

    name = "systemd"

    def __init__(self, settings: SystemdSettings) -> None:
        self._unit = settings.unit
        self._user = settings.user

    async def restart(self, replacement: Replacement) -> str:
        old = unit = await self._show()
        kill_error = None
        if not _is_down(unit):
            try:
                await self._systemctl("kill", "--signal=SIGKILL")
            except RestartError as error:
                kill_error = error  # systemd 255 can report an error for a kill that worked.
        grace_ends = time.monotonic() + _KILL_GRACE
        while not _is_down(unit) and unit.get("InvocationID") == old.get("InvocationID"):
            overdue = time.monotonic() >= min(grace_ends, replacement.deadline)
            if kill_error and overdue and unit["ActiveState"] != "deactivating":
                raise kill_error
            if time.monotonic() >= replacement.deadline:
                raise RestartError(f"{self._unit} is still {unit['ActiveState']} after SIGKILL")
            await asyncio.sleep(0.2)
            unit = await self._show()
        await replacement.wait_until_released(port=unit["ActiveState"] in ("inactive", "failed"))
        if unit["ActiveState"] == "failed":
            # A unit that has hit its StartLimitBurst refuses to start until it is reset.
            await self._systemctl("reset-failed")
        await self._systemctl("start", "--no-block")
        return f"killed the unit {self._unit} and started it again"

    async def check(self) -> str:
        unit = await self._show()
        if self._user:
            return f"this user may restart the unit {self._unit}"
        user = None
        if os.geteuid() == 0:
            # Root may do anything, so ask as the user that the watchdog's own unit runs as.
            shown = await self._systemctl("show", "--value", "--property=User", unit=_OWN_UNIT)
            if (user := shown.strip()) in ("", "root"):
                return f"root may restart the unit {self._unit}; no other user was checked"
        if unit["ActiveState"] != "active":
            raise RestartError(
                f"{self._unit} is not running, so permission to restart it cannot be tried",
                fix="Start the unit and check again.",
            )
        # Starting a running unit changes nothing, but polkit checks it like a real start.
        await self._systemctl("start", "--no-block", "--job-mode=ignore-dependencies", user=user)
        return f"polkit lets {user or 'this user'} start {self._unit}; it must allow kill as well"

    async def supervision(self) -> Supervision:
        unit = await self._show()
        status = _STATUS.get(unit["ActiveState"], SupervisorStatus.UNKNOWN)
        if status is SupervisorStatus.DEAD and was_stopped_on_purpose(unit):
            status = SupervisorStatus.STOPPED
        return Supervision(status, unit.get("InvocationID") or None)

    async def _show(self) -> dict[str, str]:
        shown = await self._systemctl("show", f"--property={','.join(_PROPERTIES)}")
        unit = dict(line.partition("=")[::2] for line in shown.splitlines())
        if unit.get("LoadState") != "loaded" or "ActiveState" not in unit:
            raise RestartError(
                f"the unit {self._unit} is {unit.get('LoadState', 'unknown')}",
                fix="Check restart.systemd.unit, and restart.systemd.user for a user's unit.",
            )
        return unit

    async def _systemctl(
        self, verb: str, *options: str, unit: str = "", user: str | None = None
    ) -> str:
        scope, unit = "--user" if self._user else "--system", unit or self._unit
        try:
            done = await asyncio.to_thread(
                subprocess.run,
                ["systemctl", scope, "--no-ask-password", verb, *options, "--", unit],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=inherited_environment(),
                timeout=_CALL_TIMEOUT,
                user=user,
            )
        except KeyError:
            raise RestartError(f"there is no user {user}", fix="Run systemd-sysusers.") from None
        except OSError as error:
            raise RestartError(
                f"cannot run systemctl: {error.strerror}", fix="Put systemctl on PATH."
            ) from None
        except subprocess.TimeoutExpired:
            raise RestartError(f"systemctl {verb} {unit} timed out") from None
        if done.returncode != 0:
            cause = done.stderr.strip().partition("\n")[0][:200]
            raise RestartError(
                f"systemctl {verb} {unit} failed: {cause}",
                fix="The watchdog's user needs a running systemd, and a polkit rule that grants "
                "org.freedesktop.systemd1.manage-units on this unit. polkit 0.105 reads only "
                ".pkla files.",
            )
        return done.stdout


def was_stopped_on_purpose(unit: dict[str, str]) -> bool:
    """Tell a stop from a crash: both leave the unit `failed` if the engine ends by SIGKILL.

    Only in a stop does the unit leave the active state before its process has ended.
    """
    started, left_active, ended = (int(unit.get(moment) or 0) for moment in _TIMESTAMPS)
    by_systemd_itself = unit.get("Result") in ("watchdog", "oom-kill")
    return started < left_active < ended and not by_systemd_itself


def _is_down(unit: dict[str, str]) -> bool:
    waits_to_restart = unit.get("SubState", "").startswith("auto-restart")
    return waits_to_restart or unit["ActiveState"] in ("inactive", "failed")
