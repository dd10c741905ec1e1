"""Chooses what follows an attempt that the engine did not answer to its end. No I/O."""

from enum import Enum, auto
from typing import NamedTuple

from ..client_response import ClientHas
from ..http.upstream_connection import UpstreamFailure

MAX_RESENDS = 2
"""How often a request that the engine may have read is sent again. It may be what kills it."""
MAX_REFUSALS = 4
"""How often a router's refusal is waited out while no outage is known."""
_NO_ENGINE = (502, 503)
_ROUTER_LOST_ITS_WORKER = b'"call_upstream_'
"""SGLang's router says this with status 500 when it cannot reach a regular engine."""
_NOT_SET_UP_ALIKE = (401, 403, 404, 429)


class Upstream(Enum):
    ENGINE = auto()
    ROUTER = auto()
    FALLBACK = auto()


class NextStep(Enum):
    RESEND = auto()
    """Send the request again at once, on a new connection."""
    HOLD = auto()
    """Wait at the gate until the engine is back, and then send the request again."""
    FAIL = auto()


class RequestState(NamedTuple):
    client_has: ClientHas
    body_kept: bool
    """False for a body that was streamed through, of which the relay has no copy."""
    repeatable: bool
    """Whether it is harmless for the engine to get the request twice."""
    resends: int = 0
    repair_retry: bool = False
    """The attempt was repair's retry. If that fails, the client gets the first answer."""
    gate_closed: bool = False
    may_hold: bool = False
    """Whether requests wait for an engine that has failed."""
    continuable: bool = False
    """The client has some of a stream's output, and the rest can be asked for."""
    refusals: int = 0
    """Those that came while no outage was known."""


def failure_in(
    status: int, body: bytes, upstream: Upstream, *, engine_out: bool
) -> UpstreamFailure | None:
    """The failure that an error answer stands for, or None if it is the answer to the request.

    `engine_out` is said of the request's own engine, also when the fallback has answered.
    """
    cause = f"answered with HTTP {status}"
    no_engine = status in _NO_ENGINE or (status == 500 and _ROUTER_LOST_ITS_WORKER in body)
    if upstream is Upstream.FALLBACK:
        # While the request's own engine serves, that engine is the one to refuse it.
        no_engine |= status in _NOT_SET_UP_ALIKE or not engine_out
        engine_out = True
    if no_engine and upstream is not Upstream.ENGINE:
        return UpstreamFailure(cause, delivered=False, refused=True)
    return UpstreamFailure(cause) if status >= 500 and engine_out else None


def after_failure(failure: UpstreamFailure, request: RequestState) -> NextStep:
    if request.repair_retry:
        return NextStep.RESEND if failure.stale else NextStep.FAIL
    if not (request.body_kept and (request.client_has.allows_resend or request.continuable)):
        return NextStep.FAIL
    never_read = failure.stale and not failure.delivered
    if not (request.repeatable or never_read):
        return NextStep.FAIL
    if failure.delivered and request.resends >= MAX_RESENDS:
        return NextStep.FAIL
    if failure.refused and request.refusals >= MAX_REFUSALS and not request.gate_closed:
        return NextStep.FAIL
    if failure.stale:
        return NextStep.HOLD if request.gate_closed else NextStep.RESEND
    return NextStep.HOLD if request.may_hold else NextStep.FAIL
