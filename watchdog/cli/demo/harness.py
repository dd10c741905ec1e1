"""Starts what the demo needs: a watchdog process, the simulator as its child, and a receiver."""

import asyncio
import contextlib
import os
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web

from ...common.http import HttpClient, HttpError, Reply, read_reply, request
from ...service.config.model import DEFAULT_ADMIN, DEFAULT_LISTEN
from ...service.config.variables import PREFIX

T = TypeVar("T")
_TIMEOUT = 30.0
_FREQUENT_PROBES = {
    f"{PREFIX}INTEGRITY__INTERVAL": "0.05",
    f"{PREFIX}INTEGRITY__TOKEN_FLOOR": "1000000",
}


class DemoFailed(Exception):
    """The watchdog did not do what the scenario expects."""


@dataclass(slots=True)
class Harness:
    client: HttpClient
    engine: str
    relay: str
    admin: str
    state_dir: Path
    pages: list[dict[str, Any]] = field(default_factory=list)

    async def get(self, url: str) -> Reply:
        return await request("GET", url, timeout=_TIMEOUT)

    async def post(self, url: str, body: object, headers: dict[str, str] | None = None) -> Reply:
        sending = self.client.stream("POST", url, body, timeout=_TIMEOUT, headers=headers)
        async with sending as response:
            response.raise_for_status()
            return await read_reply(response)

    async def set_faults(self, **faults: object) -> None:
        await self.post(f"{self.engine}/simulator/faults", faults)

    async def audit(self, response_id: str) -> dict[str, Any]:
        return (await self.post(f"{self.admin}/api/audit?id={response_id}", {})).document

    async def until(self, what: str, poll: Callable[[], Awaitable[T | None]]) -> T:
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline:
            with contextlib.suppress(HttpError):
                if found := await poll():
                    return found
            await asyncio.sleep(0.05)
        raise DemoFailed(what)

    async def state(self, wanted: str) -> dict[str, Any]:
        async def poll() -> dict[str, Any] | None:
            (engine,) = (await self.get(f"{self.admin}/api/status")).document["engines"]
            return engine if engine["state"] == wanted else None

        return await self.until(f"the engine was never {wanted}", poll)

    async def page(self, kind: str, status: str) -> dict[str, Any]:
        async def poll() -> dict[str, Any] | None:
            return next((p for p in self.pages if (p["kind"], p["status"]) == (kind, status)), None)

        return await self.until(f"no {status} {kind} page came", poll)


def _free_ports(*preferred: int) -> list[int]:
    with contextlib.ExitStack() as held:
        ports = []
        for port in preferred:
            probe = held.enter_context(socket.socket())
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                probe.bind(("127.0.0.1", 0))
            ports.append(probe.getsockname()[1])
        return ports


@contextlib.asynccontextmanager
async def start_harness(*, usual_ports: bool) -> AsyncIterator[Harness]:
    wanted = (DEFAULT_LISTEN.port, DEFAULT_ADMIN.port) if usual_ports else (0, 0)
    relay, admin, engine, pager = _free_ports(*wanted, 0, 0)
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="sglang-watchdog-demo-"))
        )
        client = await stack.enter_async_context(contextlib.aclosing(HttpClient()))
        urls = [f"http://127.0.0.1:{port}" for port in (engine, relay, admin)]
        harness = Harness(client, urls[0], urls[1], urls[2], folder / "state")

        async def take_page(page: web.BaseRequest) -> web.Response:
            harness.pages[:] = [*harness.pages[-100:], await page.json()]
            return web.Response()

        runner = web.ServerRunner(web.Server(take_page, access_log=None))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", pager).start()
        flags = (
            f"--listen {relay} --admin {admin} --mode repair --wedged-after 3s --restart-after 5s"
        )
        package = __name__.partition(".")[0]
        product = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", package, "run", *flags.split(), "--name", "demo"),
            *("--webhook", f"http://127.0.0.1:{pager}", "--state-dir", str(harness.state_dir)),
            *("--", sys.executable, "-m", f"{package}.simulator", "--port", str(engine)),
            "--tokenize",
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
            env={name: text for name, text in os.environ.items() if not name.startswith(PREFIX)}
            | _FREQUENT_PROBES,
        )
        try:
            yield harness
        finally:
            with contextlib.suppress(ProcessLookupError):
                product.terminate()
            await product.wait()
