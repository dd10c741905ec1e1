"""Tells an error answer that stands for a lost engine from one that is about the request."""

from enum import Enum, auto

from ..http.upstream_connection import UpstreamFailure

_NO_ENGINE = (502, 503)
_ROUTER_LOST_ITS_WORKER = b'"call_upstream_'
"""SGLang's router says this with status 500 when it cannot reach a regular engine."""
_NOT_SET_UP_ALIKE = (401, 403, 404, 429)


class Upstream(Enum):
    ENGINE = auto()
    ROUTER = auto()
    FALLBACK = auto()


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
