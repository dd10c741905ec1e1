"""The new process's side of an upgrade: it takes over, and then directs the old process."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec
import structlog

from ...common.errors import UserError
from ...common.logs import describe_fault
from ...relay.metrics import SkipReason
from ...relay.overlap import RelayReport
from ...store import database
from ..app import RELEASE, App
from ..config.model import Config
from . import carried, messages
from .channel import TICK, Channel, framed, read_frame
from .checkpoint import Checkpoint
from .fingerprint import CODE, settings_of

log = structlog.get_logger()


class Predecessor:
    """The process that this one replaces."""

    def __init__(self, connection: int) -> None:
        """Call it before any thread starts."""
        self._connection = socket.socket(fileno=connection)
        data = read_frame(self._connection)
        if msgspec.msgpack.decode(data, type=messages.Versioned).version > messages.VERSION:
            raise UserError("it is too old for the running watchdog; stop that, and start this one")
        self.offer = offer = msgspec.msgpack.decode(data, type=messages.Offer)
        if os.fork():  # As an orphan, it becomes a child of the process that must wait for it.
            os._exit(0)
        self._connection.sendall(framed(messages.Hello(os.getpid())))
        os.dup2(offer.stderr, 2)
        os.close(offer.stderr)
        self.files = [connection, *offer.passing]
        """Only the process that takes over may keep these open."""
        for file in (*self.files, *offer.lasting):
            os.set_inheritable(file, False)
        self.pids: tuple[int, ...] = ()
        """The old process, while it is still finishing its requests."""

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """On a failure, tell the old process why, and exit at once: the store is not yet ours."""
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, UserError) else describe_fault(error)
            with contextlib.suppress(OSError):
                self._connection.sendall(framed(messages.Refusal(reason)))
            os._exit(2)

    def check(self, config: Config, state_dir: Path) -> None:
        """It changes nothing, and raises `UserError` if this release could not go on from there."""
        own = carried.fixed_settings(config, state_dir)
        if changed := [name for name, was in self.offer.fixed.items() if own.get(name) != was]:
            raise UserError(f"{changed[0]} can change only with a new start")
        try:
            with database.for_command(state_dir):
                pass
        except database.NewerStoreError:
            raise
        except UserError:
            pass  # A store that is missing, damaged or older is dealt with after the handover.

    async def take_over(self, app: App, checkpoint: Checkpoint) -> messages.Handover:
        """It returns once the old process has let go."""
        channel = await Channel.over(self._connection.dup())
        channel.send(messages.Ready(RELEASE, CODE, settings_of(app.config), os.getpid()))
        if not isinstance(state := await channel.receive(), messages.Handover):
            raise UserError("the old process called the upgrade off")
        await app.incidents.start()
        if (problem := app.incidents.status()["store"]["problem"]) and state.store_healthy:
            raise UserError(f"it cannot write to the store: {problem}")
        checkpoint.save(state)  # The old process may let go at any moment after the next line.
        channel.send(messages.Serving())
        if not isinstance(first := await channel.receive(), messages.Remaining):
            checkpoint.clear()
            raise UserError("the old process called the upgrade off")
        self.pids = state.pids
        self._connection.close()
        self._following = asyncio.create_task(self._follow(app, channel, first))
        log.info("took over", version=RELEASE, pid=os.getpid(), old_pid=state.pids[0])
        return state

    async def stop(self, time_limit: float, hurry: asyncio.Event) -> None:
        """Have the old process shut down, and wait for it, since its requests need the engine."""
        for pid in self.pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
        waits = [self._following, hurried := asyncio.create_task(hurry.wait())]
        await asyncio.wait(waits, timeout=time_limit, return_when=asyncio.FIRST_COMPLETED)
        hurried.cancel()

    async def _follow(self, app: App, channel: Channel, first: messages.Remaining) -> None:
        directing = asyncio.create_task(self._direct(app, channel))
        message: messages.AnyMessage | None = first
        while message:
            if isinstance(message, messages.Remaining):
                for name, report in message.engines.items():
                    runtime, count = app.engines[name], message.uninspected.get(name, 0)
                    runtime.overlap.take_report(report)
                    runtime.relay.metrics.not_inspected[SkipReason.UPGRADE].inc(count)
            message = await channel.receive()
        log.info("the old process has ended", old_pid=self.pids[0])
        self.pids = ()
        for runtime in app.engines.values():
            runtime.overlap.take_report(RelayReport())
        await directing
        await channel.close(0.1)

    async def _direct(self, app: App, channel: Channel) -> None:
        """Give it orders, and take the idle connections that it sends."""
        with socket.socket(fileno=self.offer.connections) as connections:
            connections.setblocking(False)
            while self.pids:
                orders = {name: each.overlap.orders() for name, each in app.engines.items()}
                channel.update(messages.Orders(orders))
                await asyncio.sleep(TICK)
                with contextlib.suppress(OSError):  # No more are waiting.
                    while (sent := socket.recv_fds(connections, 1024, 1))[1]:
                        os.set_inheritable(sent[1][0], False)
                        listener = app.engines[sent[0].decode()].listener
                        await listener.adopt(socket.socket(fileno=sent[1][0]))
