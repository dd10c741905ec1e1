"""The route by which `replay`, `bisect` and `report` get a request that is only in memory."""

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from ...store.held_requests import HeldRequests
from .auth import Bearer, Guard, is_token


def router(held: HeldRequests, guard: Guard) -> APIRouter:
    routes = APIRouter()

    async def admit(request: Request, given: Bearer) -> None:
        """The key shows that the caller can read the state directory."""
        if not is_token(given, held.key):
            await guard.private(request, given)

    @routes.get("/api/captures/{capture_id}/request", dependencies=[Depends(admit)])
    def held_request(capture_id: str) -> Response:
        if (body := held.read(capture_id)) is None:
            raise HTTPException(404, "that capture's request is not in memory")
        return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})

    return routes
