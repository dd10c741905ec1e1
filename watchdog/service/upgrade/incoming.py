"""The new process's side of an upgrade: it takes over, and then directs the old process."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec
import structlog

from ...common.errors import UserError
from ...common.logs import describe_fault
from ...common.state_dir import record_owner
from ...relay.metrics import SkipReason
from ...relay.overlap import RelayReport
from ...store import database
from ..app import RELEASE, App
from ..config.model import Config
from . import carried, messages
from .channel import TICK, Channel, framed, read_frame
from .fingerprint import CODE, settings_of

log = structlog.get_logger()


class Predecessor:
    """The process that this one replaces."""

    def __init__(self, connection: socket.socket, offer: messages.Offer) -> None:
        self.offer = offer
        self.pids: tuple[int, ...] = ()
        """The old process, while it is still finishing its requests."""
        self._connection = connection
        self._connections = socket.socket(fileno=offer.connections)
        self._connections.setblocking(False)
        self._channel: Channel | None = None
        self._following: asyncio.Task[None] | None = None

    @classmethod
    def find(cls) -> "Predecessor | None":
        """None unless an upgrade started this process. Call it before any thread starts."""
        if (number := os.environ.pop(messages.CHANNEL_VARIABLE, None)) is None:
            return None
        connection = socket.socket(fileno=int(number))
        data = read_frame(connection)
        version = msgspec.msgpack.decode(data, type=messages.Versioned).version
        if version > messages.VERSION:
            raise UserError(
                f"the running watchdog hands over in version {version}, and this release knows "
                f"{messages.VERSION}; stop it, and start this one"
            )
        offer = msgspec.msgpack.decode(data, type=messages.Offer)
        # systemd sees only its own children end, and it adopts this process once it is an orphan.
        if os.fork():
            os._exit(0)
        connection.sendall(framed(messages.Hello(os.getpid())))
        os.dup2(offer.stderr, 2)
        os.close(offer.stderr)
        children = (file for child in offer.children.values() for file in child.files)
        own = (connection.fileno(), offer.connections, offer.lock, offer.admin)
        for file in (*own, *offer.relays.values(), *children):
            os.set_inheritable(file, False)
        return cls(connection, offer)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """On a failure, tell the old process why, and exit at once.

        An orderly shutdown would write to the store and stop the engine, which are not yet ours.
        """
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

    async def take_over(self, app: App, state_dir: Path, relays: dict[str, socket.socket]) -> None:
        self._channel = channel = await Channel.over(self._connection.dup())
        channel.send(messages.Ready(RELEASE, CODE, settings_of(app.config)))
        if not isinstance(state := await channel.receive(), messages.Handover):
            raise UserError("the old process called the upgrade off")
        self.pids = state.pids
        await app.incidents.start()
        if (problem := app.incidents.status()["store"]["problem"]) and state.store_healthy:
            raise UserError(f"it cannot write to the store: {problem}")
        carried.restore(app, state)
        for name, bound in relays.items():
            await app.engines[name].listener.listen(bound)
        for name, engine in state.engines.items():
            if (child := app.engines[name].child) and engine.child:
                child.adopt(engine.child)
        record_owner(state_dir)
        channel.send(messages.Serving())
        self._connection.close()
        self._following = asyncio.create_task(self._follow(app, channel))
        log.info("took over", version=RELEASE, pid=os.getpid(), old_pid=state.pids[0])

    async def stop(self, time_limit: float, hurry: asyncio.Event) -> None:
        """Have the old process shut down, and wait for it, since its requests need the engine."""
        if self._channel and self._following:
            self._channel.send(messages.Stop())
            hurried = asyncio.create_task(hurry.wait())
            await asyncio.wait(
                [self._following, hurried], timeout=time_limit, return_when=asyncio.FIRST_COMPLETED
            )
            hurried.cancel()

    async def _follow(self, app: App, channel: Channel) -> None:
        gone = asyncio.Event()
        directing = asyncio.create_task(self._direct(app, channel, gone))
        try:
            while message := await channel.receive():
                try:
                    self._take(app, message)
                except Exception as error:
                    log.error("a message of the old process failed", fault=describe_fault(error))
        finally:
            gone.set()
            for runtime in app.engines.values():
                runtime.overlap.take_report(RelayReport())
        await directing
        self._connections.close()
        await channel.close(0.1)
        log.info("the old process has ended", old_pid=self.pids[0])
        self.pids = ()

    def _take(self, app: App, message: messages.AnyMessage) -> None:
        if isinstance(message, messages.Uninspected):
            metrics = app.engines[message.engine].relay.metrics
            metrics.not_inspected[SkipReason.UPGRADE].inc(message.responses)
        elif isinstance(message, messages.Remaining):
            self.pids = message.pids
            for name, report in message.engines.items():
                app.engines[name].overlap.take_report(report)

    async def _direct(self, app: App, channel: Channel, gone: asyncio.Event) -> None:
        sent = None
        while not gone.is_set():
            orders = messages.Orders({n: e.overlap.orders() for n, e in app.engines.items()})
            if orders != sent and not channel.congested:
                channel.send(sent := orders)
            await self._adopt_connections(app)
            await asyncio.sleep(TICK)
        await self._adopt_connections(app)

    async def _adopt_connections(self, app: App) -> None:
        while True:
            try:
                name, files, _, _ = socket.recv_fds(self._connections, 1024, 1)
            except OSError:  # None is waiting.
                return
            if not files:
                return
            os.set_inheritable(files[0], False)
            with contextlib.suppress(OSError):
                await app.engines[name.decode()].listener.adopt(socket.socket(fileno=files[0]))
