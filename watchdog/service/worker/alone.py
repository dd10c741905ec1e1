"""The `worker` command, for ranks that something else starts."""

import asyncio
import signal
import socket

from ..tracing import propagators  # noqa: F401

# isort: split
from ...common.tls import TlsSettings
from ...recovery.settings import RestartSettings
from ..admin.server import AdminServer
from .agent import Worker
from .routes import worker_app

_MAX_ENGINES = 64


async def serve_alone(listener: socket.socket, token: str, tls: TlsSettings) -> None:
    """The host may have ranks of several engines, whose heads all ask here."""
    workers: dict[str, tuple[Worker, asyncio.Task[None]]] = {}

    def find(rendezvous: str) -> Worker:
        if not (found := workers.pop(rendezvous, None)):
            worker = Worker(RestartSettings(), None, None)
            found = worker, asyncio.create_task(worker.run())
        workers[rendezvous] = found
        if len(workers) > _MAX_ENGINES:
            forgotten, task = workers.pop(next(iter(workers)))
            task.cancel()
            forgotten.close()
        return found[0]

    server = AdminServer(worker_app(find, token), tls)
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    await server.run_on(listener)
