"""Bounds the objects that a client's JSON may become. Three bytes of `{},` take 72 once decoded."""

from msgspec import Raw

from ..common.slices import pause_point

MAX_VALUES = 1 << 18
"""Objects, arrays and keys in what is decoded at once. That takes about 25 MB and 30 ms."""
_ITEMS_FOR_ONE = 4
"""Plain items are cheaper, so a prompt of a million token ids fits."""
_PIECE = 256 << 10


def is_dense(data: bytes | Raw, *, keys_only: bool = False) -> bool:
    """Whether decoding it takes too much. `keys_only` is for a decoder that leaves values raw."""
    return len(data) > 2 * MAX_VALUES and count_values(data, keys_only=keys_only) > MAX_VALUES


def count_values(data: bytes | Raw, *, keys_only: bool = False) -> int:
    """At least the number of its values, and exact where that decides whether it is dense."""
    view = memoryview(data)
    most = 0
    for start in range(0, len(view), _PIECE):
        pause_point()
        most += _count(bytes(view[start : start + _PIECE]), keys_only)
        if most > MAX_VALUES:
            return _count_outside_strings(view, keys_only)
    return most


def _count_outside_strings(view: memoryview, keys_only: bool) -> int:
    values, in_string, escape = 0, 0, b""
    for start in range(0, len(view), _PIECE):
        pause_point()
        piece = (escape + view[start : start + _PIECE]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.replace(b'\\"', b"").split(b'"')
        values += _count(b"".join(parts[in_string::2]), keys_only)
        in_string ^= (len(parts) - 1) & 1
        if values > MAX_VALUES:
            break
    return values


def _count(piece: bytes, keys_only: bool) -> int:
    keys = piece.count(b":")
    if keys_only:
        return keys
    return keys + piece.count(b"{") + piece.count(b"[") + piece.count(b",") // _ITEMS_FOR_ONE
