"""Routes pages to the receivers' outboxes, and sends the heartbeat."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import structlog

from ..common.aio import sleep_or_wake
from ..common.metrics import Families
from ..store.records import Incident
from ..store.writer import StoreWriter
from .delivery import send_heartbeat
from .outbox import Outbox, OutboxMetrics
from .page import Page
from .settings import PagingSettings

_log = structlog.get_logger()


class Pager:
    def __init__(
        self,
        settings: PagingSettings,
        writer: StoreWriter,
        make: Families,
        note: Callable[[str, str], None],
    ) -> None:
        self._writer = writer
        self._metrics = OutboxMetrics(make)
        self._heartbeats = make.counter(
            "paging_heartbeats", "Fetches of the heartbeat URL, delivered or failed.", "outcome"
        )
        for outcome in ("delivered", "failed"):
            self._heartbeats.labels(outcome)
        self._note = note
        self._outboxes: dict[str, Outbox] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._has_new_receivers = asyncio.Event()
        self._has_new_heartbeat = asyncio.Event()
        self.reconfigure(settings)

    def reconfigure(self, settings: PagingSettings) -> None:
        self.settings = settings
        receivers = settings.named_receivers()
        for name in self._outboxes.keys() - receivers.keys():
            if task := self._tasks.pop(name, None):
                task.cancel()
            self._outboxes.pop(name).close()
        for name, receiver in receivers.items():
            if name in self._outboxes:
                self._outboxes[name].reconfigure(receiver, settings)
            else:
                outbox = Outbox(name, receiver, settings, self._writer, self._metrics, self._note)
                self._outboxes[name] = outbox
        self._has_new_receivers.set()
        self._has_new_heartbeat.set()

    def route(self, incident: Incident) -> list[str]:
        return [
            name
            for name, outbox in self._outboxes.items()
            if outbox.receiver.wants(incident.kind, incident.severity)
        ]

    def send(self, page: Page, receivers: Iterable[str]) -> None:
        for name in receivers:
            if name in self._outboxes:
                self._outboxes[name].add(page)
            else:
                self._writer.delete_page(name, page.incident, page.key)
                _log.warning("a page's receiver is gone", receiver=name, incident=page.incident)

    def resume(self, page: Page, receivers: Iterable[str]) -> None:
        """Go on repeating a page that an earlier process has delivered."""
        for name in self._outboxes.keys() & receivers:
            self._outboxes[name].repeat(page)

    def store_again(self) -> None:
        for outbox in self._outboxes.values():
            for page in outbox.pages:
                outbox.store(page)

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "type": outbox.receiver.type,
                "waiting": len(outbox.pages),
                "problem": outbox.problem or outbox.rejection,
            }
            for name, outbox in self._outboxes.items()
        ]

    async def drain(self, time_limit: float) -> None:
        """Wait for pages to reach the receivers that work. Other pages stay in the store."""
        deadline = asyncio.get_running_loop().time() + time_limit
        while asyncio.get_running_loop().time() < deadline:
            if all(outbox.problem or not outbox.next_page for outbox in self._outboxes.values()):
                return
            await asyncio.sleep(0.02)

    async def run(self) -> None:
        """Each receiver has its own task, so that a dead one delays no other."""
        async with asyncio.TaskGroup() as group:
            self._tasks.clear()  # It runs a second time after an upgrade that failed.
            group.create_task(self._heartbeat())
            while True:
                for name in self._outboxes.keys() - self._tasks.keys():
                    self._tasks[name] = group.create_task(self._outboxes[name].run())
                await sleep_or_wake(self._has_new_receivers, None)

    async def _heartbeat(self) -> None:
        last_problem = None
        self._has_new_heartbeat.clear()
        while True:
            if self.settings.heartbeat_url is None:
                await sleep_or_wake(self._has_new_heartbeat, None)
                continue
            problem = (await send_heartbeat(self.settings)).problem
            self._heartbeats.labels("failed" if problem else "delivered").inc()
            if problem and problem != last_problem:
                _log.warning("the heartbeat URL fails", problem=problem)
            last_problem = problem
            await sleep_or_wake(self._has_new_heartbeat, self.settings.heartbeat_interval)
