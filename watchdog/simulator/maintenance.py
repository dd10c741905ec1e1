"""The routes that pause the simulator, release its memory and update its weights."""

import asyncio

import msgspec
from aiohttp import web

from .generation import json_response
from .prompt import bad_request
from .scheduler import Scheduler

_MEMORY = frozenset({"weights", "kv_cache"})


class _WithTags(msgspec.Struct):
    tags: list[str] | None = None


class MaintenanceRoutes:
    """As in SGLang, a call is carried out even if its caller leaves, so each is shielded."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/pause_generation", self._pause),
            web.post("/continue_generation", self._pause),
            web.post("/release_memory_occupation", self._memory),
            web.post("/resume_memory_occupation", self._memory),
            web.post("/begin_weight_update", self._update),
            web.post("/end_weight_update", self._update),
            web.post("/update_weights_from_disk", self._update),
        ]

    async def _pause(self, request: web.Request) -> web.Response:
        """Whatever `mode` is requested, this acts like SGLang's `in_place` pause."""
        paused = self._scheduler.paused = request.path == "/pause_generation"
        self._scheduler.notify()
        message = f"Generation {'paused' if paused else 'continued'} successfully."
        return json_response({"message": message, "status": "ok"})

    async def _memory(self, request: web.Request) -> web.Response:
        with bad_request():
            tags = msgspec.json.decode(await request.read() or b"{}", type=_WithTags).tags
        releases = request.path == "/release_memory_occupation"
        return await asyncio.shield(self._move_memory(_MEMORY & set(tags or _MEMORY), releases))

    async def _move_memory(self, tags: frozenset[str], releases: bool) -> web.Response:
        scheduler = self._scheduler
        await scheduler.occupy(scheduler.faults.maintenance_delay)
        if releases and scheduler.running_requests:
            return json_response({"error": {"message": "The server is not idle."}}, 400)
        scheduler.released = scheduler.released | tags if releases else scheduler.released - tags
        scheduler.notify()
        return json_response(None)

    async def _update(self, request: web.Request) -> web.Response:
        scheduler, loads_weights = self._scheduler, request.path == "/update_weights_from_disk"
        seconds = scheduler.faults.maintenance_delay if loads_weights else 0.0
        await asyncio.shield(scheduler.occupy(seconds))
        return json_response({"success": True, "message": "Succeeded."})
