"""JSON as engines and clients really write it, and the ways in which reading it fails."""

import json
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

MAX_DOCUMENT = 8 << 20
"""Bytes in one whole response or one stream event, after decompression."""

Json = dict[str, Any]
OBJECT = msgspec.json.Decoder(Json)
encode = msgspec.json.encode


class Unreadable(ValueError):
    """The bytes are not in the format. The message never quotes them."""


class TooLarge(Unreadable):
    """A stated limit was passed."""


class UnknownEncoding(Unreadable):
    """The body is compressed in a way that is not read."""


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes | msgspec.Raw) -> T:
    """Decode strictly and fast; failing that, as leniently as the engine's own Python would."""
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except ValueError:
            return decoder.decode(_standardised(bytes(data)))
    except RecursionError:
        raise Unreadable("JSON is nested too deeply") from None
    except ValueError as error:
        raise Unreadable(str(error)) from error


def _standardised(data: bytes) -> bytes:
    """Without a BOM, bad UTF-8, lone surrogates, NaN, infinities or raw control characters."""
    text = data.decode("utf-8-sig", "replace")
    value = json.loads(text, parse_constant=lambda _: None, strict=False)
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "replace")
