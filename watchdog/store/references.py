"""The ids by which a client knows a response, and the digests under which they are indexed."""

import hashlib
import re
from collections.abc import Collection

from ..common.masking import mask, one_line

MAX_REFERENCE = 200

_ID = re.compile(r"\w[\w.:=/+-]{0,127}", re.ASCII)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")


def tidy(reference: str) -> str:
    return one_line(reference, MAX_REFERENCE)


def for_row(reference: str | None, secrets: Collection[str]) -> str | None:
    """A client may put anything in an id, and rows outlive all captured text."""
    if reference and _ID.fullmatch(reference) and mask(reference, secrets) == reference:
        return reference
    return None


def trace_id(traceparent: str) -> str | None:
    """The trace id in a W3C `traceparent`, if that is well formed."""
    found = _TRACEPARENT.fullmatch(tidy(traceparent).lower())
    return found[1] if found else None


def digest(reference: str) -> bytes:
    """Hash an id, since clients choose it and the database must hold no client's text.

    An id may be pasted in any case, and a whole `traceparent` stands for its trace id.
    """
    text = trace_id(reference) or tidy(reference).lower()
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
