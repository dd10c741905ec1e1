"""Shortens a request to what judging its response needs, when there is no room for all of it.

Of the prompt, that is the markup which the model may echo. The text around each tag or call is
kept. A call in the prompt that reaches into what was left out is taken for a possible echo.
"""

from collections.abc import Collection
from typing import Any

from ...common.slices import pause_point
from ...wire.decoding import OBJECT, Unreadable, decode, encode
from ...wire.request import PROMPT_FIELDS, ApiRequest, judged_fields
from ...wire.routes import ApiFormat
from ..markup.echoes import LEFT_OUT, names_a_call
from ..markup.scanner import has_markup

_SHORT = 256
_LONG_PIECE, _PIECE = 16 << 10, 1 << 10
_OVERLAP = 256
"""More than any tag with a name in it, which may lie across two pieces."""


def abridged(api: ApiFormat, body: bytes, markers: tuple[str, ...]) -> bytes | None:
    """None if the request cannot be read."""
    try:
        readable = encode(judged_fields(body))
        names = list(ApiRequest(api, readable).schemas)
        request = decode(OBJECT, readable)
        del readable
        for name in request.keys() & PROMPT_FIELDS:
            request[name] = _abridge(request[name], names, markers)
        return encode(request)
    except (Unreadable, RecursionError):
        return None


def _abridge(value: Any, names: Collection[str], markers: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        return {k: v if k == "tools" else _abridge(v, names, markers) for k, v in value.items()}
    if isinstance(value, list):
        pause_point()
        return [_abridge(each, names, markers) for each in value]
    if not isinstance(value, str) or len(value) <= _SHORT:
        return value

    def may_be_echoed(start: int, size: int) -> bool:
        pause_point()
        text = value[max(start - _OVERLAP, 0) : start + size]
        return has_markup(text, markers) or names_a_call(text, names)

    kept = {
        near
        for long in range(0, len(value), _LONG_PIECE)
        if may_be_echoed(long, _LONG_PIECE)
        for start in range(long, min(long + _LONG_PIECE, len(value)), _PIECE)
        if may_be_echoed(start, _PIECE)
        for near in range(start - _PIECE, start + 3 * _PIECE, _PIECE)
    }
    return "".join(
        value[start : start + _PIECE] if start in kept else LEFT_OUT
        for start in range(0, len(value), _PIECE)
        if start == 0 or start in kept or start - _PIECE in kept
    )
