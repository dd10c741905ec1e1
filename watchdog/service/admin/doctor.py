"""The route behind `doctor --admin`. The checks run here, with this process's keys and rights."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import APIRouter, Body, Depends, HTTPException
from fastapi.responses import JSONResponse

from ...forensics.doctor.flag_checks import Findings, findings_json
from .auth import Guard

MAX_TIMEOUT = 3600.0


def router(examine: Callable[[float], Awaitable[Findings]], guard: Guard) -> APIRouter:
    """`examine` takes the time limit for each of its requests to an engine."""
    routes, one_at_a_time = APIRouter(), asyncio.Lock()

    @routes.post("/api/doctor", dependencies=[Depends(guard.change)])
    async def doctor(
        timeout: Annotated[float, Body(embed=True, gt=0)] = 120.0,
    ) -> JSONResponse:
        if one_at_a_time.locked():
            raise HTTPException(409, "another examination is under way; try again when it ends")
        async with one_at_a_time:
            return JSONResponse(findings_json(await examine(min(timeout, MAX_TIMEOUT))))

    return routes
