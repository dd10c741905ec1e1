"""The routes under `/simulator/`, which set faults and read the journal."""

import os

import msgspec
from aiohttp import web

from .faults import Faults, Model, Script
from .generation import json_response
from .journal import Journal
from .prompt import bad_request
from .scheduler import Scheduler

PREFIX = "/simulator/"


class Control:
    def __init__(self, scheduler: Scheduler, model: Model, journal: Journal) -> None:
        self._scheduler, self._model, self._journal = scheduler, model, journal

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(f"{PREFIX}state", self._state),
            web.get(f"{PREFIX}requests", self._requests),
            web.post(f"{PREFIX}faults", self._faults),
            web.post(f"{PREFIX}script", self._script),
            web.post(f"{PREFIX}reset", self._reset),
        ]

    async def _state(self, _: web.Request) -> web.Response:
        scheduler = self._scheduler
        state = {
            "pid": os.getpid(),
            "ready": scheduler.ready,
            "paused": scheduler.paused,
            "released": sorted(scheduler.released),
            "open_requests": scheduler.open_requests,
            "faults": msgspec.to_builtins(scheduler.faults),
        }
        return json_response(state)

    async def _requests(self, _: web.Request) -> web.Response:
        kept = {"generations": [*self._journal.generations], "others": [*self._journal.others]}
        return json_response(msgspec.to_builtins(kept))

    async def _faults(self, request: web.Request) -> web.Response:
        with bad_request():
            changes = msgspec.json.decode(await request.read(), type=dict[str, object])
            faults = msgspec.convert(msgspec.to_builtins(self._scheduler.faults) | changes, Faults)
        if "seed" in changes:
            self._model.reseed(faults.seed)
        self._scheduler.set_faults(faults)
        return await self._state(request)

    async def _script(self, request: web.Request) -> web.Response:
        with bad_request():
            self._model.scripts.append(msgspec.convert(await request.json(), Script))
        return await self._state(request)

    async def _reset(self, request: web.Request) -> web.Response:
        faults = Faults()
        self._model.scripts.clear()
        self._model.reseed(faults.seed)
        self._journal.clear()
        self._scheduler.paused, self._scheduler.released = False, frozenset()
        self._scheduler.flush_cache()
        self._scheduler.set_faults(faults)
        return await self._state(request)
