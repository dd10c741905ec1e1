"""The route by which `replay`, `bisect` and `report` get a request that is only in memory."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from ...store.held_requests import HeldRequests
from .auth import Bearer, Guard, is_token


def reader_of_state(held: HeldRequests, guard: Guard) -> Callable[..., Awaitable[None]]:
    """A dependency that also admits the key which only a reader of the state directory has."""

    async def admit(request: Request, given: Bearer) -> None:
        if not is_token(given, held.key):
            await guard.private(request, given)

    return admit


def router(held: HeldRequests, guard: Guard) -> APIRouter:
    routes, admit = APIRouter(), reader_of_state(held, guard)

    @routes.get("/api/captures/{capture_id}/request", dependencies=[Depends(admit)])
    def held_request(capture_id: str) -> Response:
        if (body := held.read(capture_id)) is None:
            raise HTTPException(404, "that capture's request is not in memory")
        return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})

    return routes
