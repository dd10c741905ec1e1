"""The watchdog's process: its sockets, its signals, systemd, and an orderly shutdown."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import structlog
import uvloop

from ..common import systemd
from ..common.address import Address, listen_on
from ..common.allocator import map_large_blocks
from ..common.errors import UserError
from ..common.logs import configure_logging, describe_fault, set_log_level
from ..common.state_dir import default_state_dir, lock_state_dir
from ..recovery.child.process import describe_exit
from ..recovery.service import EngineExited
from .admin.server import AdminServer
from .app import App
from .config.model import Config
from .config.sources import Sources
from .duties import Duties
from .upgrade.incoming import Predecessor
from .upgrade.outgoing import Holdings, Upgrader
from .upgrade.retirement import retire

log = structlog.get_logger()

_FORWARDED_TO_ENGINE = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT)


def run(sources: Sources) -> int:
    """Run until a signal says to stop or a new version has taken over, and give the exit status."""
    predecessor = Predecessor.find()
    with predecessor.preparing() if predecessor else contextlib.nullcontext():
        config = sources.load()
        first = config.engines[0].listen or config.admin
        state_dir = (config.state_dir or default_state_dir(first.port)).expanduser().absolute()
        holdings = (
            _inherit(predecessor, config, state_dir) if predecessor else _acquire(config, state_dir)
        )
    configure_logging(config.log_level)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # After each read the event loop waits this long for a thread that holds the GIL.
    sys.setswitchinterval(0.0005)
    return uvloop.run(_serve(sources, config, holdings, predecessor))


def _acquire(config: Config, state_dir: Path) -> Holdings:
    passed = systemd.passed_sockets()

    def bind(address: Address, purpose: str) -> socket.socket:
        return passed.get(address.port) or listen_on(address, purpose)

    relays = {e.name: bind(e.listen, "the relay") for e in config.engines if e.listen}
    admin = bind(config.admin, "the admin listener")
    return Holdings(state_dir, lock_state_dir(state_dir), admin, relays)


def _inherit(predecessor: Predecessor, config: Config, state_dir: Path) -> Holdings:
    predecessor.check(config, state_dir)
    offer = predecessor.offer
    relays = {name: socket.socket(fileno=file) for name, file in offer.relays.items()}
    return Holdings(state_dir, offer.lock, socket.socket(fileno=offer.admin), relays)


async def _serve(
    sources: Sources, config: Config, holdings: Holdings, predecessor: Predecessor | None
) -> int:
    with predecessor.preparing() if predecessor else contextlib.nullcontext():
        app = App(config, holdings.state_dir, sources.command)
        duties = Duties(app)
        upgrader = Upgrader(app, duties, holdings, predecessor)
        app.older_pids = upgrader.older_pids
        signals = _Signals(app, sources)
        server = AdminServer(app.admin(upgrader.upgrade))
        if predecessor:
            _freeze_heap()  # Now, while this pause delays no request.
            await predecessor.take_over(app, holdings.state_dir, holdings.relays)
    parts: list[asyncio.Task[None]] = []
    admin_task: asyncio.Task[None] | None = None
    try:
        if not predecessor:
            await app.incidents.start()
            await app.recovery.launch()
            for name, bound in holdings.relays.items():
                await app.engines[name].listener.listen(bound)
        duties.start()
        parts = [asyncio.create_task(work) for work in app.relaying()]
        admin_task = asyncio.create_task(server.run_on(holdings.admin))
        heartbeat = asyncio.create_task(_systemd_heartbeat())
        _log_ready(config, holdings.state_dir)
        if not predecessor:
            systemd.notify("READY=1")
            _freeze_heap()
        stop, tasks = asyncio.create_task(signals.stop.wait()), [admin_task, heartbeat, *parts]
        events: list[asyncio.Future[Any]] = [stop, duties.failed, upgrader.successor, *tasks]
        await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        await upgrader.settle()
        if upgrader.successor.done():
            heartbeat.cancel()
            server.stop()
            successor = upgrader.successor.result()
            if signals.stop.is_set():  # The signal was meant for the watchdog as a whole.
                with contextlib.suppress(psutil.Error):
                    successor.process.send_signal(signals.number)
            await retire(app, successor, signals.stop, signals.hurry)
            return 0
        ended = [task for task in tasks if task.done()]
        ended += [duties.failed.result()] if duties.failed.done() else []
        status = max(map(_status_after, ended), default=0)
        await _shut_down(app, predecessor, signals.hurry)
        return status
    finally:
        server.stop()
        # The monitors are cancelled first, or stopping the engine would open an incident.
        for task in parts:
            task.cancel()
        parts += duties.cancel()
        await app.recovery.stop(signals.number)
        await asyncio.gather(*parts, return_exceptions=True)
        if admin_task:
            await asyncio.wait([admin_task])
        for runtime in app.engines.values():
            await runtime.monitor.client.close()
        if not upgrader.successor.done():
            await app.incidents.close()


async def _shut_down(app: App, predecessor: Predecessor | None, hurry: asyncio.Event) -> None:
    systemd.notify("STOPPING=1")
    app.recovery.begin_shutdown()
    ending = [engine.listener.shut_down(hurry) for engine in app.engines.values()]
    if predecessor:
        ending.append(predecessor.stop(app.config.relay.shutdown_grace + 1, hurry))
    await asyncio.gather(*ending)
    await app.incidents.finish()


def _log_ready(config: Config, state_dir: Path) -> None:
    for engine in config.engines:
        log.info(
            "watching",
            engine=engine.name,
            upstream=engine.upstream,
            listen=str(engine.listen or ""),
            mode=config.mode.value,
        )
    log.info("ready", status_page=f"http://{config.admin}/", state_dir=str(state_dir))


def _freeze_heap() -> None:
    """Objects from start-up live for ever, so the garbage collector need not search them.

    One collection follows, or their number would still put off later full collections.
    """
    gc.freeze()
    gc.collect()
    map_large_blocks()


def _status_after(task: asyncio.Task[object]) -> int:
    error = task.exception()
    if isinstance(error, EngineExited):
        log.error(
            f"the engine {describe_exit(error.status)} before it had served; check its command"
        )
        return error.status if error.status >= 0 else 128 - error.status
    log.error("a part of the watchdog failed", fault=describe_fault(error) if error else "it ended")
    return 1


async def _systemd_heartbeat() -> None:
    while interval := systemd.watchdog_interval():
        systemd.notify("WATCHDOG=1")
        await asyncio.sleep(interval)
    await asyncio.Event().wait()


class _Signals:
    def __init__(self, app: App, sources: Sources) -> None:
        self.stop = asyncio.Event()
        self.hurry = asyncio.Event()
        self.number: int = signal.SIGTERM
        self._app = app
        self._sources = sources
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop, number)
        for engine in app.engines.values():
            if child := engine.child:
                for number in _FORWARDED_TO_ENGINE:
                    loop.add_signal_handler(number, child.send_signal, number)

    def _stop(self, number: int) -> None:
        if self.stop.is_set():
            self.hurry.set()
        else:
            log.info("stopping once open requests have finished; a second signal stops at once")
        self.number = number
        self.stop.set()

    def _reload(self) -> None:
        if self._app.handing_over:
            log.warning("the settings were not reloaded; send the signal to the new process")
            return
        systemd.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            config = self._sources.load()
            self._app.reconfigure(config)
        except UserError as error:
            log.error("the settings were not reloaded, and the old ones hold", problem=str(error))
            self._app.process_metrics.reload_success.set(0)
        else:
            set_log_level(config.log_level)
            log.info("reloaded the settings")
            self._app.process_metrics.reload_success.set(1)
        systemd.notify("READY=1")
