"""Tells which requests are turns of one client's one conversation."""

import hashlib
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from .decoding import ANY, Unreadable, decode, encode
from .density import is_dense

MAX_READ = 4 << 20
"""The largest request that is read for this, since that holds up the event loop."""
_RAW_PREFIX = 512
"""A raw prompt has no messages, so this many of its first bytes stand for its conversation."""
_ABSENT = Raw(b"null")


class _Said(Struct, gc=False):
    role: Any = None
    content: Raw = _ABSENT


class _Beginning(Struct, gc=False):
    messages: list[_Said] | None = None
    input: list[_Said] | str | None = None
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    prompt: Raw = _ABSENT
    text: Raw = _ABSENT
    input_ids: Raw = _ABSENT
    cache_salt: Raw = _ABSENT
    extra_key: Raw = _ABSENT


_BEGINNING = Decoder(_Beginning)


def conversation_key(body: bytes, client_key: bytes) -> bytes | None:
    """A hash of the text up to the first question, and of all that keeps tenants' caches apart.

    It is None for a request that cannot be read.
    """
    if len(body) > MAX_READ or is_dense(body):
        return None
    try:
        request = decode(_BEGINNING, body)
        opening = _opening(request)
    except Unreadable:
        return None
    parts = opening, bytes(request.cache_salt), bytes(request.extra_key), client_key
    return hashlib.blake2b(encode(parts), digest_size=16).digest()


def _opening(request: _Beginning) -> list[object]:
    said = request.messages or request.input
    if not said:
        raw = request.prompt, request.text, request.input_ids
        return [bytes(memoryview(each)[:_RAW_PREFIX]) for each in raw]
    texts: list[object] = [_text(request.system), _text(request.instructions)]
    for message in [_Said("user", Raw(encode(said)))] if isinstance(said, str) else said:
        texts.append(_text(message.content))
        if message.role == "user":
            break
    return list(filter(None, texts))


def _text(content: Raw) -> object:
    """Only the text counts, since clients move their cache marks from one turn to the next."""
    parts = decode(ANY, content)
    if not isinstance(parts, list):
        return parts
    return "\n".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
