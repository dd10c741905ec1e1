"""Sends a generation request to an engine, and judges the answer as the relay would."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ...checks.cache.audit import Audit
from ...checks.cache.turns import RealTurn
from ...common.http import HttpClient, HttpError
from ...engine.client import Answer, EngineClient, Identity
from ...engine.roles import Role
from ...inspection.judge.judgement import Judgement
from ...inspection.judge.observer import Judge
from ...inspection.served_model import ServedModel
from ...inspection.settings import InspectionSettings
from ...wire.cache_salt import SALT_HEADER, own_salt, with_fresh_salt
from ...wire.decoding import encode
from ...wire.marks import REPLAY_HEADER, Proofs
from ...wire.routes import api_for
from .audits import TrialAuditor

SET_KEY = "set SGLANG_WATCHDOG_API_KEY"


@dataclass(frozen=True, slots=True)
class EngineAccess:
    """What it takes to send requests to an engine, and to judge its answers."""

    api_key: str | None = field(default=None, repr=False)
    timeout: float = 300.0
    inspection: InspectionSettings = field(default_factory=InspectionSettings)
    proofs: Proofs = field(default_factory=Proofs, repr=False)


class Sent(NamedTuple):
    judgement: Judgement | None = None
    problem: str = ""
    """Why there is no verdict. It never quotes the engine's response."""
    unanswered: bool = False
    """The engine itself said nothing, not even a refusal."""
    audit: Audit | None = None
    wrong: bool = False
    """It looks clean, and its audit found a fault of the engine's."""

    @property
    def bad(self) -> bool:
        return self.wrong or bool(self.judgement and self.judgement.bad)


class Sender:
    def __init__(self, access: EngineAccess) -> None:
        self.access = access
        self._judges: dict[str, asyncio.Task[Judge]] = {}
        self._clients: dict[str, EngineClient] = {}
        self._auditors: dict[str, TrialAuditor] = {}
        # If the requests pass through a relay, it neither counts them in a spike nor repairs them.
        self._http = HttpClient({REPLAY_HEADER.decode(): access.proofs.value.decode()})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()
        for client in self._clients.values():
            await client.close()

    def client(self, upstream: str) -> EngineClient:
        """For the calls that are not judged. It is closed with the sender."""
        if upstream not in self._clients:
            self._clients[upstream] = EngineClient(upstream, self.access.api_key)
            self._clients[upstream].proof = self.access.proofs.value.decode()
        return self._clients[upstream]

    def auditor(self, upstream: str) -> TrialAuditor:
        if upstream not in self._auditors:
            self._auditors[upstream] = TrialAuditor(upstream, self.client)
        return self._auditors[upstream]

    async def send(
        self,
        upstream: str,
        path: str,
        request: dict[str, Any],
        *,
        salted: bool = False,
        audited: bool = False,
        timeout: float = math.inf,
    ) -> Sent:
        """A `salted` request asks to bypass the prefix cache. Its usage says whether it did."""
        api, url, body = api_for("POST", path), upstream + path, encode(request)
        assert api is not None
        if upstream not in self._judges:
            self._judges[upstream] = asyncio.create_task(self._judge_for(upstream))
        judge, headers = await asyncio.shield(self._judges[upstream]), {}
        if salted:
            body = with_fresh_salt(body)
            headers[SALT_HEADER.decode()] = (own_salt(body) or b"").decode()
        timeout = min(timeout, self.access.timeout)
        try:
            async with self._http.stream(
                "POST", url, body, timeout=timeout, token=self.access.api_key, headers=headers
            ) as response:
                if response.status != 200:
                    answer = Answer(response.status)
                    hint = f"; {SET_KEY}" if answer.key_refused else ""
                    return Sent(None, f"HTTP {answer.status}{hint}", answer.from_proxy)
                observer = judge.observer(api, body, response.content_type)
                async for data in response.content.iter_any():
                    observer.feed(data)
        except HttpError as error:
            return Sent(problem=str(error), unanswered=True)
        judgement = observer.finish(complete=True)
        if not judgement.verdict:
            return Sent(problem=str(judgement.skipped).replace("_", " "))
        if judgement.bad or not audited:
            return Sent(judgement)
        # A router drops this salt from the body, and a relay behind it puts it back.
        salt = headers.get(SALT_HEADER.decode()) if api.spec.router_drops_salt else None
        turn = RealTurn(api, body, judgement, salt, judgement.request.dp_rank)
        found = await self.auditor(upstream).audit(turn)
        # An audit reads the cache itself, which says nothing of a request that bypassed it.
        misread = not salted and any(read.wrong for read in found.reads)
        return Sent(judgement, audit=found, wrong=found.outcome.is_wrong or misread)

    async def _judge_for(self, upstream: str) -> Judge:
        """The engine is asked once which model it serves, since that decides what is markup."""
        found = await self.client(upstream).identify(Role.REGULAR)
        model = ServedModel.of([found.model_facts] if isinstance(found, Identity) else [])
        return Judge(self.access.inspection, lambda _: model)
