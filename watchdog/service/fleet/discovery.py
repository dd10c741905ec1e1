"""The router's side: reads its list of engines, and asks each one's own watchdog."""

import asyncio
import os
import random
from collections.abc import Callable
from contextlib import aclosing, suppress
from time import monotonic
from typing import Any

import msgspec
import structlog

from ...checks.health.assessment import OUT_STATES, State
from ...common.address import is_loopback
from ...common.aio import sleep_or_wake
from ...common.http import ConnectionFailure, HttpClient, HttpError, read_reply
from ...common.logs import describe_fault
from ...engine.client import EngineClient
from ...engine.command import address_of
from ...engine.roles import Role
from ...engine.router_workers import WORKERS_ROUTE, listed_workers, speaks_http
from ...wire.marks import Proofs
from . import messages
from .messages import EngineReport, MemberReply, RouterQuestion
from .roster import NOT_ASKED, PATIENCE, Behind, Member, Roster

log = structlog.get_logger()

_LIST_EVERY, _ASK_AGAIN = 2.0, 30.0
_CALM, _IN_DOUBT = 1.0, 0.2
"""The seconds between two questions to one engine, unless the rates below need more."""
_CALM_RATE, _MOST_RATE = 100, 400
"""Questions a second, to all engines together."""
_WORST_FIRST = (*OUT_STATES, State.SUSPECT, None, State.BUSY, State.HEALTHY)
_OTHER_TOKEN = "has a watchdog with another admin_token"
_OTHER_RELEASE = "has a watchdog of a release that this one cannot read"
_REFUSALS = {messages.BAD_SIGNATURE: _OTHER_TOKEN, messages.UNREADABLE: _OTHER_RELEASE}


class Discovery:
    def __init__(
        self,
        router: EngineClient,
        proofs: Proofs,
        own_report: Callable[[], EngineReport],
        on_change: Callable[[], None],
        canary_passed_at: Callable[[], float],
    ) -> None:
        self._router, self._proofs = router, proofs
        self._own_report, self._on_change = own_report, on_change
        self._canary_passed_at = canary_passed_at
        self._roster = Roster()
        self.behind = Behind()
        self._own: EngineReport
        self._changed = asyncio.Event()
        self._following: dict[Member, tuple[asyncio.Task[None], asyncio.Event]] = {}

    def state(self) -> bytes:
        return msgspec.msgpack.encode(self._roster.to_carry())

    def resume(self, state: bytes) -> None:
        with suppress(msgspec.MsgspecError):
            members = msgspec.msgpack.decode(state, type=list[Member])
            self._roster.members = {each.url: each for each in members}
            self.behind = self._roster.behind(monotonic())

    def status(self) -> list[dict[str, Any]]:
        """The worst come first. `state` is None for an engine whose watchdog is not read."""
        known = {each.name: each.assessment for each in self.behind.engines}
        rows = [
            {
                "name": each.name,
                "role": each.role,
                "url": each.url,
                "state": found and found.state,
                "reason": found.summary if found else f"It {each.problem}.",
                "incidents": sorted(kind for kind, _ in each.report.open_incidents)
                if each.report
                else [],
            }
            for each in self._roster.members.values()
            for found in [known.get(each.name)]
        ]
        return sorted(
            rows,
            key=lambda row: (_WORST_FIRST.index(row["state"]), not row["incidents"], row["name"]),
        )

    @property
    def unwatched(self) -> int:
        """Before engines that all run without a watchdog, none is missed."""
        members = self._roster.members.values()
        has_any = any(each.report or each.problem in _REFUSALS.values() for each in members)
        return len(self.behind.unwatched) if has_any else 0

    def notes(self) -> list[str]:
        """A role that the router lacks, and each reason why engines are not watched."""
        names: dict[str, list[str]] = {}
        known = {each.name for each in self.behind.engines}
        for each in self.behind.unwatched:
            if each.name not in known and each.problem != NOT_ASKED:
                names.setdefault(each.problem, []).append(each.name)
        missing = [f"It lists no {role} engine." for role in filter(None, [self._roster.missing])]
        return missing + [
            f"No request is held for {_some(found)} behind it, which {problem}."
            for problem, found in names.items()
        ]

    async def run(self) -> None:
        self._own = self._own_report()
        async with aclosing(HttpClient()) as http, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_listing())
            self._changed.set()
            while True:
                await sleep_or_wake(self._changed, _CALM)
                for member in self._following.keys() - self._roster.members.values():
                    self._following.pop(member)[0].cancel()
                for member in self._roster.members.values() - self._following.keys():
                    wake = asyncio.Event()
                    task = tasks.create_task(self._follow(member, http, wake))
                    self._following[member] = task, wake
                self._refresh()
                await asyncio.sleep(len(self._following) / _MOST_RATE / 10)

    def _refresh(self) -> None:
        before, self.behind = self.behind, self._roster.behind(monotonic())
        self._on_change()
        self._own = self._own_report()
        for role, peers in self.behind.peers.items():
            if list(map(_urgent, peers)) != list(map(_urgent, before.peers.get(role, ()))):
                for member, (_, wake) in self._following.items():
                    if member.role is role and member.report:
                        wake.set()

    async def _keep_listing(self) -> None:
        while True:
            answer = await self._router.call(WORKERS_ROUTE)
            if (listed := listed_workers(answer.document)) is not None:
                before = set(self._roster.members)
                self._roster.take_list(listed, self._canary_passed_at(), monotonic())
                if before != self._roster.members.keys():
                    self._changed.set()
            has_no_list = listed is None and not (answer.failure or answer.from_proxy)
            await asyncio.sleep(_ASK_AGAIN if has_no_list else _LIST_EVERY)

    async def _follow(self, member: Member, http: HttpClient, wake: asyncio.Event) -> None:
        ticket = None
        while True:
            before, problem, had_ticket = member.report, member.problem, ticket
            try:
                ticket = await self._ask(member, http, ticket)
            except Exception as error:  # One odd engine must not stop the others.
                log.error("an engine's report failed", url=member.url, fault=describe_fault(error))
                member.report, member.problem = None, _OTHER_RELEASE
            if _urgent(before) != _urgent(member.report) or problem != member.problem:
                self._changed.set()
            if problem != member.problem:
                say = log.warning if member.problem else log.info
                say(f"an engine behind the router {member.problem or 'is watched'}", at=member.name)
            is_introduced = ticket and (not had_ticket or ticket[0] != had_ticket[0])
            await sleep_or_wake(wake, 0 if is_introduced else self._pause(member))

    def _pause(self, member: Member) -> float:
        """It varies a little, or all questions would come due together and delay tokens."""
        if (report := member.report) is None:
            pause = _LIST_EVERY if member.failing_since else _ASK_AGAIN
        elif report.in_service and report.assessment.works and not member.failing_since:
            pause = self._calm_pause
        else:
            pause = max(_IN_DOUBT, len(self._following) / _MOST_RATE)
        return pause * random.uniform(0.8, 1.0)

    @property
    def _calm_pause(self) -> float:
        return max(_CALM, len(self._following) / _CALM_RATE)

    async def _ask(
        self, member: Member, http: HttpClient, ticket: tuple[bytes, float] | None
    ) -> tuple[bytes, float] | None:
        """Notes in `member` what came of it, and returns the ticket for the next question."""
        if problem := self._why_not_ask(member.url):
            member.problem = problem
            return None
        known, began = member.report and member.report.description, monotonic()
        question = RouterQuestion(
            nonce=os.urandom(16),
            ticket=ticket,
            described=known.served_at if known else None,
            now=began,
            valid_for=2 * (self._calm_pause + PATIENCE),
            router=self._own,
            peers=self.behind.peers.get(member.role, ()),
        )
        url, body = member.url + messages.REPORT_ROUTE, messages.seal(question, self._proofs)
        try:
            async with http.stream("POST", url, body, timeout=PATIENCE) as response:
                status, data = await read_reply(response, messages.MAX_MESSAGE)
        except HttpError as error:
            if error.failure is not ConnectionFailure.OWN or not member.report:
                refuses = error.failure is ConnectionFailure.REFUSED
                member.note_failure(str(error), monotonic(), refuses=refuses)
            return ticket
        if status >= 500 and member.report:
            member.note_failure(f"HTTP {status}", monotonic(), refuses=True)
            return ticket
        reply = self._read(status, data, question)
        if isinstance(reply, str):
            member.report, member.problem, member.failing_since = None, reply, None
            return None
        self._roster.heard(member, reply.engine.shifted(began - reply.ticket[1]), began)
        return reply.ticket

    def _read(self, status: int, data: bytes, question: RouterQuestion) -> MemberReply | str:
        """The reply, or why there is none."""
        if status != 200:
            return _REFUSALS.get(status, "has no watchdog on that port")
        try:
            reply = messages.unseal(data, MemberReply, self._proofs)
        except ValueError as error:
            return _OTHER_TOKEN if isinstance(error, messages.BadSignature) else _OTHER_RELEASE
        if reply.engine.role is Role.ROUTER:
            return "is a router itself"
        return reply if reply.nonce == question.nonce else _OTHER_TOKEN

    def _why_not_ask(self, url: str) -> str | None:
        if not speaks_http(url):
            return "does not speak HTTP"
        if is_loopback(address_of(url)[0]) and not is_loopback(address_of(self._router.url)[0]):
            return "is on the router's own host, which may not be this one"
        return None


def _urgent(report: EngineReport | None) -> object:
    """What others must hear at once. Progress comes and goes with each request, and can wait."""
    if report is None:
        return None
    found, partner = report.assessment, report.partner
    acts = partner and (partner.acting, partner.paused)
    return found.state, found.at_fault, report.routed, acts


def _some(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
