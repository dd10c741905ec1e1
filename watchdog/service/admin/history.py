"""The routes that show incidents, bad rates and captures."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from ...common.errors import Unavailable, UserError
from ...forensics.compare.queries import check_question
from ...incidents.ledger import MAX_RECENT, Ledger
from ...store.reader import Selection, Store
from . import store_views
from .auth import Guard
from .compare_subprocess import Comparer

MAX_CAPTURES = 100
_BUCKETS = 60


def router(ledger: Ledger, state_dir: Path, guard: Guard) -> APIRouter:
    routes = APIRouter(prefix="/api")
    comparer, from_store = Comparer(state_dir), partial(_from_store, state_dir)

    routes.include_router(_exposure_routes(state_dir, guard))

    # Recent incidents are read from memory, on the event loop, so that a failed disk hides none.

    @routes.get("/incidents")
    async def incidents(limit: Annotated[int, Query(ge=1, le=MAX_RECENT)] = 100) -> JSONResponse:
        return JSONResponse({"incidents": msgspec.to_builtins(ledger.recent()[:limit])})

    @routes.get("/incidents/{incident_id}")
    async def incident(incident_id: str) -> JSONResponse:
        if (found := ledger.get(incident_id)) is None:
            return await run_in_threadpool(
                from_store, lambda s: store_views.incident(s, incident_id)
            )
        return JSONResponse(msgspec.to_builtins(found))

    # The other routes read the store, which blocks, so they run in FastAPI's thread pool.

    @routes.get("/rates")
    def rates(
        engine: str, span: Annotated[float, Query(ge=60, le=31 * 86400)] = 3600
    ) -> JSONResponse:
        now, step = time.time(), span / _BUCKETS

        def ask(store: Store) -> dict[str, Any]:
            counts = store.series(step, Selection(engine, now - span))
            points = [{"at": c.key, "bad": c.bad, "total": c.total} for c in counts]
            return {"since": now - span, "until": now, "step": step, "points": points}

        return from_store(ask)

    @routes.get("/incidents/{incident_id}/evidence")
    def evidence(incident_id: str) -> JSONResponse:
        return from_store(lambda store: store_views.evidence(store, incident_id, ledger))

    @routes.get("/epochs")
    def epochs(engine: str) -> JSONResponse:
        return from_store(lambda store: store_views.epochs(store, engine))

    @routes.get("/compare")
    def compared(
        engine: str | None = None,
        by: str = "epoch",
        epoch: int | None = None,
        before: int | None = None,
        after: int | None = None,
    ) -> JSONResponse:
        try:
            check_question(by, before, after, epoch)
        except UserError as error:
            raise HTTPException(400, str(error).replace("--", "")) from None
        return _computed(lambda: comparer.ask(engine, by, epoch=epoch, before=before, after=after))

    @routes.get("/reports/{identifier}", dependencies=[Depends(guard.private)])
    def report(identifier: str) -> JSONResponse:
        return _computed(lambda: comparer.report(identifier))

    @routes.get("/captures")
    def captures(
        engine: str | None = None,
        verdict: str | None = None,
        cause: str | None = None,
        since: float | None = None,
        until: float | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_CAPTURES)] = MAX_CAPTURES,
        reference: str | None = None,
    ) -> JSONResponse:
        if reference is not None:
            return from_store(lambda store: store_views.captures_for(store, reference))
        where = Selection(engine, since, until, verdict, cause)
        return from_store(lambda store: store_views.captures(store, where, limit))

    @routes.get("/captures/{capture_id}", dependencies=[Depends(guard.private)])
    def capture(capture_id: str) -> JSONResponse:
        return from_store(lambda store: store_views.capture(store, capture_id))

    return routes


def _exposure_routes(state_dir: Path, guard: Guard) -> APIRouter:
    routes, from_store = APIRouter(), partial(_from_store, state_dir)

    @routes.get("/incidents/{incident_id}/affected")
    def affected(incident_id: str) -> JSONResponse:
        return from_store(lambda store: store_views.affected(store, incident_id))

    @routes.get("/incidents/{incident_id}/responses", dependencies=[Depends(guard.private)])
    def responses(incident_id: str, client: str) -> JSONResponse:
        return from_store(lambda store: store_views.exposed_responses(store, incident_id, client))

    return routes


def _from_store(state_dir: Path, question: Callable[[Store], object]) -> JSONResponse:
    try:
        with Store.open(state_dir) as store:
            return JSONResponse(msgspec.to_builtins(question(store)))
    except UserError as error:
        raise HTTPException(404, str(error)) from None


def _computed(question: Callable[[], dict[str, Any]]) -> JSONResponse:
    try:
        return JSONResponse(question())
    except UserError as error:
        raise HTTPException(404, str(error)) from None
    except Unavailable as error:
        raise HTTPException(503, str(error)) from None
