"""The old process's side of an upgrade, up to the moment when the new process serves."""

import asyncio
import os
from typing import Any

import structlog

from ...checks.health.assessment import State
from ...common.errors import UserError
from ...common.masking import mask, one_line
from ..app import RELEASE, App
from ..duties import Duties
from ..holdings import Holdings
from . import carried, messages
from .fingerprint import CODE, settings_of
from .successor import Successor
from .supervisor import Supervisor

log = structlog.get_logger()

START_LIMIT = 120.0
"""For the new process to load, while the old one still does everything."""
HANDOVER_LIMIT = 30.0
"""For the new process to open the store, while nobody watches the engine."""


class Upgrader:
    def __init__(
        self, app: App, duties: Duties, holdings: Holdings, supervisor: Supervisor
    ) -> None:
        self.successor: asyncio.Future[Successor] = asyncio.get_running_loop().create_future()
        """Set once a new process has taken over."""
        self._app, self._duties = app, duties
        self._holdings, self._supervisor = holdings, supervisor
        self._attempt: asyncio.Task[dict[str, Any]] | None = None
        self._stopping = False

    async def upgrade(self) -> dict[str, Any]:
        """Raises `UserError` if this process goes on. A caller who hangs up does not stop it."""
        if self.successor.done() or (self._attempt and not self._attempt.done()):
            raise UserError("another upgrade is under way")
        self._attempt = asyncio.create_task(self._run())
        try:
            return await asyncio.shield(self._attempt)
        except UserError as error:
            problem = one_line(mask(str(error), self._app.config.secrets), 500)
            log.warning("not upgraded, and this process goes on", problem=problem)
            raise UserError(problem) from None

    async def settle(self) -> None:
        """Call an upgrade off for a shutdown, or wait for it if the handover has begun."""
        self._stopping = True
        if self._attempt:
            if not self._app.handing_over:
                self._attempt.cancel()
            await asyncio.wait([self._attempt])

    async def _run(self) -> dict[str, Any]:
        self._check()
        log.info("starting the installed version")
        try:
            app, successor = self._app, Successor(self._offer)
        except OSError as error:
            raise UserError(f"the new version cannot start: {error.strerror}") from None
        try:
            new = await successor.prepare(START_LIMIT)
            self._check()
            await self._hand_over(successor)
        except BaseException:
            await successor.kill()
            if app.handing_over:
                self._take_back()
            raise
        try:
            self._let_go(successor)
        finally:
            self.successor.set_result(successor)
        reports = [each.overlap.report() for each in app.engines.values()]
        upgraded, own = (new.release, new.code) != (RELEASE, CODE), settings_of(app.config)
        # Another release has other defaults, which would look like changes.
        changed = None if upgraded else [key for key in own if own[key] != new.settings.get(key)]
        log.info("handed over", version=new.release, upgraded=upgraded, new_pid=new.pid)
        return {
            "upgraded": upgraded,
            "changed_settings": changed,
            "old": {"pid": os.getpid(), "version": RELEASE},
            "new": {"pid": new.pid, "version": new.release},
            "open_requests": sum(report.active + report.held for report in reports),
            "grace": app.config.relay.upgrade_grace,
        }

    def _check(self) -> None:
        if self._stopping:
            raise UserError("the watchdog is shutting down")
        for name, target in self._app.recovery.engines.items():
            # An engine that has served and is starting again was restarted by its supervisor.
            if target.acting or (target.has_served and target.assessment.state is State.STARTING):
                raise UserError(
                    f"a restart or a remedy of {name} is under way; try again once it serves"
                )
        if older := self._app.older_pids():
            raise UserError(
                f"the last upgrade's old process (pid {older[0]}) is still finishing its "
                "requests; wait for it to end, or send it SIGTERM"
            )

    def _offer(self, stderr: int, connections: int) -> messages.Offer:
        holdings = self._holdings
        return messages.Offer(
            messages.VERSION,
            carried.fixed_settings(self._app.config, holdings.state_dir),
            holdings.lock,
            stderr,
            connections,
            holdings.admin.fileno(),
            {name: bound.fileno() for name, bound in holdings.relays.items()},
            {name: child.state() for name, child in self._app.children.items()},
            self._supervisor.link.fileno(),
            holdings.hosts.fileno() if holdings.hosts else None,
        )

    async def _hand_over(self, successor: Successor) -> None:
        app, history = self._app, self._app.recovery.history
        app.handing_over = True
        for runtime in app.engines.values():
            runtime.uninspected = 0
        await self._duties.stop()
        if history.problem:
            await history.save()
        if history.problem:
            raise UserError(f"the restart history and a pause would be lost: {history.problem}")
        successor.channel.send(carried.state_of(app, with_requests=True))
        await successor.expect(messages.Serving, HANDOVER_LIMIT)
        for name, child in app.children.items():
            if child.state() != successor.offer.children[name]:
                raise UserError(f"the processes of {name} have just changed; try again")

    def _let_go(self, successor: Successor) -> None:
        """Nothing may end the new process from here on, as the engine would end too."""
        self._supervisor.notify(f"MAINPID={successor.process.pid}")
        self._supervisor.checkpoint.clear()
        for runtime in self._app.engines.values():
            runtime.listener.hand_over()
        for child in self._app.children.values():
            child.release()

    def _take_back(self) -> None:
        for runtime in self._app.engines.values():
            runtime.uninspected, monitor = None, runtime.monitor
            # What the probes knew is out of date, and the gap must not count as a stall.
            runtime.take_over(ready=monitor.assessment.ready, has_served=monitor.has_served)
        self._duties.start()
        self._app.handing_over = False
