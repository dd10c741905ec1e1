"""The engine's side: answers the watchdogs before its routers, and keeps what they have said."""

import os
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from msgspec import structs

from ...recovery.interfaces import PartnerState
from ...wire.marks import Proofs
from . import messages
from .messages import EngineReport, MemberReply, RouterQuestion

_MAX_ROUTERS = 64
_BLAME_LASTS = 300.0
"""A peer that had failed is still taken to have, for this long after the last word of it. So the
loss of a router's watchdog does not restart an engine that only waits for that peer."""


class _Told(NamedTuple):
    until: float
    router: EngineReport
    peers: tuple[EngineReport, ...]


class Reporting:
    def __init__(
        self,
        proofs: Proofs,
        own_report: Callable[[], EngineReport],
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._proofs, self._own_report, self._now = proofs, own_report, clock
        self._process = os.urandom(16)
        self._told: dict[str, _Told] = {}
        """By the router's name, the latest last."""

    def answer(self, body: bytes) -> tuple[int, bytes]:
        try:
            question = messages.unseal(body, RouterQuestion, self._proofs)
        except messages.BadSignature:
            return messages.BAD_SIGNATURE, b""
        except ValueError:
            return messages.UNREADABLE, b""
        now = self._now()
        process, issued_at = question.ticket or (b"", now)
        if process == self._process and now - issued_at < question.valid_for:
            peers = tuple(each.shifted(now - question.now) for each in question.peers)
            self._told.pop(question.router.name, None)
            self._told[question.router.name] = _Told(
                now + question.valid_for, question.router, peers
            )
            if len(self._told) > _MAX_ROUTERS:
                del self._told[next(iter(self._told))]
        report = self._own_report()
        if report.description and report.description.served_at == question.described:
            report = structs.replace(report, description=None)
        reply = MemberReply(nonce=question.nonce, ticket=(self._process, now), engine=report)
        return 200, messages.seal(reply, self._proofs)

    @property
    def routers(self) -> list[EngineReport]:
        return [each.router for each in self._current()]

    @property
    def peers(self) -> list[EngineReport]:
        if current := self._current():
            return [peer for each in current for peer in each.peers]
        last = next(reversed(self._told.values()), None)
        if last is None or self._now() > last.until + _BLAME_LASTS:
            return []
        return [peer for peer in last.peers if peer.assessment.at_fault]

    @property
    def partner(self) -> PartnerState | None:
        """The other half of its pair, if every router knows of just these two."""
        found = [each.peers[0].partner if each.peers else None for each in self._current()]
        names = {each and each.name for each in found}
        return found[-1] if len(names) == 1 else None

    def _current(self) -> list[_Told]:
        now = self._now()
        return [each for each in self._told.values() if now < each.until]
