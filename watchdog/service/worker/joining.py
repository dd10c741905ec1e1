"""Makes a worker known to the head, at the address that both read from the engine's command."""

import asyncio
import socket

import msgspec
import structlog

from ...checks.health.probes.worker_messages import JOIN_ROUTE, WorkerJoins
from ...common.http import HttpError, request
from ...common.tls import TlsSettings
from ...engine.node import Node
from .agent import Worker

log = structlog.get_logger()

_INTERVAL, _TIME_LIMIT = 0.5, 3.0
_NO_ORDERS = "the head has been told of this worker, and has not reached it"


class Membership:
    def __init__(self, worker: Worker, node: Node, token: str, tls: TlsSettings) -> None:
        self._worker, self._node, self._token, self._tls = worker, node, token, tls
        self.last_caller = ""
        """What that caller did, if it does not fit this host's TLS."""
        self._problem = "the head has not been asked yet"

    def status(self) -> dict[str, object]:
        node, report = self._node, self._worker.report()
        summary = f"This is node {node.rank} of {node.nodes}, whose head is at {node.head.host}."
        if not self._worker.is_joined:
            summary += f" It has not joined: {self._problem}."
            summary += f" The last caller here {self.last_caller}." if self.last_caller else ""
        if trouble := report.problem or (report.ended and f"the engine {report.ended}"):
            summary += f" Here {trouble}."
        return {
            "node_rank": node.rank,
            "joined": self._worker.is_joined,
            "ready": self._worker.is_joined and not trouble,
            "summary": summary,
            "processes": msgspec.to_builtins(report.processes),
        }

    async def run(self) -> None:
        logged = None
        while True:
            problem = "" if self._worker.is_joined else await self._announce()
            self._problem = problem or self._problem
            if problem not in (logged, _NO_ORDERS):
                head, logged = str(self._node.head), problem
                if problem:
                    log.warning("not joined to the head", head=head, problem=problem)
                else:
                    log.info("joined the head", head=head)
            await asyncio.sleep(_INTERVAL)

    async def _announce(self) -> str:
        node, instance = self._node, self._worker.state.instance
        joins = WorkerJoins(
            node.rank, socket.gethostname(), node.own_port, node.rendezvous, instance
        )
        url, body = f"http://{node.head}{JOIN_ROUTE}", msgspec.to_builtins(joins)
        try:
            reply = await request(
                "POST", url, body, timeout=_TIME_LIMIT, token=self._token, tls=self._tls
            )
        except HttpError as error:
            return f"the head does not answer on port {node.head.port} ({error})"
        if reply.status == 401:
            return "the head has another token"
        detail = str(reply.document.get("detail", f"HTTP {reply.status}"))[:200]
        return _NO_ORDERS if reply.ok else f"the head refuses it ({detail})"
