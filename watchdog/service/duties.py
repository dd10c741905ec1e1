"""Probes, recovery, paging and the store: the work that only one process may do at a time."""

import asyncio
from collections.abc import Callable

from ..common.aio import sleep_or_wake
from .app import App

_CHECKPOINT_INTERVAL = 0.5


class Duties:
    def __init__(self, app: App, save_checkpoint: Callable[[], None]) -> None:
        self.failed: asyncio.Future[asyncio.Task[None]] = asyncio.get_running_loop().create_future()
        """Gets the first task that ends by itself."""
        self._app, self._save_checkpoint = app, save_checkpoint
        self._watching: list[asyncio.Task[None]] = []
        self._recording: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._save_checkpoint()
        self._saving = asyncio.create_task(self._keep_checkpoint())
        self._watching = [self._saving, *map(asyncio.create_task, self._app.watching())]
        self._recording = [asyncio.create_task(self._app.incidents.run())]
        for task in (*self._watching, *self._recording):
            task.add_done_callback(self._on_end)

    async def stop(self) -> None:
        """Leave all that is known in the store, for whoever does this work next."""
        await _end(self._watching)
        await self._app.incidents.finish()
        await _end(self._recording)
        await self._app.incidents.flush()

    def cancel(self) -> list[asyncio.Task[None]]:
        tasks = [*self._watching, *self._recording]
        for task in tasks:
            task.cancel()
        return tasks

    def stop_saving(self) -> None:
        self._saving.cancel()

    async def _keep_checkpoint(self) -> None:
        while True:
            await sleep_or_wake(self._app.changed, _CHECKPOINT_INTERVAL)
            self._save_checkpoint()

    def _on_end(self, task: asyncio.Task[None]) -> None:
        if not (task.cancelled() or self.failed.done()):
            self.failed.set_result(task)


async def _end(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
