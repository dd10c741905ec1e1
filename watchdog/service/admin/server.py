"""Serves the admin application on a socket that is already bound."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI
from fastapi.concurrency import run_in_threadpool

MAX_CONNECTIONS = 256


class AdminServer(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                limit_concurrency=MAX_CONNECTIONS,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=1,
            )
        )
        self._stop = asyncio.Event()

    async def run_on(self, listener: socket.socket) -> None:
        # The thread pool's first use imports many modules. Done later, that would stall tokens.
        await run_in_threadpool(int)
        await self.serve([listener])

    def stop(self) -> None:
        self._stop.set()

    async def main_loop(self) -> None:
        """Wait without polling. uvicorn's own loop wakes ten times a second, even when idle."""
        await self._stop.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The watchdog handles signals itself."""
        yield
