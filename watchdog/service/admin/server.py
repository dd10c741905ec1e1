"""Serves an application on a socket that is already bound, over TLS if there is a certificate."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI
from fastapi.concurrency import run_in_threadpool
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ...common.tls import TlsSettings

MAX_CONNECTIONS = 256
_NO_TLS = TlsSettings()
_CLIENT_HELLO = b"\x16\x03"
_CALLER_IS_PLAIN = "spoke plain HTTP, but this host has tls.cert"
_CALLER_HAS_TLS = "spoke TLS, but this host has no tls.cert"
_CALLER_REFUSES = "did not finish the TLS handshake, so check its tls.ca and tls.server_name"

OnCaller = Callable[[str], object]
"""Gets what a caller did that does not fit this listener's TLS, or "" for one that fits."""


class AdminServer(uvicorn.Server):
    def __init__(self, app: FastAPI, tls: TlsSettings = _NO_TLS, on_caller: OnCaller = str) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=_protocol(on_caller),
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
        self.config.load()
        self.config.ssl = _listening_context(tls, on_caller) if tls.cert else None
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


def _protocol(on_caller: OnCaller) -> type[asyncio.Protocol]:
    class Protocol(HttpToolsProtocol):
        def data_received(self, data: bytes) -> None:
            on_caller(_CALLER_HAS_TLS if data.startswith(_CLIENT_HELLO) else "")
            super().data_received(data)

        def shutdown(self) -> None:
            super().shutdown()
            if self.scheme == "https" and self.transport.is_closing():
                self.transport.abort()  # An idle client would not answer the closing alert.

    return Protocol


def _listening_context(tls: TlsSettings, on_caller: OnCaller) -> ssl.SSLContext:
    """It has no certificate. Each connection gets the one that is on disk at its handshake."""

    class Connection(ssl.SSLObject):
        def do_handshake(self) -> None:
            try:
                super().do_handshake()
            except ssl.SSLError as error:
                if getattr(error, "reason", None) == "HTTP_REQUEST":
                    on_caller(_CALLER_IS_PLAIN)
                raise

    def choose(connection: ssl.SSLObject, *_: object) -> None:
        # A client that refuses the certificate hangs up without a word. A request ends this.
        on_caller(_CALLER_REFUSES)
        connection.context = tls.server_context() or listening

    listening = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    listening.sslobject_class = Connection
    listening.sni_callback = choose
    return listening
