"""The application of the admin listener, with its open routes."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from ...common.holder import identity


def _readiness(ready: Mapping[str, bool], covered: Collection[str] = ()) -> JSONResponse:
    """`covered` names the engines whose work a ready sibling does, behind a ready router."""
    unready = [name for name in ready if not ready[name]]
    serves = all(name in covered for name in unready)
    return JSONResponse({"ready": serves, "not_ready": unready}, 200 if serves else 503)


def build_app(
    registry: CollectorRegistry,
    ready: Callable[[], Mapping[str, bool]],
    describe: Callable[[], dict[str, Any]],
) -> FastAPI:
    """`ready` says of each engine whether it is ready, and `describe` gives the status."""
    # Without `openapi_url`, FastAPI has no documentation pages, which load other hosts' scripts.
    app = FastAPI(title="sglang-watchdog", version=version("sglang-watchdog"), openapi_url=None)

    # FastAPI's own route would build the document on the event loop, and so delay tokens.
    @app.get("/api/openapi.json")
    def openapi() -> JSONResponse:
        return JSONResponse(app.openapi())

    alive = {"live": True, "process": identity(os.getppid())}

    # These handlers are async so that they run on the event loop, which owns the state they read.

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"Content-Type": content_type})

    @app.get("/livez")
    @app.head("/livez")
    async def livez() -> JSONResponse:
        return JSONResponse(alive)

    @app.get("/readyz")
    @app.head("/readyz")
    async def readyz() -> JSONResponse:
        if all((engines := ready()).values()):
            return _readiness(engines)
        return _readiness(engines, [e["name"] for e in describe()["engines"] if e["covered"]])

    @app.get("/readyz/{name}")
    @app.head("/readyz/{name}")
    async def readyz_of(name: str) -> JSONResponse:
        if name not in (engines := ready()):
            return JSONResponse({"detail": "no engine has that name"}, 404)
        return _readiness({name: engines[name]})

    @app.get("/api/status")
    async def status() -> JSONResponse:
        return JSONResponse(describe() | {"now": time.time()})

    return app
