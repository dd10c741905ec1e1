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
    prompt: Raw = _ABSENT
    text: Raw = _ABSENT
    input_ids: Raw = _ABSENT
    cache_salt: Raw = _ABSENT
    extra_key: Raw = _ABSENT


_BEGINNING = Decoder(_Beginning)


def conversation_key(body: bytes, client_key: bytes) -> bytes | None:
    """A hash of the first question, and of all that keeps one tenant's cache from another's.

    It is None for a request that cannot be read.
    """
    if len(body) > MAX_READ or is_dense(body):
        return None
    try:
        request = decode(_BEGINNING, body)
        question = _first_question(request)
    except Unreadable:
        return None
    parts = question, bytes(request.cache_salt), bytes(request.extra_key), client_key
    return hashlib.blake2b(encode(parts), digest_size=16).digest()


def _first_question(request: _Beginning) -> object:
    """Only its text, since clients move their cache marks from one turn to the next."""
    said = request.messages or request.input
    if isinstance(said, str):
        return [said]
    for message in said or ():
        if message.role == "user":
            content = decode(ANY, message.content)
            if not isinstance(content, list):
                return [content]
            return [part.get("text") for part in content if isinstance(part, dict)]
    raw = request.prompt, request.text, request.input_ids
    return [bytes(memoryview(each)[:_RAW_PREFIX]) for each in raw]
