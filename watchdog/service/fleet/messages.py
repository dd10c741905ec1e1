"""What a router's watchdog and an engine's tell each other, on the port that the router uses.

Whoever can add a worker to the router chooses where these messages go. So no token is sent: each
message is signed, and names a ticket from the other side, so that an old one cannot be used again.
"""

import math
from dataclasses import replace
from typing import Any, Self, TypeVar

import msgspec
from msgspec import Struct, structs

from ...checks.cache.reads import Fault
from ...checks.health.assessment import Assessment
from ...checks.health.probe_window import ProbeWindow
from ...checks.health.routed_service import RoutedEngine
from ...checks.probe_target import ProbedServer
from ...common.culprits import RequestLabel
from ...engine.client import Identity
from ...engine.roles import Role
from ...recovery.interfaces import PartnerState
from ...wire.marks import Proofs

REPORT_ROUTE, READY_ROUTE = "/watchdog/report", "/watchdog/ready"
MAX_MESSAGE = 1 << 20
BAD_SIGNATURE, UNREADABLE = 403, 422


class Description(Struct, frozen=True):
    """What an engine says of itself. It is large, and is sent once for each launch."""

    served_at: float = 0.0
    """When the launch first served, by the wall clock of its host. That also tells it apart."""
    identity: Identity | None = None
    version: str | None = None
    arguments: dict[str, Any] | None = None


class EngineReport(Struct, frozen=True, kw_only=True):
    """An engine as other watchdogs see it. Its times are readings of the holder's own clock."""

    name: str
    assessment: Assessment
    routed: RoutedEngine
    description: Description | None = None
    has_relay: bool = True
    inspects: bool = False
    in_service: bool = False
    drained: bool = False
    open_since: float = -math.inf
    """Every request that it has arrived at or after this time."""
    probed: bool = False
    window: ProbeWindow = ProbeWindow(out=True)
    fault: Fault | None = None
    outage_is_paged: bool = False
    open_incidents: frozenset[tuple[str, str]] = frozenset()
    """The kind and the reason code of each."""
    partner: PartnerState | None = None
    culprits: tuple[RequestLabel, ...] = ()

    @property
    def role(self) -> Role:
        return self.assessment.role

    def as_probed(self) -> ProbedServer:
        known = self.description or Description()
        held, probed = not self.in_service, self.probed
        return ProbedServer(self.role, self.window, known.identity, known.arguments, held, probed)

    def shifted(self, seconds: float) -> Self:
        """For a host whose monotonic clock is this far ahead."""
        assessment, window, partner = self.assessment, self.window, self.partner
        return structs.replace(
            self,
            assessment=replace(assessment, answered_at=assessment.answered_at + seconds),
            open_since=self.open_since + seconds,
            window=window._replace(flushed_at=window.flushed_at + seconds),
            partner=partner and replace(partner, restarted_at=partner.restarted_at + seconds),
        )


def in_brief(assessment: Assessment) -> Assessment:
    """One rank in each state is enough to tell whether the engine partly serves."""
    ranks = {rank.state: rank for rank in assessment.ranks}
    return replace(assessment, ranks=tuple(ranks.values()), notes=(), evidence={})


class RouterQuestion(Struct, frozen=True, kw_only=True, tag=True):
    """From the router's watchdog."""

    nonce: bytes
    ticket: tuple[bytes, float] | None = None
    """That of the last answer. Without a recent one it is answered, but not believed."""
    described: float | None = None
    """The `served_at` of the description that it has."""
    now: float
    valid_for: float
    router: EngineReport
    peers: tuple[EngineReport, ...] = ()
    """For half of a pair, one engine of the other role in each state."""


class MemberReply(Struct, frozen=True, kw_only=True, tag=True):
    nonce: bytes
    ticket: tuple[bytes, float]
    """A random name of the answering process, and its clock."""
    engine: EngineReport


class BadSignature(ValueError):
    pass


_Message = TypeVar("_Message", RouterQuestion, MemberReply)


def seal(message: RouterQuestion | MemberReply, proofs: Proofs) -> bytes:
    body = msgspec.msgpack.encode(message)
    return proofs.sign(body) + b"\n" + body


def unseal(data: bytes, kind: type[_Message], proofs: Proofs) -> _Message:
    """Raises `BadSignature`, or another ValueError if it is of a release with other fields."""
    signatures, _, body = data.partition(b"\n")
    if not proofs.is_signed(body, signatures):
        raise BadSignature
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from None
