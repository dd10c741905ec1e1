"""The head's side of an engine on several hosts: which workers there are, and what they report."""

import asyncio
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from urllib.parse import urlencode

import msgspec

from ....common.address import Address
from ....common.http import ConnectionFailure, HttpError, request
from ....common.tls import TlsSettings
from ....engine.layout import Layout, ranks_among
from ....engine.processes import ProcessStatus
from ..facts import RemoteHost
from ..settings import EngineHealthSettings
from .worker_messages import NODE_ROUTE, OUTLIVED_AFTER, NodeOrder, NodeReport, WorkerJoins

_TIME_LIMIT, _ORDER_LIMIT = 8.0, 2.0
_MAX_REPLY = 8 << 20
_SILENT = "does not answer"
_REFUSALS = {
    401: "refuses the token",
    404: "is of an older release, or is no worker",
    409: "belongs to another engine",
}
_Reading = TypeVar("_Reading")


class SeenProcess(NamedTuple):
    host: str
    pid: int
    status: ProcessStatus
    ended_at: float | None


class WorkersState(msgspec.Struct, frozen=True):
    """What the head's next process goes on from."""

    launch: str = ""
    joined: dict[str, WorkerJoins] = {}


@dataclass(slots=True)
class _Known:
    heard_at: float
    joined: WorkerJoins | None = None
    """None for one that the settings name."""
    report: NodeReport | None = None
    problem: str = _SILENT
    fails: bool = False

    @property
    def has_left(self) -> bool:
        return bool(self.report and self.report.leaving)


class Workers:
    """It outlives a launch. Each worker is known by its URL."""

    def __init__(
        self, own: EngineHealthSettings, patience: Callable[[], float], clock: Callable[[], float]
    ) -> None:
        self.own_host = socket.gethostname()
        self.joining = 0
        """How many workers must join by themselves, as under `run --take-port`."""
        self.tls = TlsSettings()
        self.last_caller = ""
        """What the last caller on the port for joining did, if it does not fit this host's TLS."""
        self._token = own.worker_token.get_secret_value() if own.worker_token else None
        self._patience, self._now = patience, clock
        self._known = {url.rstrip("/"): _Known(clock()) for url in own.workers}
        self._launch, self._layout = "", Layout()
        self._has_served = False
        self._gone: dict[str, SeenProcess] = {}
        """The ranks of the present launch whose worker has been replaced."""
        self._gone_at = 0.0

    def __len__(self) -> int:
        return len(self._known)

    def join(self, address: str, worker: WorkerJoins) -> None:
        """Raises ValueError if the engine has no such node, or another worker for it."""
        if not 0 < worker.node_rank <= self.joining:
            raise ValueError(f"this engine has {self.joining + 1} nodes")
        url = f"http://{Address(address, worker.port)}"
        if url in self._known and self._known[url].joined == worker:
            return  # That it reaches the head does not show that the head reaches it.
        for other, known in list(self._known.items()):
            if known.joined and known.joined.node_rank == worker.node_rank:
                self._displace(other, known, is_same_host=other == url)
        self._known[url] = _Known(self._now(), worker)

    def _displace(self, url: str, old: _Known, *, is_same_host: bool) -> None:
        """A worker's ranks end with it, and new ones cannot join a launch that has served."""
        report = self._report(old)
        answers = self._now() - old.heard_at < self._patience() and not old.has_left
        if answers and not is_same_host and (report or not self._has_served):
            raise ValueError(f"that node has a worker already, on {self.name_of(url)}")
        if report and self._has_served:
            for name, each in self._processes_of(old, report).items():
                ended_at = each.ended_at or old.heard_at
                self._gone[name] = each._replace(status=ProcessStatus.DEAD, ended_at=ended_at)
            self._gone_at = self._now()
        del self._known[url]

    def order_new_launch(self) -> None:
        """Have each worker end its ranks, as soon as it can be reached, and start new ones."""
        self._launch = uuid.uuid4().hex
        self._has_served, self._gone = False, {}

    def state(self) -> WorkersState:
        joined = {url: known.joined for url, known in self._known.items() if known.joined}
        return WorkersState(self._launch, joined)

    def resume(self, state: WorkersState) -> None:
        self._launch = state.launch
        self._known |= {url: _Known(self._now(), each) for url, each in state.joined.items()}

    async def poll(self, layout: Layout, order: NodeOrder) -> None:
        """The launch and each worker's rendezvous are filled in here."""
        self._layout, self._has_served, launch = layout, order.has_served, self._launch
        if order.serving and self._now() - self._gone_at > OUTLIVED_AFTER:
            self._gone = {}

        async def send(url: str, known: _Known) -> None:
            own = msgspec.structs.replace(order, launch=launch, rendezvous=self._rendezvous(url))
            await self._hear(url, known, msgspec.to_builtins(own))

        await asyncio.gather(*(send(url, known) for url, known in self._known.items()))

    async def look(self, layout: Layout) -> None:
        """Ask each worker once, and order nothing."""
        self._layout = layout
        await asyncio.gather(*(self._hear(url, known, None) for url, known in self._known.items()))

    async def _hear(self, url: str, known: _Known, order: object) -> None:
        began = self._now()
        report, problem = await self._call(url + NODE_ROUTE, order, NodeReport, _ORDER_LIMIT)
        known.fails, known.problem = not report, problem
        if report and not (report.leaving and known.has_left):
            known.report, known.heard_at = report, (began + self._now()) / 2

    async def ask(self, url: str, route: str, kind: type[_Reading]) -> _Reading | None:
        """`route` has a query, to which the engine is added."""
        route += f"&{urlencode({'rendezvous': self._rendezvous(url)})}"
        return (await self._call(url + route, None, kind, _TIME_LIMIT))[0]

    async def _call(
        self, url: str, body: object, kind: type[_Reading], limit: float
    ) -> tuple[_Reading | None, str]:
        """The answer, or else what is wrong with the worker."""
        method = "GET" if body is None else "POST"
        try:
            reply = await request(
                method, url, body, timeout=limit, token=self._token, tls=self.tls, limit=_MAX_REPLY
            )
            if reply.ok:
                return msgspec.json.decode(reply.body, type=kind), _SILENT
            return None, _REFUSALS.get(reply.status, _SILENT)
        except HttpError as error:
            is_there = error.failure in (ConnectionFailure.OWN, ConnectionFailure.DROPPED)
            return None, f"{_SILENT} ({error})" if is_there else _SILENT
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return None, _SILENT

    def answering(self) -> list[str]:
        """Those whose processes are known to be of the present launch."""
        return [
            url for url, known in self._known.items() if self._report(known) and not known.fails
        ]

    def name_of(self, url: str) -> str:
        known = self._known.get(url)
        said = known and (known.report or known.joined)
        return said.host if said else url.partition("://")[2]

    def processes(self) -> dict[str, SeenProcess]:
        """From a worker that has fallen silent only deaths still hold."""
        seen = {
            name: each
            for known in self._known.values()
            if (report := self._report(known))
            for name, each in self._processes_of(known, report).items()
            if each.status is ProcessStatus.DEAD or not known.fails
        }
        return seen | self._gone

    def _processes_of(self, known: _Known, report: NodeReport) -> dict[str, SeenProcess]:
        seen = {}
        for each in report.processes:
            status = ProcessStatus.DEAD if report.leaving else each.status
            ended_at = known.heard_at - (each.dead_for or 0)
            is_dead = status is ProcessStatus.DEAD
            seen[each.name] = SeenProcess(
                report.host, each.pid, status, ended_at if is_dead else None
            )
        return seen

    def _rendezvous(self, url: str) -> str:
        known = self._known.get(url)
        return ((known and known.joined) or self._layout.node).rendezvous

    def hosts(self, now: float) -> tuple[RemoteHost, ...]:
        hosts = [self._host(url, known, now) for url, known in self._known.items()]
        joined = {known.joined.node_rank for known in self._known.values() if known.joined}
        for rank in sorted(set(range(1, self.joining + 1)) - joined):
            missing = f"The worker of node {rank} has not joined."
            missing += f" The last caller here {self.last_caller}." if self.last_caller else ""
            hosts.append(RemoteHost(f"node {rank}", missing, blocks=missing))
        unwatched = range(len(hosts) + 1, self._layout.node.nodes)
        missing = f"No worker is set up for {len(unwatched)} of its hosts."
        return (*hosts, *(RemoteHost("another host", missing) for _ in unwatched))

    def _report(self, known: _Known) -> NodeReport | None:
        """Its last report, unless that is of an earlier launch or has ranks that cannot be ours."""
        if (report := known.report) is None or self._launch not in ("", report.launch):
            return None
        ranks = ranks_among([each.name for each in report.processes])
        fits = len(set(ranks)) == len(ranks) <= (self._layout.ranks or len(ranks))
        return report if fits or known.joined else None

    def _host(self, url: str, known: _Known, now: float) -> RemoteHost:
        name, last, silent_for = self.name_of(url), known.report, now - known.heard_at
        if known.has_left or (known.fails and (silent_for >= self._patience() or not last)):
            ranks = ranks_among([each.name for each in last.processes] if last else [])
            has = f", which has {', '.join(ranks[:8])}," if ranks else ""
            problem = "was told to stop" if known.has_left else known.problem
            missing = f"The worker on {name}{has} {problem}."
            if known.joined:
                return RemoteHost(name, missing, silent_for, blocks=missing)
            return RemoteHost(name, missing)
        if last and last.problem:
            return RemoteHost(name, blocks=f"On {name}, {last.problem}.")
        report = self._report(known) or NodeReport(name, None)
        stopped = [each.name for each in report.processes if each.status is ProcessStatus.STOPPED]
        blocks = f"{', '.join(stopped[:8])} on {name} is stopped." if stopped else ""
        return RemoteHost(name, blocks=blocks, ended=report.ended)
