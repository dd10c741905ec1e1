"""The watchdog's process: its sockets, its signals, systemd, and an orderly shutdown."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import structlog
import uvloop

from .tracing import propagators  # noqa: F401

# isort: split
from ..common import systemd
from ..common.allocator import map_large_blocks
from ..common.errors import UserError
from ..common.logs import configure_logging, describe_fault, set_log_level
from ..common.state_dir import record_owner
from ..engine.node import Node
from ..recovery.child.process import describe_exit
from ..recovery.service import EngineExited
from .app import App
from .config.model import Config
from .config.sources import Sources
from .config.taken_port import with_chosen_admin
from .duties import Duties
from .handover import carried
from .handover.incoming import Predecessor
from .handover.messages import CHANNEL_VARIABLE
from .handover.outgoing import Upgrader
from .handover.retirement import retire
from .handover.supervisor import Supervisor
from .holdings import Holdings, acquire, inherit, state_dir_of
from .ports import Ports
from .tracing.switch import start_tracing
from .worker.app import WorkerApp

log = structlog.get_logger()

_FORWARDED_TO_ENGINE = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT)
_SAME_SIGNAL = 0.25
"""A signal to a whole process group, such as Ctrl-C, comes again through each supervisor."""


def run(sources: Sources) -> int:
    """Run until a signal says to stop or a new version has taken over, and give the exit status."""
    channel = os.environ.pop(CHANNEL_VARIABLE, None)
    predecessor = Predecessor(int(channel)) if channel else None
    with predecessor.preparing() if predecessor else contextlib.nullcontext():
        config = sources.load()
        node = sources.node
        state_dir = state_dir_of(config, node)
        if predecessor:
            predecessor.check(config, state_dir)
        offer = predecessor.offer if predecessor else None
        holdings = inherit(offer, state_dir) if offer else acquire(config, state_dir, node)
        config = with_chosen_admin(config) if node else config
    _freeze_heap()  # Then the two processes share most of their memory.
    supervisor = Supervisor(offer.supervisor if offer else None)
    supervisor.fork(predecessor.files if predecessor else ())
    configure_logging(config.log_level)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # After each read the event loop waits this long for a thread that holds the GIL.
    sys.setswitchinterval(0.0005)
    older = None if supervisor.crashes else predecessor
    return uvloop.run(_serve(sources, config, node, holdings, supervisor, older))


async def _serve(
    sources: Sources,
    config: Config,
    node: Node | None,
    holdings: Holdings,
    supervisor: Supervisor,
    predecessor: Predecessor | None,
) -> int:
    checkpoint = supervisor.checkpoint
    with predecessor.preparing() if predecessor else contextlib.nullcontext():
        given = config, holdings.state_dir, sources.engine_command(config)
        app = WorkerApp(*given, node) if node and node.rank else App(*given, node)
        duties = Duties(app, lambda: checkpoint.save(carried.state_of(app)))
        upgrader = Upgrader(app, duties, holdings, supervisor)
        signals = _Signals(app, sources, supervisor)
        ports = Ports(app, holdings, app.admin(upgrader.upgrade))
        end_tracing = start_tracing(app)
        _freeze_heap()  # Now, while this pause delays no request.
        await _begin(app, supervisor, predecessor, signals)
    duties.start()
    record_owner(holdings.state_dir)
    parts = [asyncio.create_task(work) for work in (*app.relaying(), _heartbeat(supervisor))]
    serving = asyncio.create_task(ports.run())
    _log_ready(app, holdings.state_dir)
    supervisor.notify("READY=1")
    stop, tasks = asyncio.create_task(signals.stop.wait()), [serving, *parts]
    events: list[asyncio.Future[Any]] = [stop, duties.failed, upgrader.successor, *tasks]
    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
    await upgrader.settle()
    ended = [task for task in tasks if task.done()]
    ended += [duties.failed.result()] if duties.failed.done() else []
    status = max(map(_status_after, ended), default=0)
    if upgrader.successor.done():
        ports.stop()
        successor = upgrader.successor.result()
        if signals.stop.is_set():  # The signal was meant for the watchdog as a whole.
            with contextlib.suppress(psutil.Error):
                successor.process.send_signal(signals.number)
        await retire(app, successor, signals.stop, signals.hurry)
    else:
        duties.stop_saving()
        checkpoint.clear()
        supervisor.notify("STOPPING=1")
        await _shut_down(app, predecessor, signals.hurry)
    ports.stop()
    # The monitors are cancelled first, or stopping the engine would open an incident.
    for task in parts:
        task.cancel()
    parts += duties.cancel()
    await app.stop_engines(signals.number)
    await asyncio.gather(*parts, serving, return_exceptions=True)
    for runtime in app.engines.values():
        await runtime.monitor.client.close()
    if not upgrader.successor.done():
        await app.incidents.close()
    if end_tracing:
        await asyncio.to_thread(end_tracing)
    return status


async def _begin(
    app: App, supervisor: Supervisor, predecessor: Predecessor | None, signals: "_Signals"
) -> None:
    """Go on from the process before this one, whether it lives or has crashed, or start afresh."""
    if predecessor:
        carried.restore(app, await predecessor.take_over(app, supervisor.checkpoint))
        app.older_pids = lambda: predecessor.pids
        return
    await app.incidents.start()
    if not supervisor.crashes:
        await app.launch()
        return
    log.error(f"the serving process {describe_exit(supervisor.last_status)}, and was replaced")
    app.process_metrics.crashes.inc(supervisor.crashes)
    carried.restore(app, state := supervisor.checkpoint.load())
    if state.reloaded:
        app.reloaded = True
        signals.reload()


async def _shut_down(app: App, predecessor: Predecessor | None, hurry: asyncio.Event) -> None:
    app.recovery.begin_shutdown()
    ending = [app.finish_requests(hurry)]
    if predecessor:
        ending.append(predecessor.stop(app.config.relay.shutdown_grace + 1, hurry))
    await asyncio.gather(*ending)
    await app.incidents.finish()


def _log_ready(app: App, state_dir: Path) -> None:
    config = app.config
    for engine in config.engines:
        log.info(
            app.purpose,
            engine=engine.name,
            upstream=engine.upstream,
            listen=str(engine.listen or ""),
            mode=config.mode.value,
        )
    log.info(
        "ready", status_page=f"{config.tls.scheme}://{config.admin}/", state_dir=str(state_dir)
    )


def _freeze_heap() -> None:
    """Objects from start-up live for ever, so the garbage collector need not search them.

    One collection follows, or their number would still put off later full collections.
    """
    gc.freeze()
    gc.collect()
    map_large_blocks()


def _status_after(task: asyncio.Task[object]) -> int:
    """Any other end of a part is a crash: the engine is left to the process that comes next."""
    error = task.exception()
    if isinstance(error, EngineExited):
        log.error(
            f"the engine {describe_exit(error.status)} before it had served; check its command"
        )
        return error.status if error.status >= 0 else 128 - error.status
    log.error("a part of the watchdog failed", fault=describe_fault(error) if error else "it ended")
    logging.shutdown()
    os._exit(1)


async def _heartbeat(supervisor: Supervisor) -> None:
    while interval := systemd.watchdog_interval():
        supervisor.notify("WATCHDOG=1")
        await asyncio.sleep(interval)
    await asyncio.Event().wait()


class _Signals:
    def __init__(self, app: App, sources: Sources, supervisor: Supervisor) -> None:
        self.stop = asyncio.Event()
        self.hurry = asyncio.Event()
        self.number: int = signal.SIGTERM
        self._app, self._sources, self._supervisor = app, sources, supervisor
        self._stopped_at = 0.0
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self.reload)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop, number)
        for child in app.children.values():
            for number in _FORWARDED_TO_ENGINE:
                loop.add_signal_handler(number, child.send_signal, number)

    def _stop(self, number: int) -> None:
        if self.stop.is_set():
            if time.monotonic() - self._stopped_at > _SAME_SIGNAL:
                self.hurry.set()
        else:
            self._stopped_at = time.monotonic()
            log.info("stopping once open requests have finished; a second signal stops at once")
        self.number = number
        self.stop.set()

    def reload(self) -> None:
        if self._app.handing_over:
            log.warning("the settings were not reloaded; send the signal to the new process")
            return
        self._supervisor.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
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
        self._supervisor.notify("READY=1")
