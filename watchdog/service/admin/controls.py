"""The routes for the operator's recovery commands, and for the engine's liveness probe."""

from functools import partial
from typing import Any, Literal, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import Field, ValidationError

from ...common.errors import UserError
from ...common.masking import mask, one_line
from ...common.setting_types import Duration, Section
from ...recovery.service import Recovery
from ...recovery.settings import Remedy
from .auth import Guard

_MAX_BODY = 4096


class ControlRequest(Section):
    engine: str | None = None
    duration: Duration = Field(1800.0, alias="for")
    reason: str = ""


class RemedyRequest(Section):
    engine: str | None = None
    remedy: Literal["bypass_cache", "cap_concurrency", "flush_cache"]
    duration: Duration | None = Field(None, alias="for")
    limit: int | None = Field(None, ge=1, le=1_000_000)
    undo: bool = False


_Options = TypeVar("_Options", bound=Section)


def _described(shape: type[Section]) -> dict[str, Any]:
    """The body is read by hand, to limit its size, so FastAPI cannot know its schema."""
    return {"requestBody": {"content": {"application/json": {"schema": shape.model_json_schema()}}}}


async def _read(request: Request, shape: type[_Options]) -> _Options:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > _MAX_BODY:
            raise HTTPException(413, f"the body is longer than {_MAX_BODY} bytes")
    try:
        given = shape.model_validate_json(body) if body.strip() else None
        return given or shape.model_validate(dict(request.query_params))
    except ValidationError as failure:
        error = failure.errors()[0]
        where = ".".join(map(str, error["loc"])) or "the body"
        raise HTTPException(400, f"{where}: {error['msg'].removeprefix('Value error, ')}") from None


def _select_engines(recovery: Recovery, name: str | None, *, only_one: bool = False) -> list[str]:
    known = list(recovery.engines)
    if name is not None and name not in known:
        raise HTTPException(404, f"no engine has that name; there are {', '.join(known)}")
    if name is None and only_one and len(known) > 1:
        raise HTTPException(400, f"name one engine of {', '.join(known)}")
    return known if name is None else [name]


async def _refuse_on_a_worker(recovery: Recovery) -> None:
    if not recovery.engines:
        raise HTTPException(409, "this is a worker; give the command to the head, on node 0")


def router(recovery: Recovery, guard: Guard) -> APIRouter:
    routes = APIRouter()

    select_engines = partial(_select_engines, recovery)

    checks = [Depends(guard.change), Depends(partial(_refuse_on_a_worker, recovery))]

    async def apply(action: str, name: str, options: ControlRequest) -> None:
        if action == "pause":
            await recovery.pause(name, options.duration, one_line(mask(options.reason), 200))
        elif action == "resume":
            await recovery.resume(name)
        elif action == "restart":
            recovery.restart(name)
        else:
            recovery.drain(name, action == "drain")

    async def control(request: Request) -> dict[str, Any]:
        action, options = request.url.path.rpartition("/")[2], await _read(request, ControlRequest)
        names = select_engines(options.engine, only_one=action in ("restart", "drain"))
        try:
            for name in names:
                await apply(action, name, options)
        except UserError as error:
            raise HTTPException(400 if action == "pause" else 409, str(error)) from None
        return {"engines": [{"name": name, **recovery.status(name)} for name in names]}

    body = _described(ControlRequest)
    for action in ("pause", "resume", "restart", "drain", "undrain"):
        routes.post(f"/api/{action}", name=action, dependencies=checks, openapi_extra=body)(control)

    @routes.post("/api/remedy", dependencies=checks, openapi_extra=_described(RemedyRequest))
    async def remedy(request: Request) -> dict[str, Any]:
        options = await _read(request, RemedyRequest)
        [name], chosen = select_engines(options.engine, only_one=True), Remedy(options.remedy)
        try:
            if options.undo:
                summary = recovery.undo_remedy(name, chosen)
            else:
                summary = await recovery.remedy(name, chosen, options.duration, options.limit)
        except UserError as error:
            raise HTTPException(409, str(error)) from None
        return {"summary": summary, "engines": [{"name": name, **recovery.status(name)}]}

    @routes.get("/livez/engine")
    @routes.get("/livez/engine/{name}")
    async def liveness(name: str | None = None) -> JSONResponse:
        # Every engine is asked, because its restarter counts the probes that it fails.
        answers = [recovery.answer_liveness_probe(each) for each in select_engines(name)]
        live = all(answers)
        return JSONResponse({"live": live}, 200 if live else 503)

    return routes
