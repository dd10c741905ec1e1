"""Restart a container, through the Docker Engine API."""

import uuid
from typing import Any

from ...common.http import Reply
from ..errors import RestartError
from ..policy import SupervisorStatus
from ..replacement import Replacement
from ..settings import DockerSettings
from .base import Restarter, Supervision
from .http import call, error_message

_QUERY_TIMEOUT = 10.0


class DockerRestarter(Restarter):
    """Makes one `restart` call, which Docker completes even if the watchdog dies meanwhile.

    A `kill` and a `start` would lose a container that was run with `--rm`.
    """

    name = "docker"

    def __init__(self, settings: DockerSettings) -> None:
        self._container = settings.container
        self._host = settings.host

    async def restart(self, replacement: Replacement) -> str:
        reply = await self._restart(self._container, replacement.engine.restart.timeout)
        if not reply.ok:
            raise RestartError(f"Docker did not restart {self._container}: {error_message(reply)}")
        return f"Docker killed the container {self._container} and started it again"

    async def check(self) -> str:
        await self._inspect()
        # A proxy or plugin in front of the socket may allow only reads. To find out, restart a
        # container that does not exist: a 404 shows that the request reached Docker.
        reply = await self._restart(f"sglang-watchdog-check-{uuid.uuid4().hex}", _QUERY_TIMEOUT)
        if reply.status != 404:
            raise RestartError(
                f"Docker refuses restarts: {error_message(reply)}",
                fix="Allow POST /containers/NAME/restart in the socket proxy or plugin.",
            )
        return f"Docker knows the container {self._container} and accepts restarts"

    async def supervision(self) -> Supervision:
        match await self._inspect():
            case {"State": {"Status": "running", "StartedAt": str(started_at)}}:
                return Supervision(SupervisorStatus.RUNNING, started_at)
            case {"State": {"Status": "restarting"}}:
                return Supervision(SupervisorStatus.RESTARTING)
            case {"State": {"Status": "paused" | "removing"}}:
                return Supervision(SupervisorStatus.STOPPED)
            case {"State": {"Error": str(error)}} if error:
                # A start failed, and Docker does not try again under any restart policy.
                return Supervision(SupervisorStatus.DEAD)
            case {"HostConfig": {"RestartPolicy": {"Name": "always" | "unless-stopped"}}}:
                # Under these policies nothing else but `docker stop` leaves a container down.
                return Supervision(SupervisorStatus.STOPPED)
            case {"State": {"Status": "exited" | "dead"}}:
                return Supervision(SupervisorStatus.DEAD)
        return Supervision()

    async def _inspect(self) -> dict[str, Any]:
        reply = await self._call("GET", f"/containers/{self._container}/json", _QUERY_TIMEOUT)
        if not reply.ok:
            raise RestartError(
                f"Docker does not show {self._container}: {error_message(reply)}",
                fix="Check restart.docker.container against `docker ps`.",
            )
        return reply.document

    async def _restart(self, container: str, timeout: float) -> Reply:
        # An older daemon ignores `signal`, but t=0 still makes it kill at once.
        path = f"/containers/{container}/restart?t=0&signal=SIGKILL"
        return await self._call("POST", path, timeout)

    async def _call(self, method: str, path: str, timeout: float) -> Reply:
        if self._host.startswith("unix://"):
            base, socket = "http://docker", self._host.removeprefix("unix://")
        else:
            base, socket = self._host.rstrip("/"), ""
        return await call("Docker", method, base + path, timeout=timeout, unix_socket=socket)
