"""The route by which `replay`, `bisect` and `report` get a request that is only in memory."""

from fastapi import APIRouter, Depends, HTTPException, Response

from ...store.held_requests import HeldRequests
from .auth import Guard


def router(held: HeldRequests, guard: Guard) -> APIRouter:
    routes = APIRouter()

    @routes.get("/api/captures/{capture_id}/request", dependencies=[Depends(guard.private)])
    def held_request(capture_id: str) -> Response:
        if (body := held.read(capture_id)) is None:
            raise HTTPException(404, "that capture's request is not in memory")
        return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})

    return routes
