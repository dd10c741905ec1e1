"""The parts of `run --take-port` on a further host, where there is no API to relay or to judge."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from ...common.errors import UserError
from ...engine.node import Node
from ...forensics.doctor.flag_checks import Findings
from ...incidents.service import IncidentOptions
from ...paging.settings import PagingSettings
from ...recovery.child.process import Child
from ...recovery.errors import RestartError
from ..app import App
from ..config.model import Config, EngineConfig
from ..doctor import check_membership
from .agent import Worker
from .joining import Membership
from .routes import worker_app


class WorkerApp(App):
    """It keeps the admin listener, the store and the handover, and watches no engine."""

    purpose = "working for the head"

    def __init__(
        self, config: Config, state_dir: Path, command: tuple[str, ...], node: Node
    ) -> None:
        super().__init__(config, state_dir, command, node)
        (own,) = config.engines
        self.children[own.name] = self._child = Child(command, lambda _: None)
        self.worker = Worker(own.restart, self._child, own.upstream)
        self.worker.on_change = self._child.on_change = self.changed.set
        self._membership = Membership(self.worker, node, self._token, config.tls)
        self._rendezvous = node.rendezvous

    def for_other_hosts(self) -> FastAPI:
        return worker_app({self._rendezvous: self.worker}.get, self._token)

    def note_caller(self, mismatch: str) -> None:
        self._membership.last_caller = mismatch

    async def launch(self) -> None:
        try:
            await self._child.start()
        except RestartError as error:
            raise UserError(str(error)) from None

    async def finish_requests(self, hurry: asyncio.Event) -> None:
        await self.worker.wait_for_requests(self.config.relay.shutdown_grace, hurry)

    async def stop_engines(self, signal_number: int) -> None:
        await self.worker.stop(signal_number)

    def watching(self) -> list[Coroutine[None, None, None]]:
        return [self.worker.run(), self._membership.run()]

    def status(self) -> dict[str, Any]:
        return super().status() | {"worker": self._membership.status()}

    def _readiness(self) -> dict[str, bool]:
        return dict.fromkeys(self.children, bool(self._membership.status()["ready"]))

    def _watched(self, config: Config) -> Sequence[EngineConfig]:
        return ()

    def _options(self, config: Config) -> IncidentOptions:
        """A worker sends no pages, and no heartbeat that would hide the head's end."""
        return replace(super()._options(config), paging=PagingSettings())

    async def _examine(self, timeout: float) -> Findings:
        return [(None, check_membership(self._membership.status()))]
