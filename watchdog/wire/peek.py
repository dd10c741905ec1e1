"""The few fields of a request that the relay needs before it sends it on."""

import re
from typing import NamedTuple

from msgspec import Raw, Struct
from msgspec.json import Decoder

from .decoding import ANY, Unreadable, decode

_NULL = Raw(b"null")
_OBJECT_START = re.compile(rb"\{")
_SHORT = 256


class Peek(NamedTuple):
    stream: bool
    has_tools: bool
    dp_rank: int | None
    has_bootstrap_room: bool
    needs_state: bool = False
    """It refers to something that only the engine which it is sent to has stored."""
    may_be_stored: bool = True
    """It does not forbid the engine to keep its response. Only the Responses API has this."""


class _Peeked(Struct, gc=False):
    """Every value stays raw, since a client can make any of them as large as it likes."""

    stream: Raw = _NULL
    tools: Raw = _NULL
    routed_dp_rank: Raw = _NULL
    data_parallel_rank: Raw = _NULL
    bootstrap_room: Raw = _NULL
    previous_response_id: Raw = _NULL
    conversation: Raw = _NULL
    background: Raw = _NULL
    session_params: Raw = _NULL
    store: Raw = Raw(b"true")


_PEEKED = Decoder(_Peeked)


def peek(body: bytes) -> Peek:
    """It never raises."""
    try:
        seen = decode(_PEEKED, body)
        state = seen.previous_response_id, seen.conversation, seen.background, seen.session_params
        return Peek(
            bool(_value(seen.stream)),
            _OBJECT_START.search(seen.tools) is not None,
            pinned_rank(_value(seen.routed_dp_rank), _value(seen.data_parallel_rank)),
            _value(seen.bootstrap_room) is not None,
            any(map(_value, state)),
            bool(_value(seen.store)),
        )
    except Unreadable:
        return Peek(False, False, None, b"bootstrap_room" in body)


def pinned_rank(routed: object, data_parallel: object) -> int | None:
    rank = data_parallel if routed is None else routed
    return rank if type(rank) is int and 0 <= rank < 1 << 16 else None


def _value(raw: Raw) -> object:
    """Of a long value it only matters that it is there."""
    return None if raw is _NULL else raw if len(raw) > _SHORT else decode(ANY, raw)
