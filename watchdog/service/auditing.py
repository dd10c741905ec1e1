"""Takes a relay's turns to the prober of the engine that had them, and acts on their audits."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import structlog

from ..checks.cache.audit import Audit
from ..checks.cache.prober import Prober
from ..checks.cache.reads import Read
from ..checks.cache.turns import RealTurn
from ..checks.health.monitor import Monitor
from ..common.traffic import RequestMeta
from ..engine.roles import Role
from ..incidents.service import IncidentService
from ..inspection.judge.judgement import Judgement
from ..relay.context import RelayContext
from ..store.records import ResponseRow
from ..wire.routes import ApiFormat
from .config.model import EngineConfig
from .fleet.link import FleetLink

log = structlog.get_logger()


class AuditedEngine(Protocol):
    name: str
    own: EngineConfig
    relay: RelayContext
    monitor: Monitor
    prober: Prober
    fleet: FleetLink

    @property
    def role(self) -> Role: ...
    @property
    def behind(self) -> Sequence["AuditedEngine"]: ...
    @property
    def routers(self) -> Sequence["AuditedEngine"]: ...


class Auditing:
    def __init__(
        self,
        engine: AuditedEngine,
        engines: Mapping[str, AuditedEngine],
        incidents: IncidentService,
    ) -> None:
        self.enabled = True
        self._engine, self._engines, self._incidents = engine, engines, incidents
        engine.prober.audits.on_audit = self._on_audit
        engine.prober.on_transfers = self._on_transfers

    def offer(self, row: ResponseRow, judgement: Judgement, body: bytes, meta: RequestMeta) -> None:
        """A continued turn is left out, since the engine that began it is gone."""
        engine, is_router = self._engine, self._engine.role is Role.ROUTER
        if not self.enabled or meta.continued or not (prober := self._prober(is_router=is_router)):
            return
        turn = RealTurn(
            ApiFormat(meta.api),
            b"" if meta.abridged else body,
            judgement,
            meta.salt.decode() if meta.salt else None,
            row.dp_rank,
            engine.monitor.client if is_router else None,
            meta.client_key,
            row.engine,
            row.at,
        )
        prober.audits.add(turn)

    def _prober(self, *, is_router: bool) -> Prober | None:
        """None if the engines behind a router see their turns themselves."""
        if not is_router:
            return self._engine.prober
        if self._engine.fleet.behind.audit_themselves:
            return None
        caching = [each for each in self._engine.behind if each.role is not Role.DECODE]
        if caching and all(each.own.listen and each.relay.inspects for each in caching):
            return None
        return (caching[0] if len(caching) == 1 else self._engine).prober

    def _on_audit(self, turn: RealTurn, audit: Audit) -> None:
        self._incidents.on_audit(turn.engine, turn.at, audit.outcome)
        relay = self._engines[turn.engine].relay
        if audit.outcome.is_wrong:
            log.warning(
                "a response was computed wrongly", engine=turn.engine, how=audit.outcome.value
            )
        is_spoilt = audit.outcome.is_wrong or any(read.spoilt for read in audit.reads)
        if is_spoilt and relay.repair:
            relay.backend.cache_bypass.renew(turn.request, turn.client_key, turn.salt)

    def _on_transfers(self, reads: list[Read]) -> None:
        for router in self._engine.routers:
            router.prober.note_transfers(reads)
