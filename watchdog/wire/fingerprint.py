"""Recognises the same request again, whichever client has written it."""

from hashlib import sha256

import msgspec

from ..common.slices import pause_point
from .decoding import Unreadable, decode_request

_ABOUT_THE_CALL = (
    "rid", "request_id", "user", "metadata", "safety_identifier", "stream", "stream_options",
    "cache_salt", "extra_key", "prompt_cache_key", "bootstrap_host", "bootstrap_port",
    "bootstrap_room", "routed_dp_rank", "data_parallel_rank",
)  # fmt: skip
"""These say who asks, and where and how the answer goes. They do not change what is computed."""
_PIECE = 1 << 20


def fingerprint(path: str, body: bytes) -> str:
    """Spacing, escapes and the order of keys make no difference, if the request can be read."""
    try:
        request = decode_request(body)
        pause_point()
        work = {n: v for n, v in request.items() if v is not None and n not in _ABOUT_THE_CALL}
        body = msgspec.json.encode(work, order="sorted")
    except (Unreadable, RecursionError):
        pass
    digest, view = sha256(path.encode()), memoryview(body)
    for start in range(0, len(view), _PIECE):
        pause_point()
        digest.update(view[start : start + _PIECE])
    return digest.hexdigest()[:16]
