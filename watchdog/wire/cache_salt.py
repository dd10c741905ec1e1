"""Makes a request bypass the prefix cache, also through a router.

SGLang's router drops `cache_salt` from most requests, but passes on every header whose name begins
with `x-request-id-`. So a salt of the watchdog's own travels in both the body and a header, and a
relay between the router and the engine puts it back into the body.
"""

import re
import secrets
from typing import NamedTuple

from msgspec import MsgspecError, Raw
from msgspec.json import Decoder

from .decoding import encode, fields_of
from .density import is_dense
from .routes import ApiFormat

SALT_HEADER = b"x-request-id-watchdog-salt"

# A header is obeyed only in this form, so it cannot name a salt that a client has chosen.
_OWN_SALT = re.compile(rb"watchdog-[0-9a-f]{32}")
_SALTED_BODY = re.compile(rb'\{"cache_salt":"(%b)"' % _OWN_SALT.pattern)
_FIELDS = Decoder(dict[str, Raw])
_BATCH = Decoder(list[Raw])
_BEFORE_FIRST_KEY = re.compile(rb'(?:\xef\xbb\xbf)?[ \t\r\n]{0,256}\{[ \t\r\n]{0,256}(?=")')
MAX_PARSED = 4 << 20
"""The largest body that is parsed to find its own salt, since that holds up the event loop."""
MAX_BATCH = 1024
LOST_IN_ROUTER = frozenset(api for api in ApiFormat if api.spec.router_drops_salt)


class Outgoing(NamedTuple):
    body: bytes
    salt: bytes | None = None
    """If set, the value to send in `SALT_HEADER`, in place of any that the request came with."""


def new_salt() -> str:
    return f"watchdog-{secrets.token_hex(16)}"


def with_fresh_salt(body: bytes) -> bytes:
    """The request under a salt that no other request shares. Raises `Unreadable`."""
    others = {name: value for name, value in fields_of(body).items() if name != "cache_salt"}
    return encode({"cache_salt": new_salt(), **others})  # First, where `own_salt` looks for it.


def under_salt(body: bytes, api: ApiFormat, salt: str) -> bytes | None:
    """A client's request under a salt from `new_salt`, or None if it cannot take one."""
    return _salted(body, api.spec.salt_fields, salt, replace=True)


def own_salt(body: bytes) -> bytes | None:
    """The salt that `with_fresh_salt` gave this request. Only the first bytes are read."""
    found = _SALTED_BODY.match(body)
    return found[1] if found else None


def outgoing(body: bytes, header: bytes | None) -> Outgoing:
    """What a relay sends for a generation request that came with this `SALT_HEADER`, if any.

    It is the same before a router and behind one. A request without a salt of the watchdog's own
    stays as it is, and a salt in the body is never replaced. It never raises.
    """
    if salt := own_salt(body):
        return Outgoing(body, salt)
    if header is None or not _OWN_SALT.fullmatch(header := header.strip()):
        return Outgoing(body)
    return Outgoing(_salted(body, ("cache_salt",), header.decode(), replace=False) or body)


def _salted(body: bytes, names: tuple[str, ...], salt: str, *, replace: bool) -> bytes | None:
    """The body with the salt in these fields, which come first. No other value changes."""
    if not (opening := _BEFORE_FIRST_KEY.match(body)):
        return None
    if not any(f'"{name}"'.encode() in body for name in names):
        added = encode(dict.fromkeys(names, salt))[:-1]
        return b"".join((added, b",", memoryview(body)[opening.end() :]))
    if len(body) > MAX_PARSED or is_dense(body):
        return None
    try:
        fields = _FIELDS.decode(b"{" + body[opening.end() :])
        own = {name: bytes(fields.pop(name, b"null")) for name in names}
        if not replace and any(value != b"null" for value in own.values()):
            return None
        return encode({name: _in_place_of(own[name], salt) for name in names} | fields)
    except (MsgspecError, ValueError, RecursionError):
        return None


def _in_place_of(own: bytes, salt: str) -> str | list[str]:
    """A batch has a salt for each prompt, and one salt for all would let them share a prefix."""
    if not own.startswith(b"["):
        return salt
    if (size := len(_BATCH.decode(own))) > MAX_BATCH:
        raise ValueError("the batch has too many salts")
    return [f"{salt}-{place}" for place in range(size)]
