"""The `worker` command, for ranks that something else starts."""

import asyncio
import signal
import socket

from ...recovery.settings import RestartSettings
from ..admin.server import AdminServer
from .agent import Worker
from .routes import worker_app


async def serve_alone(listener: socket.socket, token: str) -> None:
    worker = Worker(RestartSettings(), None, None)
    server = AdminServer(worker_app(worker, token))
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    async with asyncio.TaskGroup() as group:
        following = group.create_task(worker.run())
        await server.run_on(listener)
        following.cancel()
