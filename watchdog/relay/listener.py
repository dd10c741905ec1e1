"""Accepts clients' connections, applies their time limits, and ends them at shutdown."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from time import monotonic

from ..common.address import BACKLOG
from .backends.admission import unavailable
from .backends.diverter import divert
from .client_connection import ClientConnection
from .context import RelayContext

_LAST_INSPECTIONS = 10.0
"""Seconds for which a shutdown waits until the last responses have been judged."""


class Listener:
    def __init__(self, context: RelayContext) -> None:
        self._context = context
        self._connections: set[ClientConnection] = set()
        self._server: asyncio.Server | None = None
        context.metrics.connections.set_function(lambda: len(self._connections))
        context.metrics.in_flight.set_function(lambda: len(context.backend.gate.active))
        context.metrics.held.set_function(lambda: len(context.backend.gate.held))
        context.metrics.available.set_function(lambda: not context.backend.is_out)

    async def listen(self, bound: socket.socket) -> None:
        if self._context.closing or self._context.handed_over:
            return
        self._server = await asyncio.get_running_loop().create_server(
            self._connection, sock=bound, backlog=BACKLOG
        )

    async def adopt(self, accepted: socket.socket) -> None:
        """Serve a connection that another process has accepted."""
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(self._connection, accepted)

    def hand_over(self) -> None:
        """Stop accepting. The port stays open, since a newer process holds the same socket."""
        self._context.handed_over = True
        if self._server:
            self._server.close()

    def give_away_idle(self, give: Callable[[int], bool]) -> int:
        """Offer the socket of each idle connection to `give`, and return how many are left."""
        for connection in list(self._connections):
            connection.give_away_if_idle(give)
        return len(self._connections)

    def _connection(self) -> ClientConnection:
        return ClientConnection(self._context, self._connections)

    async def run(self) -> None:
        await asyncio.gather(self._sweep(), divert(self._context))

    async def _sweep(self) -> None:
        """Apply the time limits. One sweep costs less than a timer on every request."""
        context = self._context
        while True:
            await asyncio.sleep(context.timing.sweep)
            now = monotonic()
            context.suspects.forget_old(now, in_trouble=context.backend.in_trouble)
            for backend in context.backends:
                backend.pool.close_idle(now - context.settings.upstream_idle_timeout)
            for connection in list(self._connections):
                connection.check_time(now)

    async def shut_down(self, hurry: asyncio.Event) -> None:
        """Stop accepting, and let open requests finish until the grace ends or `hurry` is set."""
        context, backend = self._context, self._context.backend
        context.closing = True
        if self._server:
            self._server.close()
        deadline = monotonic() + context.settings.shutdown_grace
        while self._connections and monotonic() < deadline and not hurry.is_set():
            # The sleep comes first, so that a connection just accepted can send its request.
            await asyncio.sleep(0.05)
            for connection in list(self._connections):
                connection.close_if_idle()
            if backend.orders.wholly_failed and not (context.fallback and context.fallback.usable):
                break  # No open request can finish.
        for connection in list(self._connections):
            connection.end(unavailable("draining", "The watchdog is shutting down."))
        # An exit would close all the engine's connections at once, which is a cancel storm.
        deadline = monotonic() + _LAST_INSPECTIONS
        while (not context.inspection.idle and monotonic() < deadline) or any(  # noqa: ASYNC110
            each.pacer.waiting and not each.orders.wholly_failed for each in context.backends
        ):
            await asyncio.sleep(0.02)
        for each in context.backends:
            each.pool.close_idle(monotonic())
        await asyncio.sleep(0.02)  # This lets the last errors reach their sockets.

    def status(self) -> dict[str, object]:
        backend, fallback = self._context.backend, self._context.fallback
        return {
            "mode": "repair" if self._context.repair else "observe",
            "connections": len(self._connections),
            "in_flight": len(backend.gate.active),
            "held": len(backend.gate.held),
            "requests": self._context.metrics.recent.status(time.monotonic()),
            "holds_requests": backend.gate.holds,
            "hold_for": backend.gate.hold_for,
            "continues_streams": self._context.continues_streams,
            "fallback": fallback.status() if fallback else None,
            "draining": backend.orders.draining,
            "cap": backend.gate.cap,
            "bypasses_cache": backend.cache_bypass.on,
        }
