"""Recognises, without decoding it, a chat frame whose text can begin no markup.

Such a frame can pass at once and be inspected later, in a batch. Anything that is not exactly
SGLang's usual frame takes the full path.
"""

import re
from collections.abc import Callable

from msgspec.json import Decoder

from ..inspection.scanner import SIGN_STARTS
from ..wire.decoding import decode

Lane = Callable[[bytes], re.Match[bytes] | None]

_STRING = Decoder(str)
_WIDE = [sign.encode() for sign in SIGN_STARTS if not sign.isascii()]
_LEADS = bytes({sign.encode()[0] for sign in SIGN_STARTS})
_TEXT = rb'(?:[^"\\\x00-\x1f%b]++|\\[nt"\\]|(?!%b)[%b])++' % (
    re.escape(_LEADS),
    b"|".join(_WIDE),
    bytes({sign[0] for sign in _WIDE}),
)
_FRAME = (
    rb'data: \{"id":[^\[\n]++\[\{"index":0,"delta":\{'
    rb'(?:"\w++":null,)*+"%b":"(%b)"(?:,"\w++":null)*+\}'
    rb'(?:,"\w++":null)*+\}\](?:,"usage":null)?\}\n\n'
)
LANES: tuple[Lane, Lane] = (
    re.compile(_FRAME % (b"content", _TEXT)).fullmatch,
    re.compile(_FRAME % (b"reasoning_content", _TEXT)).fullmatch,
)
"""For content and for reasoning. Group 1 is the text, still escaped."""


def unescaped(pieces: list[bytes]) -> str:
    return decode(_STRING, b'"%b"' % b"".join(pieces))
