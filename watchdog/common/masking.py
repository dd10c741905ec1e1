"""Keeps API keys and other secrets out of what is stored and sent."""

from collections.abc import Collection, Iterator
from typing import TypeVar, cast

import regex

from .secret_patterns import SECRET_NAME, Span, find_secrets

# A shorter secret, such as the customary `EMPTY`, would match ordinary words.
MIN_SECRET_LENGTH = 6

_PIECE = 128 << 10
_CONTEXT = 16 << 10
"""How far a secret may reach beyond the piece in which it begins."""
_KEY_NAME = regex.compile(rf"{SECRET_NAME}$")
# Text may be JSON, or JSON inside JSON, so an escape has any number of backslashes.
_ESCAPE = regex.compile(rb'\\++(?:u([0-9a-fA-F]{4})|(["/bfnrt]))?')
_STANDS_FOR = {b'"': b"'", b"/": b"+", b"n": b"\n", b"r": b" ", b"t": b" "}
_QUOTE = regex.compile(r'((?<!\\)\\*+")')
_BETWEEN_STRINGS = regex.compile(r"[-+.\d\s,:{}\[\]Eaeflnrstu]*")
_IS_VALUE = regex.compile(r'(?<="\s*+[:,](?:\s|\\+[nrt])*+)')
_HIDDEN = regex.compile(r"(\s|\\++[nrt])|\\++.?|[^\s\\]++", regex.DOTALL | regex.ASCII)

_T = TypeVar("_T")


def mask(text: str, secrets: Collection[str] = ()) -> str:
    """Overwrite `secrets`, and likely keys, with `*`. Offsets stay valid, and so does JSON."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, "*" * len(secret))
    pieces, done = [], 0
    for start, end in sorted(_spans(text)):
        if end > (start := max(start, done)):
            pieces += [text[done:start], _blank(text, start, end)]
            done = end
    return "".join([*pieces, text[done:]]) if pieces else text


def mask_bytes(data: bytes, secrets: Collection[str] = ()) -> bytes:
    """`mask` for UTF-8, read as Latin-1: one emoji would make a `str` four times as large."""
    spelled = [secret.encode(errors="replace").decode("latin-1") for secret in secrets]
    return mask(data.decode("latin-1"), spelled).encode("latin-1")


def _spans(text: str) -> Iterator[Span]:
    """The text is searched in pieces, which bounds the memory and lets other threads run."""
    for at in range(0, len(text), _PIECE):
        first, last = _edge(text, at - _CONTEXT), _edge(text, at + _PIECE + _CONTEXT)
        plain = _ESCAPE.sub(_unescaped, text[first:last].encode("ascii", "replace"))
        for start, end in find_secrets(plain):
            if at <= first + start < at + _PIECE:
                yield _edge(text, first + start), _edge(text, first + end)


def _edge(text: str, at: int) -> int:
    """The first place from `at` on that is not inside an escape."""
    if not 0 < at < len(text):
        return max(0, min(at, len(text)))
    near = max(0, at - 5)
    escapes = _ESCAPE.finditer(text[near : at + 64].encode("ascii", "replace"))
    return next((near + e.end() for e in escapes if e.start() < at - near < e.end()), at)


def _unescaped(escape: regex.Match[bytes]) -> bytes:
    """Replace an escape by characters that the patterns treat alike, keeping its length."""
    size = len(escape[0])
    if escape[1] and (code := int(escape[1], 16)) < 128:
        return bytes([code]).rjust(size, b"\0")
    return _STANDS_FOR.get(escape[2], b"\0") * size


def _blank(text: str, start: int, end: int) -> str:
    """Overwrite a span with stars. Quotes, line breaks and JSON between two strings are kept."""
    parts = _QUOTE.split(text[start:end])
    if len(parts) == 1 and not _IS_VALUE.match(text, start):
        return _stars(parts[0])
    return "".join(
        part if number % 2 or _BETWEEN_STRINGS.fullmatch(part) else _stars(part)
        for number, part in enumerate(parts)
    )


def _stars(text: str) -> str:
    return _HIDDEN.sub(lambda found: found[1] or "*" * len(found[0]), text)


def mask_value(value: _T, secrets: Collection[str] = ()) -> _T:
    """Mask every string in a JSON value, and blank the fields with names such as `api_key`."""
    match value:
        case str():
            # A lone surrogate can be in a JSON string, but not in UTF-8.
            return cast(_T, mask(value.encode(errors="replace").decode(), secrets))
        case dict():
            return cast(_T, {name: _mask_field(name, value[name], secrets) for name in value})
        case list() | tuple():
            return cast(_T, [mask_value(item, secrets) for item in value])
    return value


def _mask_field(name: object, value: object, secrets: Collection[str]) -> object:
    if isinstance(value, str) and _KEY_NAME.search(str(name)):
        return "*" * 8
    return mask_value(value, secrets)


def one_line(text: str, limit: int) -> str:
    """Remove control characters and line breaks, and cut the text to `limit` characters."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * limit]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"
