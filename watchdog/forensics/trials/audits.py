"""Audits responses without a running watchdog, for `audit`, `replay` and `bisect`."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from time import monotonic

from ...checks.cache.audit import Audit, AuditOutcome
from ...checks.cache.auditor import Auditor
from ...checks.cache.request import send_probe, tokenize
from ...checks.cache.scores import Noise
from ...checks.cache.scoring_server import find_scoring_server
from ...checks.cache.turns import RealTurn
from ...common.errors import UserError
from ...engine.client import EngineClient, Identity
from ...engine.roles import Role
from ..identity import identify


class TrialAuditor:
    """For one engine, or one router. It learns the noise from the sound responses that it sees."""

    def __init__(self, url: str, connect: Callable[[str], EngineClient]) -> None:
        self._client, self._connect = connect(url), connect
        self._router: EngineClient | None = None
        self._auditor: asyncio.Task[Auditor] | None = None

    async def audit(self, turn: RealTurn) -> Audit:
        """One that could not be made has no reads, and says why."""
        self._auditor = self._auditor or asyncio.create_task(self._prepare())
        try:
            auditor = await asyncio.shield(self._auditor)
            found = await auditor.audit(replace(turn, router=self._router), learns=True)
        except UserError as error:
            return Audit(AuditOutcome.UNKNOWN, str(error))
        assert found
        return found

    async def _prepare(self) -> Auditor:
        found = await identify(self._client, Role.REGULAR)
        if isinstance(found, Identity) and found.role is Role.ROUTER:
            self._router = self._client
        server = await find_scoring_server(self._client, self._router, self._connect)
        send, ids = (
            partial(send_probe, server.client, server.identity),
            partial(tokenize, server.client),
        )
        await ids({"prompt": "ping"})
        return Auditor(send, ids, server, Noise(), monotonic, Random())
