"""Decodes JSON as engines and clients really write it, and defines the errors of reading."""

import json
from typing import Any, TypeVar

import msgspec

from .density import is_dense

T = TypeVar("T")

MAX_DOCUMENT = 8 << 20
"""The most bytes in one whole response or one stream event, after decompression."""

Json = dict[str, Any]
ANY: "msgspec.json.Decoder[Any]" = msgspec.json.Decoder()
OBJECT = msgspec.json.Decoder(Json)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
encode = msgspec.json.encode


class Unreadable(ValueError):
    """The bytes are not in the expected format. The message never quotes them."""


class TooLarge(Unreadable):
    """The document exceeds a size limit."""


class UnknownEncoding(Unreadable):
    """The body has a `Content-Encoding` that is not supported."""


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes | msgspec.Raw) -> T:
    """Tries the fast, strict decoder first, then one as lenient as the engine's own Python."""
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except ValueError:
            return decoder.decode(_standardised(bytes(data)))
    except RecursionError:
        raise Unreadable("JSON is nested too deeply") from None
    except Unreadable:
        raise
    except ValueError as error:
        raise Unreadable(str(error)) from error


def decode_request(body: bytes) -> Json:
    """All of a client's request, unless that would take many times its size."""
    _refuse_dense(body)
    return decode(OBJECT, body)


def fields_of(body: bytes) -> dict[str, msgspec.Raw]:
    """The top-level fields of a client's request. Their values are views of `body`, not copies."""
    _refuse_dense(body, keys_only=True)
    return decode(_FIELDS, body)


def _refuse_dense(data: bytes, *, keys_only: bool = False) -> None:
    if is_dense(data, keys_only=keys_only):
        raise TooLarge("JSON has too many values")


def _standardised(data: bytes) -> bytes:
    """The JSON without a BOM, bad UTF-8, lone surrogates, NaN, infinities or raw control codes."""
    _refuse_dense(data)
    text = data.decode("utf-8-sig", "replace")
    value = json.loads(text, parse_constant=lambda _: None, strict=False)
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "replace")
