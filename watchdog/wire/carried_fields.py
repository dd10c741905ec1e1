"""Carries a continuation's token ids past SGLang's router.

The router drops them from a chat request, but passes `chat_template_kwargs` on whatever it holds.
So the relay before the router moves them there, and a relay behind it moves them back. On a pair
both servers need such a relay. A server without one ignores them, and the continuation is refused.
"""

from contextlib import suppress

from .decoding import Unreadable, encode, fields_of

_DROPPED = ("input_ids", "return_prompt_token_ids")
_KEPT, _PARCEL = "chat_template_kwargs", "watchdog_carried"


def pack(body: bytes) -> bytes:
    if any(f'"{name}"'.encode() in body for name in _DROPPED):
        with suppress(Unreadable):
            fields = fields_of(body)
            parcel = {name: fields.pop(name) for name in _DROPPED if name in fields}
            if parcel and "messages" in fields:
                given = bytes(fields.get(_KEPT, b"null"))
                kept = {} if given == b"null" else fields_of(given)
                return encode({**fields, _KEPT: {**kept, _PARCEL: parcel}})
    return body


def unpack(body: bytes) -> bytes:
    if f'"{_PARCEL}"'.encode() in body:
        with suppress(Unreadable, KeyError):
            fields = fields_of(body)
            kept = fields_of(bytes(fields.pop(_KEPT)))
            parcel = fields_of(bytes(kept.pop(_PARCEL)))
            carried = {name: parcel[name] for name in _DROPPED if name in parcel}
            return encode({**fields, **carried, **({_KEPT: kept} if kept else {})})
    return body
