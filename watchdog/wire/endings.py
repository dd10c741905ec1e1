"""Recognises how an engine ends a response: with its final frame, or with an error."""

import re

from . import sse
from .decoding import OBJECT, Json, Unreadable, decode

ERROR_STARTS = (b'data: {"error"', b"event: error", b"event: response.failed")
NO_PROGRESS = (b":", b"event: ping", *ERROR_STARTS)
"""A frame that begins so does not show that the engine works."""
_MAX_MESSAGE = 2000
_FINAL = re.compile(
    rb'(?:^|\n)data: ?\[DONE\]|"type": ?"(?:message_stop|response\.(?:completed|incomplete))"'
)
_FINISH = re.compile(rb'_reason": ?["{]')
# In the model's own text these quotation marks would be escaped. A 4xx is the request's fault.
_ABORTED = re.compile(
    rb'"finish_reason": ?(?:"abort"|\{"type": ?"abort"(?![^}]*"status_code": ?4))'
)
_SHED = re.compile(rb"queue is full|higher priority request|waiting timeout reached")
_SERVER_FAULTS = ("server_error", "api_error", "overloaded_error")


def has_final_frame(data: bytes) -> bool:
    return _FINAL.search(data) is not None


def has_finish_reason(data: bytes) -> bool:
    return _FINISH.search(data) is not None


def server_error_at(data: bytes) -> int | None:
    """Where the first whole frame begins that reports a fault of the server, not of the request."""
    if b'"error"' not in data and b'"abort"' not in data:
        return None
    position = 0
    while frame := sse.FRAME.match(data, position):
        try:
            if _is_server_error(sse.json_object(frame[0])):
                return position
        except Unreadable:
            pass  # The first frame may have begun in an earlier piece.
        position = frame.end()
    return None


def reports_failure(data: bytes) -> bool:
    """Whether this piece of a response with status 200 says that the engine gave up on it."""
    if b'"error"' not in data and b'"abort"' not in data:
        return False
    return server_error_at(data) is not None or _ABORTED.search(data) is not None


def sheds_load(data: bytes) -> bool:
    """Whether an error says that the engine turned the request away because it has too many."""
    return _SHED.search(data) is not None


def _is_server_error(event: Json) -> bool:
    match event:
        case {"error": {"code": int(status)}} | {
            "meta_info": {"finish_reason": {"type": "abort", "status_code": int(status)}}
        }:
            return status >= 500
        case {"error": {"type": kind}} | {"response": {"error": {"code": kind}}}:
            return kind in _SERVER_FAULTS
    return False


def error_message(body: bytes) -> str | None:
    """The message in the body of an error answer."""
    try:
        document = decode(OBJECT, body)
    except Unreadable:
        return None
    match document:
        case {"error": {"message": str(text)}} | {"message": str(text)} | {"error": str(text)}:
            return text[:_MAX_MESSAGE]
    return None
