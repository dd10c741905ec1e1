"""Finds the shape of a frame that carries a piece of text, in any of the formats.

Nearly every frame of a stream differs from the one before only in its text, and in values that
say nothing about the turn: ids, times, token counts and logprobs. A shape is a pattern that
matches just those frames, so that they can be read without being decoded.
"""

import re
from functools import lru_cache

from .decoding import OBJECT, encode

MAX_EXAMPLE = 8192
"""A longer frame is not looked at, although a shape that is known may still match it."""
_MAX_SHAPES = 256
_FRAME = re.compile(rb'((?:event: [\w.]+\n)?data: ?)(\{"\w+":( ?).*\})\n\n')
_TEXT_FIELDS = (
    "content", "reasoning_content", "reasoning", "arguments", "delta", "text", "thinking",
    "partial_json",
)  # fmt: skip
_PLAIN = r'[^"\\\x00-\x1f]*+'
_TEXT = rf'"(?P<text>{_PLAIN}(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{{4}}){_PLAIN})*+)"'


class _NoShape(ValueError):
    """The frame says something that its successors would not repeat, such as a tool's name."""


def shape_of(frame: bytes) -> re.Pattern[bytes] | None:
    """None unless the frame holds one piece of text, reasoning or arguments, and nothing else new.

    The group `text` is the piece, still JSON-escaped. The group `logprobs`, if there is one,
    matches anything, so the caller has to check that it is a single JSON value.
    """
    parts = _FRAME.fullmatch(frame) if len(frame) <= MAX_EXAMPLE else None
    if parts is None:
        return None
    try:
        body = _pattern(OBJECT.decode(parts[2]), "", parts[3].decode(), depth=0)
    except (ValueError, RecursionError):
        return None
    if body.count("(?P<text>") != 1 or body.count("(?P<logprobs>") > 1:
        return None
    shape = _compiled(re.escape(parts[1]) + body.encode() + b"\n\n")
    return shape if shape.fullmatch(frame) else None


def _pattern(value: object, name: str, space: str, depth: int) -> str:
    """Matches the values that can stand in the place of `value`, which is in the field `name`."""
    match value:
        case dict() | list() if name == "logprobs" and value:
            return "(?P<logprobs>.+)"
        case dict() if name not in ("arguments", "input") and all(map(str.isidentifier, value)):
            fields = (f'"{k}":{space}{_pattern(v, k, space, depth + 1)}' for k, v in value.items())
            return rf"\{{{f',{space}'.join(fields)}\}}"
        case [dict() as only]:
            return rf"\[{_pattern(only, name, space, depth)}\]"
        case list() if all(type(token_id) is int for token_id in value):
            return r"\[[\d, ]*+\]"
        case str() if value and name in _TEXT_FIELDS:
            return _TEXT
        case str() if not value or name in ("type", "role"):
            return re.escape(encode(value).decode())
        case str() if depth == 1:
            return '"[^"]++"'
        case None | bool():
            return encode(value).decode()
        case int() if name.endswith("index"):
            return str(value)
        case int() | float():
            return r"[-+.\deE]++"
    raise _NoShape


@lru_cache(maxsize=_MAX_SHAPES)
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    """Streams share a shape, since compiling it takes a millisecond."""
    return re.compile(pattern)
