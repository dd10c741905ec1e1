"""Turns what health, recovery and the relay report into incidents and stored records."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import structlog
from prometheus_client import CollectorRegistry

from ..checks.cache.prober import Prober
from ..checks.health.assessment import Assessment
from ..checks.pace.detector import Detector
from ..checks.rates.settings import SpikeSettings
from ..common.culprits import Culprit, RequestLabel
from ..common.errors import UserError
from ..common.masking import mask, mask_value, one_line
from ..common.metrics import Families
from ..common.traffic import RequestMeta
from ..engine.roles import SERVER_ROLES, Role
from ..engine.topology import Topology
from ..inspection.judge.judgement import Judgement
from ..paging.page import Page
from ..paging.settings import PagingSettings
from ..recovery.interfaces import RecoveryEvent
from ..store import clients, database
from ..store.epochs import LaunchRecord
from ..store.reader import Store
from ..store.recorder import Recorder
from ..store.records import Incident, ResponseRow
from ..store.settings import CaptureSettings
from ..store.writer import StoreWriter
from ..wire.cache_use import CacheReporting, CacheUse
from .captures import capture_of, client_name, row_of
from .condition import ConditionSource
from .corruptions import CorruptionSource
from .culprits import name_culprit
from .degradations import DegradationSource
from .diagnosis import Splitter
from .joining import Joining
from .ledger import MAX_RECENT, Ledger
from .outages import OutageTracker
from .remedies import REMEDY_EVENTS, note_recovery
from .responses import RecentResponses
from .spikes import DiagnosisSources, SpikeSource

JUDGE_INTERVAL = 0.5
MAX_EVIDENCE = 8
_MAX_REQUEST_ID = 100
_REPAIRS = "Repair mode fixes what it can."
_OBSERVES = "Responses pass unchanged; --mode repair would fix many."

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class IncidentOptions:
    spikes: SpikeSettings
    paging: PagingSettings
    captures: CaptureSettings
    secrets: tuple[str, ...]
    repairs: bool


class IncidentService:
    def __init__(
        self,
        state_dir: Path,
        upstreams: Mapping[str, str],
        options: IncidentOptions,
        registry: CollectorRegistry,
        topology: Topology,
        splitter: Splitter,
    ) -> None:
        self._state_dir = state_dir
        self._upstreams = dict(upstreams)
        """Those of this watchdog's engines, and one for each role that a router's engines have."""
        self._topology = topology
        self._behind = topology.routers
        """The engines behind each router, as the store was last told."""
        self._options = options
        self._splitter, self._one_split = splitter, asyncio.Lock()
        make = Families(registry)
        self._writer = StoreWriter(state_dir, make, self._store_again)
        self._recorder = Recorder(state_dir, options.captures, self._writer, make)
        self.held_requests = self._recorder.held
        self._client_key = clients.new_key()
        """It is replaced by the stored one, unless the disk fails."""
        self.ledger = Ledger(
            state_dir, upstreams, options.paging, self._writer, registry, self._mask
        )
        bad_share = make.gauge(
            "spike_window_bad_ratio",
            "The share of responses in the spike window that are bad by the engine's fault, for "
            "all requests and for those with tools.",
            "engine",
            "requests",
        )
        self._outages = {name: OutageTracker(name, self.ledger) for name in upstreams}
        self.joining = Joining(self.ledger, topology)
        self._probes: dict[str, Prober] = {}
        self._flags: dict[str, Mapping[str, Any]] = {}
        self._cache_reporting = {name: CacheReporting() for name in upstreams}
        self._responses = {
            name: RecentResponses(name, options.spikes, bad_share) for name in upstreams
        }
        sources = DiagnosisSources(self._split, self._probes, self._flags_serving)
        self._spikes = {
            name: SpikeSource(name, responses.detector, self.ledger, self.joining, sources)
            for name, responses in self._responses.items()
        }
        self._sources: list[ConditionSource[Any]] = []
        """All but the spikes."""
        self.reconfigure(options)
        self._watch_engines()

    def watch_probes(self, engine: str, probes: Prober) -> None:
        """Call it for each engine before `start`."""
        self._probes[engine] = probes
        self._sources.append(CorruptionSource(engine, probes, self.joining))

    def watch_pace(self, engine: str, detector: Detector) -> None:
        """Call it for each engine before `start`."""
        self._sources.append(DegradationSource(engine, detector, self.joining))

    def reconfigure(self, options: IncidentOptions) -> None:
        self._options, self._recorder.settings = options, options.captures
        self.ledger.pager.reconfigure(options.paging)
        for name, spikes in self._spikes.items():
            spikes.action = _REPAIRS if options.repairs else _OBSERVES
            self._responses[name].reconfigure(options.spikes)

    async def start(self) -> None:
        """Load the incidents and undelivered pages that the previous process left."""
        self._writer.keep("created", lambda _: None)  # A worker has no engine's record to write.
        await self._writer.flush(5.0)
        with contextlib.suppress(OSError):
            self._client_key = await asyncio.to_thread(
                clients.stored_key, self._state_dir, self._client_key
            )
        try:
            incidents, outbox = await asyncio.to_thread(self._load)
        except database.NewerStoreError:
            raise
        except (UserError, msgspec.MsgspecError) as error:
            log.error("earlier incidents cannot be read", problem=str(error))
            return
        self.ledger.resume(incidents, outbox)
        for incident in self.ledger.unresolved():
            if incident.engine not in self._spikes:
                self.ledger.resolve(incident, f"Engine {incident.engine} is no longer watched.")
        for source in (*self._sources, *self._spikes.values()):
            self.ledger.hand_over(source)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for work in (self._writer.run(), self._recorder.run(), self.ledger.pager.run()):
                group.create_task(work)
            while True:
                await asyncio.sleep(JUDGE_INTERVAL)
                # The store is told only once every role is known, or each would begin an epoch.
                if self._topology.confirmed and self._topology.routers != self._behind:
                    self._behind = self._topology.routers
                    self._watch_engines()
                for source in self._sources:
                    self.ledger.reconcile(source)
                # Spikes come last, so that a corruption found at the same time leads the page.
                for name, spikes in self._spikes.items():
                    spikes.judge(group)
                    self.ledger.reconcile(spikes)
                    self._responses[name].show_bad_share()

    async def finish(self) -> None:
        """Call it while `run` still runs, so that the last pages go out."""
        self.ledger.announce_all()
        await self.ledger.pager.drain(2.0)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._recorder.flush(), 3.0)

    async def flush(self) -> None:
        """Store what waits, for the watchdog that takes over. Call it once `run` has ended."""
        await self._writer.flush(5.0)

    async def close(self) -> None:
        await self._writer.close(3.0)

    def on_assessment(self, engine: str, assessment: Assessment) -> None:
        if incident := self._outages[engine].on_assessment(assessment):
            self._keep_evidence(incident, 0, assessment)

    def on_recovery(self, event: RecoveryEvent) -> None:
        if event.kind not in REMEDY_EVENTS:
            outages = self._outages[event.engine]
            was_out = bool(outages.incidents)
            outages.on_recovery(event)
            if was_out or outages.incidents:
                return  # It concerns the outage, and not a spike that is also open.
        note_recovery(self.ledger, self.joining, event)

    def on_engine_start(self, engine: str, version: str | None, arguments: dict[str, Any]) -> None:
        self._flags[engine] = arguments
        for name in self.joining.served_by(engine):
            self._cache_reporting[name] = CacheReporting()
        self._recorder.add_launch(
            engine, LaunchRecord(time.time(), version, mask_value(arguments, self._options.secrets))
        )

    def on_member_start(
        self, router: str, role: Role, version: str | None, arguments: dict[str, Any]
    ) -> None:
        """Engines come and go under ever new names, so a router's epoch has one for each role."""
        if role in self._outages or self._flags.get(role) == arguments:
            return
        self._upstreams[role] = url = self._upstreams[router]
        self._recorder.watch(role, url)
        self.on_engine_start(role, version, arguments)
        self._cache_reporting[router] = CacheReporting()

    def on_response(
        self,
        engine: str,
        judgement: Judgement,
        request: bytes,
        meta: RequestMeta,
        load: Callable[[], dict[str, Any]],
    ) -> tuple[ResponseRow, CacheUse] | None:
        """Returns its row and whether it used the cache, or None if it does not count."""
        if judgement.verdict is None or meta.replayed:
            return None
        name = client_name(judgement, meta, self._options.captures.client_header)
        client = clients.client_hash(self._client_key, name)
        secrets = self.secrets_with(meta.client_key)
        row = row_of(engine, judgement, meta, time.time(), client, secrets)
        has_flag = all(flags.get("enable_cache_report") for flags in self._flags_serving(engine))
        use = self._cache_reporting[engine].read(meta.api, judgement.usage, has_flag=has_flag)
        if use is not CacheUse.HIT:
            row = row._replace(cached_tokens=0 if use is CacheUse.MISS else None)
        self._responses[engine].add(judgement, row.dp_rank)
        self._recorder.add_row(row)
        if row.cause:
            make = partial(
                capture_of,
                row,
                judgement,
                request,
                meta,
                load(),
                secrets,
                keep_text=self.keeps_text,
            )
            held = sum(len(piece) for each in meta.openings if each for piece in each.pieces)
            self._recorder.add_capture(len(request) + held, make, request, secrets)
        return row, use

    def secrets_with(self, client_key: bytes) -> tuple[str, ...]:
        """What is masked in a client's text. `client_key` is the value of its header."""
        return (*self._options.secrets, client_key.decode("latin-1").strip().rpartition(" ")[2])

    def on_audit(self, engine: str, at: float, outcome: str) -> None:
        self._recorder.add_audit(engine, at, outcome)

    def on_culprit(self, engine: str, culprit: Culprit) -> None:
        request = self.masked(culprit.request)
        log.error("request quarantined", engine=engine, **msgspec.structs.asdict(request))
        name_culprit(self.ledger, self.joining.serving(engine), engine, request)

    def masked(self, request: RequestLabel) -> RequestLabel:
        request_id = one_line(self._mask(request.request_id), _MAX_REQUEST_ID)
        path = one_line(self._mask(request.path), _MAX_REQUEST_ID)
        return msgspec.structs.replace(request, request_id=request_id, path=path)

    @property
    def keeps_text(self) -> bool:
        return self._options.captures.keep_text

    @property
    def stored_key(self) -> bytes:
        """A secret that only those know who can read the state directory."""
        return self._client_key

    async def save_evidence(
        self, engine: str, collect: Callable[[], Awaitable[Assessment]]
    ) -> None:
        if incident := self._outages[engine].incident:
            found = await collect()
            saved = sum(event.kind == "evidence" for event in incident.timeline)
            self._keep_evidence(incident, min(saved + 1, MAX_EVIDENCE), found)
            self.ledger.note(incident, "evidence", "Saved the evidence.")
            await self._writer.flush(5.0)

    async def store_rows(self) -> None:
        """For a reader that must see the latest responses."""
        await asyncio.shield(self._recorder.flush())

    def spiking(self, engine: str) -> bool:
        return self._spikes[engine].detector.firing

    def status(self) -> dict[str, Any]:
        return {
            "store": {"healthy": self._writer.problem is None, "problem": self._writer.problem},
            "receivers": self.ledger.pager.status(),
            "open_incidents": len(self.ledger.unresolved()),
        }

    def quality(self, engine: str) -> dict[str, Any]:
        return self._responses[engine].status()

    async def _split(self, engine: str, since: float) -> Mapping[str, Any]:
        async with self._one_split:  # Spikes on many engines must not take all the threads.
            await self.store_rows()
            return await asyncio.to_thread(self._splitter, engine, since)

    def _flags_serving(self, engine: str) -> tuple[Mapping[str, Any], ...]:
        """The engine's flags, or for a router those of each engine behind it."""
        names = self._topology.behind(engine) or (engine,)
        if self._topology.discovers(engine):
            names = tuple(role for role in SERVER_ROLES if role in self._flags) or names
        return tuple(self._flags.get(name, {}) for name in names)

    def _keep_evidence(self, incident: Incident, slot: int, assessment: Assessment) -> None:
        details = mask_value(assessment.as_json(), self._options.secrets)
        lines = details["evidence"].pop("log", [])
        self._recorder.add_evidence(incident.id, slot, details, lines)

    def _mask(self, text: str) -> str:
        return mask(text, self._options.secrets)

    def _store_again(self) -> None:
        self.ledger.store_again()
        self._watch_engines()

    def _watch_engines(self) -> None:
        for name in sorted(self._upstreams, key=lambda name: name in self._behind):
            behind = self._behind.get(name, ())
            if self._topology.discovers(name):
                behind = tuple(role for role in SERVER_ROLES if role not in self._outages)
            self._recorder.watch(name, self._upstreams[name], behind)

    def _load(self) -> tuple[list[Incident], list[tuple[str, Page]]]:
        with Store.open(self._state_dir) as store:
            for responses in self._responses.values():
                responses.load(store)
            found = [*store.incidents(MAX_RECENT), *store.incidents(only_open=True)]
            joined = {each.joined for each in found if each.joined and each.resolved_at is None}
            found += filter(None, map(store.incident, joined))
            return list({incident.id: incident for incident in found}.values()), store.outbox(Page)
