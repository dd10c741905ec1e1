"""Serves on each of the watchdog's sockets."""

import asyncio
import socket
from functools import partial

from fastapi import FastAPI

from ..common.address import is_open, open_port
from ..recovery.release import port_is_closed
from .admin.server import AdminServer
from .app import App
from .config.model import EngineConfig
from .holdings import Holdings
from .worker.app import WorkerApp
from .worker.routes import probes_app

_POLL = 0.1


class Ports:
    def __init__(self, app: App, holdings: Holdings, admin: FastAPI) -> None:
        self._app, self._holdings = app, holdings
        tls = app.config.tls
        self._servers = {holdings.admin: AdminServer(admin, tls)}
        if holdings.hosts:
            self._servers[holdings.hosts] = AdminServer(app.for_other_hosts(), tls, app.note_caller)
        self._probes: AdminServer | None = None
        if isinstance(app, WorkerApp):
            self._probes = AdminServer(probes_app(app.config.engines[0].upstream or ""))
        self._stopped = False
        for name, runtime in app.engines.items():
            if (bound := holdings.relays.get(name)) and not is_open(bound):
                runtime.open_port = partial(self._open, bound)

    async def run(self) -> None:
        """It returns after `stop`. The relays are closed by their own listeners."""
        relays = self._holdings.relays
        await asyncio.gather(
            *(self._relay(e, relays[e.name]) for e in self._app.config.engines if e.listen),
            self._serve(),
        )

    async def _serve(self) -> None:
        await asyncio.to_thread(self._app.announce)
        await asyncio.gather(*(server.run_on(bound) for bound, server in self._servers.items()))

    def stop(self) -> None:
        self._stopped = True
        for server in filter(None, (*self._servers.values(), self._probes)):
            server.stop()

    def _open(self, bound: socket.socket) -> None:
        if bound.fileno() >= 0 and not is_open(bound):  # A shutdown closes it.
            open_port(bound)

    async def _relay(self, engine: EngineConfig, bound: socket.socket) -> None:
        while not is_open(bound):
            if self._stopped:
                return
            if await port_is_closed(engine.upstream or ""):
                await asyncio.sleep(_POLL)
            else:
                self._open(bound)
        if self._probes:
            await self._probes.run_on(bound)
        else:
            await self._app.engines[engine.name].listener.listen(bound)
