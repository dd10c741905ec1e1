"""What the relay tells others about a request that makes an engine fail. It holds no prompt."""

from msgspec import Struct

REFUSE_FOR = 3600.0


class RequestLabel(Struct, frozen=True):
    fingerprint: str
    path: str
    size: int
    request_id: str
    """The client's `X-Request-Id`, or ""."""


class Culprit(Struct, frozen=True):
    request: RequestLabel
    refused_until: float
    """A reading of `time.monotonic`."""
