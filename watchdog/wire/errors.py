"""The watchdog's own errors, in the shapes that each API's SDK raises. `endings` reads others'."""

from . import sse
from .decoding import Json, encode
from .routes import ApiFormat

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(api: ApiFormat | None, status: int, code: str, message: str) -> bytes:
    return encode(_error(api, status, code, message))


def error_event(
    api: ApiFormat, status: int, code: str, message: str, sequence_number: int = 0
) -> bytes:
    """A frame that ends a stream already under way, and makes the client's SDK raise an error."""
    error = _error(api, status, code, message)
    if api is ApiFormat.MESSAGES:
        return sse.named_frame(error)
    if api is ApiFormat.RESPONSES:
        # The format's own error event is flat, but the openai SDK raises only on an `error` key.
        flat = {"type": "error", "code": code, "message": message, "param": None}
        return sse.named_frame(flat | error | {"sequence_number": sequence_number})
    return sse.frame(error)


def _error(api: ApiFormat | None, status: int, code: str, message: str) -> Json:
    if api is ApiFormat.MESSAGES:
        usual = "invalid_request_error" if status < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(status, usual)
        return {"type": "error", "error": {"type": kind, "message": message, "code": code}}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
