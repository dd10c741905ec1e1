"""Keeps the calls that may pause an engine, such as `/pause_generation`, as evidence for health."""

from urllib.parse import parse_qs, urlsplit

import msgspec

from ..common.traffic import AdminCall
from .http.messages import HttpRequest

MAX_CALLS = 64
MAX_TAGS = 8
_NEEDS_IDLE_ENGINE = frozenset(("/release_memory_occupation", "/sleep", "/checkpoint/prepare"))
"""A request that is still running when one of these arrives can crash the engine."""
_WAITS_FOR_PROBES = (*_NEEDS_IDLE_ENGINE, "/flush_cache", "/update_weights", "/pause")
"""A flush fails on an engine that is not idle, and a pause would keep a probe inside it."""
_BY_TAG = _NEEDS_IDLE_ENGINE | {"/resume_memory_occupation", "/wake_up"}


class _Tagged(msgspec.Struct):
    tags: list[str] | None = None


def is_admin_call(request: HttpRequest) -> bool:
    """SGLang also releases and resumes its memory on a GET."""
    return request.method in (b"POST", b"PUT") or request.path in _BY_TAG


def waits_for_probes(request: HttpRequest) -> bool:
    return request.path.startswith(_WAITS_FOR_PROBES)


def tags_of(request: HttpRequest, body: bytes | None) -> frozenset[str]:
    """SGLang takes them in the body, and vLLM in the query."""
    if request.path not in _BY_TAG:
        return frozenset()
    try:
        tags = msgspec.json.decode(body or b"{}", type=_Tagged).tags
    except (msgspec.MsgspecError, ValueError, RecursionError):
        tags = None
    query = urlsplit(request.target.decode("latin-1")).query
    return frozenset(tag[:32] for tag in (tags or parse_qs(query).get("tags", []))[:MAX_TAGS])


class AdminCalls:
    """A call that is open or was refused must not hide the one before it that succeeded."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, frozenset[str], bool], AdminCall] = {}

    def add(self, call: AdminCall) -> None:
        succeeded = call.ended_at is not None and (call.status or 200) < 400
        self._calls.pop((call.path, call.tags, False), None)
        self._calls.pop((call.path, call.tags, succeeded), None)
        self._calls[call.path, call.tags, succeeded] = call
        if len(self._calls) > MAX_CALLS:
            del self._calls[next(iter(self._calls))]

    def latest(self) -> tuple[AdminCall, ...]:
        return tuple(self._calls.values())
