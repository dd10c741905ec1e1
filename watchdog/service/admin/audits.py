"""The routes that reach the turns which are held in memory for audits."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Response

from ...checks.cache.prober import Prober
from ...checks.cache.turns import RealTurn
from ...common.errors import Unavailable, UserError
from ...common.masking import mask_bytes
from ...incidents.service import IncidentService
from ...store.reader import Store
from .auth import Guard

TIME_LIMIT = 600.0


def router(probers: Mapping[str, Prober], incidents: IncidentService, guard: Guard) -> APIRouter:
    routes = APIRouter(prefix="/api")

    def turns() -> Iterator[tuple[Prober, RealTurn]]:
        return ((prober, turn) for prober in probers.values() for turn in prober.audits.turns)

    def rows_of(reference: str) -> set[tuple[str, float]]:
        with suppress(UserError), Store.open(incidents.ledger.state_dir) as store:
            return {(row.engine, row.at) for row in store.responses_for(reference)}
        return set()

    @routes.post("/audit", dependencies=[Depends(guard.change)])
    async def audit(reference: Annotated[str, Query(alias="id")]) -> dict[str, Any]:
        await incidents.store_rows()
        rows = await asyncio.to_thread(rows_of, reference)
        for prober, turn in turns():
            if (turn.engine, turn.at) in rows:
                try:
                    return (await asyncio.wait_for(prober.audit(turn), TIME_LIMIT)).to_json()
                except (Unavailable, TimeoutError) as error:
                    raise HTTPException(503, str(error) or "the engine did not answer") from None
        raise HTTPException(404, "that turn is no longer in memory")

    @routes.get("/incidents/{incident_id}/request", dependencies=[Depends(guard.private)])
    async def wrong_request(incident_id: str) -> Response:
        """The latest request of that engine whose response an audit showed to be wrong."""
        found = incidents.ledger.get(incident_id) if incidents.keeps_text else None
        for turn in probers[found.engine].audits.turns if found and found.engine in probers else ():
            if turn.audit and turn.audit.outcome.is_wrong:
                keys = incidents.secrets_with(turn.client_key)
                body = await asyncio.to_thread(mask_bytes, turn.request, keys)
                wrapped = b'{"path":"%b","request":%b}' % (turn.api.path.encode(), body)
                headers = {"Cache-Control": "no-store"}
                return Response(wrapped, media_type="application/json", headers=headers)
        raise HTTPException(404, "no request of that incident is in memory")

    return routes
