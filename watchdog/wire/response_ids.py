"""Reads the id of a response, in any of the five formats, from the beginning of its body."""

from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from ..common.traffic import Opening
from .compression import Inflater, is_plain
from .decoding import Unreadable, decode

MAX_IDS = 8
"""A batch at `/generate` has an id for each prompt."""


class _Named(Struct, gc=False):
    id: Any = None


class _Envelope(_Named, gc=False):
    """The first event of a Messages or Responses stream nests its id, and so does `/generate`."""

    message: _Named | None = None
    response: _Named | None = None
    meta_info: _Named | None = None


_ENVELOPES: "Decoder[_Envelope | list[_Envelope]]" = Decoder(_Envelope | list[_Envelope])


def response_ids(opening: Opening) -> list[str]:
    """It is empty if the body has no id, or cannot be read."""
    body = _inflated(opening)
    documents = [body]
    if opening.is_stream:
        documents = [line[5:] for line in body.splitlines() if line.startswith(b"data:")]
    for document in documents:
        with suppress(Unreadable):
            if found := _ids_in(decode(_ENVELOPES, document)):
                return found
    return []


def _ids_in(read: _Envelope | list[_Envelope]) -> list[str]:
    envelopes = read[:MAX_IDS] if isinstance(read, list) else [read]
    ids = [(each.message or each.response or each.meta_info or each).id for each in envelopes]
    return [each for each in ids if isinstance(each, str)]


def _inflated(opening: Opening) -> bytes:
    body = b"".join(opening.pieces)
    encoding = opening.headers.get(b"content-encoding", b"").strip().lower().decode("latin-1")
    if is_plain(encoding):
        return body
    plain = bytearray()
    with suppress(Unreadable):
        for piece in Inflater(encoding).feed(body):
            plain += piece
            if len(plain) > Opening.MAX_WHOLE:
                break
    return bytes(plain)
