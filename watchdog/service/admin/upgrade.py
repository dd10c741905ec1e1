"""The route that replaces the watchdog with the installed version."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Depends, HTTPException, Request

from ...common.errors import UserError
from .auth import Guard

Upgrade = Callable[[], Awaitable[dict[str, Any]]]


def router(upgrade: Upgrade, guard: Guard) -> APIRouter:
    routes = APIRouter()

    # It reads nothing from the request, so a caller cannot choose what is run.
    @routes.post("/api/upgrade", dependencies=[Depends(guard.change)])
    async def start() -> dict[str, Any]:
        try:
            return await upgrade()
        except UserError as error:
            raise HTTPException(409, str(error)) from None

    return routes


def unless_handing_over(handing_over: Callable[[], bool]) -> Any:
    """A dependency for the controls. A change to a process that is handing over would be lost."""

    async def check(request: Request) -> None:
        if request.method == "POST" and handing_over():
            detail = "the watchdog is being upgraded; try again in a moment"
            raise HTTPException(503, detail, headers={"Retry-After": "1"})

    return Depends(check)
