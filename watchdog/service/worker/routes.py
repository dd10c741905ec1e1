"""The listeners between an engine's hosts, and the port that a worker takes from its engine."""

import threading
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request, Response, params
from fastapi.responses import JSONResponse

from ...checks.health.probes import worker_messages as messages
from ...checks.health.probes.workers import Workers
from ...common import http
from ...engine import stacks
from ...engine.gpu_faults import KernelLog
from ..admin.auth import Bearer, is_token
from .agent import Worker

_MAX_BODY = 4096
_Body = TypeVar("_Body")


def _guarded(token: str) -> tuple[FastAPI, list[params.Depends]]:
    async def check(given: Bearer) -> None:
        if not is_token(given, token):
            raise HTTPException(401, "the worker token is needed", {"WWW-Authenticate": "Bearer"})

    app = FastAPI(openapi_url=None)

    @app.get("/livez")
    async def livez() -> JSONResponse:
        return JSONResponse({"live": True})

    return app, [Depends(check)]


async def _read(request: Request, kind: type[_Body]) -> _Body:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > _MAX_BODY:
            raise HTTPException(413, "the body is too large")
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise HTTPException(422, str(error)) from None


def _answer(message: msgspec.Struct) -> JSONResponse:
    return JSONResponse(msgspec.to_builtins(message))


def head_app(workers: Workers, token: str) -> FastAPI:
    app, guard = _guarded(token)

    @app.post(messages.JOIN_ROUTE, dependencies=guard)
    async def join(request: Request) -> JSONResponse:
        assert request.client
        try:
            address = request.client.host.removeprefix("::ffff:")
            workers.join(address, await _read(request, messages.WorkerJoins))
        except ValueError as error:
            raise HTTPException(409, str(error)) from None
        return JSONResponse({})

    return app


def worker_app(find: Callable[[str], Worker | None], token: str) -> FastAPI:
    """`find` gives the worker of the engine with that rendezvous."""
    app, guard = _guarded(token)
    one_at_a_time, kernel_log = threading.Lock(), KernelLog()

    async def worker_for(rendezvous: str = "") -> Worker:
        if (worker := find(rendezvous)) is None:
            raise HTTPException(409, "this worker belongs to another engine")
        return worker

    @app.get(messages.NODE_ROUTE, dependencies=guard)
    async def report() -> JSONResponse:
        return _answer((await worker_for()).report())

    @app.post(messages.NODE_ROUTE, dependencies=guard)
    async def obey(request: Request) -> JSONResponse:
        order = await _read(request, messages.NodeOrder)
        worker = await worker_for(order.rendezvous)
        return _answer(await worker.obey(order))

    @app.get(messages.STACKS_ROUTE, dependencies=guard)
    def sample(
        worker: Annotated[Worker, Depends(worker_for)], frames: bool = True, network: bool = False
    ) -> JSONResponse:
        with one_at_a_time:
            found = stacks.sample(worker.ranks, frames=frames, network=network)
        return _answer(messages.HostStacks(found))

    @app.get(messages.GPUS_ROUTE, dependencies=guard)
    def gpus(faults: bool = False) -> JSONResponse:
        return _answer(messages.read_host_gpus(kernel_log, faults=faults))

    return app


def probes_app(upstream: str) -> FastAPI:
    """On a further host SGLang always passes its probes. Here they pass during a restart too."""
    app = FastAPI(openapi_url=None)

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/health_generate", methods=["GET", "HEAD"])
    async def health() -> Response:
        return Response()

    @app.get("/ping")
    @app.get("/metrics")
    async def pass_on(request: Request) -> Response:
        try:
            reply = await http.request("GET", upstream + request.url.path, timeout=10)
        except http.HttpError:
            raise HTTPException(503, "the engine does not answer") from None
        return Response(reply.body, reply.status, media_type="text/plain; version=0.0.4")

    return app
