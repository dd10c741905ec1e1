"""The routes that pause the simulator, release its memory and update its weights."""

import asyncio
from collections.abc import Coroutine

import msgspec
from aiohttp import web

from .generation import json_response
from .prompt import RequestError
from .scheduler import Scheduler

_MEMORY = frozenset({"weights", "kv_cache"})


class _WithTags(msgspec.Struct):
    tags: list[str] | None = None


class MaintenanceRoutes:
    """As in SGLang, a call is carried out even if its caller leaves."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._at_work: set[asyncio.Task[web.Response]] = set()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/pause_generation", self._pause),
            web.post("/continue_generation", self._pause),
            web.post("/release_memory_occupation", self._memory),
            web.post("/resume_memory_occupation", self._memory),
            web.post("/begin_weight_update", self._session),
            web.post("/end_weight_update", self._session),
            web.post("/update_weights_from_disk", self._update),
        ]

    async def _pause(self, request: web.Request) -> web.Response:
        """Whatever `mode` is requested, this acts like SGLang's `in_place` pause."""
        paused = self._scheduler.paused = request.path == "/pause_generation"
        self._scheduler.notify()
        message = f"Generation {'paused' if paused else 'continued'} successfully."
        return json_response({"message": message, "status": "ok"})

    async def _memory(self, request: web.Request) -> web.Response:
        try:
            tags = msgspec.json.decode(await request.read() or b"{}", type=_WithTags).tags
        except msgspec.DecodeError as error:
            raise RequestError(400, str(error)) from None
        releases = request.path == "/release_memory_occupation"
        return await self._carry_out(self._move_memory(_MEMORY & set(tags or _MEMORY), releases))

    async def _move_memory(self, tags: frozenset[str], releases: bool) -> web.Response:
        scheduler = self._scheduler
        await scheduler.occupy(scheduler.faults.maintenance_delay)
        if releases and scheduler.running_requests:
            return json_response({"error": {"message": "The server is not idle."}}, 400)
        scheduler.released = scheduler.released | tags if releases else scheduler.released - tags
        scheduler.notify()
        return json_response(None)

    async def _session(self, _: web.Request) -> web.Response:
        return await self._carry_out(self._work_for(0.0))

    async def _update(self, _: web.Request) -> web.Response:
        return await self._carry_out(self._work_for(self._scheduler.faults.maintenance_delay))

    async def _work_for(self, seconds: float) -> web.Response:
        await self._scheduler.occupy(seconds)
        return json_response({"success": True, "message": "Succeeded."})

    async def _carry_out(self, work: Coroutine[None, None, web.Response]) -> web.Response:
        self._at_work.add(task := asyncio.create_task(work))
        task.add_done_callback(self._at_work.discard)
        return await asyncio.shield(task)
