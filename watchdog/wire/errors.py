"""The watchdog's own errors, in the shapes that each API's SDK raises. `endings` reads others'."""

from .decoding import encode
from .routes import ApiFormat


def error_body(api: ApiFormat | None, status: int, code: str, message: str) -> bytes:
    return encode((api or ApiFormat.CHAT).spec.error(status, code, message))


def error_event(
    api: ApiFormat, status: int, code: str, message: str, sequence_number: int = 0
) -> bytes:
    """A frame that ends a stream already under way, and makes the client's SDK raise an error."""
    return api.spec.error_frame(api.spec.error(status, code, message), sequence_number)
