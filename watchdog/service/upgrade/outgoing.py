"""The old process's side of an upgrade, up to the moment when the new process serves."""

import asyncio
import os
import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from ...checks.health.assessment import State
from ...common import systemd
from ...common.durations import format_duration
from ...common.errors import UserError
from ...common.masking import mask, one_line
from ...common.state_dir import record_owner
from ..app import RELEASE, App
from ..duties import Duties
from . import carried, messages
from .fingerprint import CODE, settings_of
from .incoming import Predecessor
from .successor import Successor
from .supervisors import own_line, why_not_exit

log = structlog.get_logger()

START_LIMIT = 120.0
"""For the new process to load, while the old one still does everything."""
HANDOVER_LIMIT = 30.0
"""For the new process to open the store and serve, while nobody watches the engine."""


@dataclass(frozen=True, slots=True)
class Holdings:
    """What only one watchdog can have."""

    state_dir: Path
    lock: int
    admin: socket.socket
    relays: dict[str, socket.socket]


class Upgrader:
    def __init__(
        self, app: App, duties: Duties, holdings: Holdings, predecessor: Predecessor | None
    ) -> None:
        self.successor: asyncio.Future[Successor] = asyncio.get_running_loop().create_future()
        """Set once a new process has taken over."""
        self._app, self._duties, self._holdings = app, duties, holdings
        self._predecessor = predecessor
        self._attempt: asyncio.Task[dict[str, Any]] | None = None
        self._stopping = False
        self._uninspected: Counter[str] = Counter()
        """Each engine's responses that end during the handover, while nobody owns the store."""

    def older_pids(self) -> tuple[int, ...]:
        return self._predecessor.pids if self._predecessor else ()

    async def upgrade(self) -> dict[str, Any]:
        """Raises `UserError` if this process goes on. A caller who hangs up does not stop it."""
        if self.successor.done() or (self._attempt and not self._attempt.done()):
            raise UserError("another upgrade is under way")
        self._attempt = asyncio.create_task(self._logged())
        return await asyncio.shield(self._attempt)

    async def settle(self) -> None:
        """Call an upgrade off for a shutdown, or wait for it if the handover has begun."""
        self._stopping = True
        if self._attempt:
            if not self._app.handing_over:
                self._attempt.cancel()
            await asyncio.wait([self._attempt])

    async def _logged(self) -> dict[str, Any]:
        try:
            return await self._run()
        except UserError as error:
            problem = one_line(mask(str(error), self._app.config.secrets), 500)
            log.warning("not upgraded, and this process goes on", problem=problem)
            raise UserError(problem) from None

    async def _run(self) -> dict[str, Any]:
        # A process that an upgrade started is nobody's child, or else known to systemd.
        if not self._predecessor and (
            reason := why_not_exit(await asyncio.to_thread(own_line), os.environ)
        ):
            raise UserError(reason)
        self._check()
        log.info("starting the installed version")
        try:
            successor = Successor(self._offer)
        except OSError as error:
            raise UserError(f"the new version cannot start: {error.strerror}") from None
        try:
            try:
                new = await asyncio.wait_for(successor.prepare(), START_LIMIT)
            except TimeoutError:
                limit = format_duration(START_LIMIT)
                raise UserError(f"the new version was not ready within {limit}") from None
            self._check()
            await self._hand_over(successor)
        except BaseException:
            await successor.kill()
            if self._app.handing_over:
                self._take_back()
            raise
        try:
            self._let_go(successor)
        finally:
            self.successor.set_result(successor)
        reports = [each.overlap.report() for each in self._app.engines.values()]
        upgraded = (new.release, new.code) != (RELEASE, CODE)
        own = settings_of(self._app.config)
        # Another release has other defaults, which would look like changes.
        changed = None if upgraded else [key for key in own if own[key] != new.settings.get(key)]
        log.info(
            "handed over", version=new.release, upgraded=upgraded, new_pid=successor.process.pid
        )
        return {
            "upgraded": upgraded,
            "changed_settings": changed,
            "old": {"pid": os.getpid(), "version": RELEASE},
            "new": {"pid": successor.process.pid, "version": new.release},
            "open_requests": sum(report.active + report.held for report in reports),
            "grace": self._app.config.relay.upgrade_grace,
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
        if older := self.older_pids():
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
            carried.children_of(self._app),
        )

    async def _hand_over(self, successor: Successor) -> None:
        app = self._app
        app.handing_over = True
        self._uninspected.clear()
        self._drop_verdicts(lambda name: self._uninspected.update([name]))
        for runtime in app.engines.values():
            if runtime.child:
                runtime.child.pause()
        await self._duties.stop()
        history = app.recovery.history
        if history.problem:
            await history.save()
        if history.problem:
            raise UserError(f"the restart history and a pause would be lost: {history.problem}")
        state = carried.state_of(app)
        for name, offered in successor.offer.children.items():
            if (child := state.engines[name].child) and child.subreapers != offered.subreapers:
                raise UserError(f"the processes of {name} have just changed; try again")
        successor.channel.send(state)
        try:
            await asyncio.wait_for(successor.expect(messages.Serving), HANDOVER_LIMIT)
        except TimeoutError:
            limit = format_duration(HANDOVER_LIMIT)
            raise UserError(f"the new version did not take over within {limit}") from None

    def _let_go(self, successor: Successor) -> None:
        """The new process serves. Nothing may end it from here on, as the engine would end too."""
        app = self._app
        systemd.notify("WATCHDOG=1", f"MAINPID={successor.process.pid}")
        os.close(self._holdings.lock)
        for runtime in app.engines.values():
            runtime.listener.hand_over()
            if runtime.child:
                runtime.child.release()
        for name, responses in self._uninspected.items():
            successor.channel.send(messages.Uninspected(name, responses))
        self._drop_verdicts(lambda name: successor.channel.send(messages.Uninspected(name)))

    def _take_back(self) -> None:
        app = self._app
        for runtime in app.engines.values():
            runtime.drop_verdict = None
            if runtime.child:
                runtime.child.resume()
            # What the probes knew is out of date, and the gap must not count as a stall.
            pid = runtime.child.pid if runtime.child else None
            monitor = runtime.monitor
            runtime.take_over(pid, ready=monitor.assessment.ready, has_served=monitor.has_served)
        record_owner(self._holdings.state_dir)
        self._duties.start()
        app.handing_over = False

    def _drop_verdicts(self, count: Callable[[str], None]) -> None:
        """From now on, `count` gets the engine's name in place of each verdict."""
        for name, runtime in self._app.engines.items():
            runtime.drop_verdict = partial(count, name)
