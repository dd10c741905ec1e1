"""Keeps the calls that may pause an engine, such as `/pause_generation`, as evidence for health."""

import asyncio
from collections.abc import Iterable
from urllib.parse import parse_qs, unquote

import msgspec
from msgspec.structs import replace

from ...common import maintenance_routes as routes
from ...common.traffic import AdminCall
from ..http.messages import HttpRequest

_TAGS_IN_BODY = ("/release_memory_occupation", "/resume_memory_occupation")
"""SGLang's routes, which also act on a GET."""
_TAGS_IN_QUERY = ("/wake_up",)
_WAITS_FOR_PROBES = frozenset(
    {*routes.PAUSES, *routes.UPDATE_SESSIONS, *routes.UPDATES, routes.FLUSH}
)
"""A release crashes a busy engine, a flush fails on one, and a pause would keep a probe inside."""


class _Tagged(msgspec.Struct):
    tags: list[str] | None = None


def _route_of(request: HttpRequest) -> str | None:
    route = routes.route_of(unquote(request.path))
    acts_on_get = request.method == b"GET" and route in (*_TAGS_IN_BODY, routes.FLUSH)
    return route if acts_on_get or request.method in (b"POST", b"PUT") else None


def is_maintenance(request: HttpRequest) -> bool:
    return _route_of(request) is not None


def waits_for_probes(request: HttpRequest) -> bool:
    return _route_of(request) in _WAITS_FOR_PROBES


def call_of(request: HttpRequest, body: bytes | None, now: float) -> AdminCall | None:
    """The open call that this request makes, unless it is of no concern to health."""
    route, tags = _route_of(request), None
    if route in _TAGS_IN_QUERY:
        tags = parse_qs(request.target.partition(b"?")[2].decode("latin-1")).get("tags")
    elif route in _TAGS_IN_BODY:
        try:
            tags = msgspec.json.decode(body or b"{}", type=_Tagged).tags
        except (msgspec.MsgspecError, ValueError, RecursionError):
            tags = None
    known = routes.MEMORY_TAGS.intersection(tags or ())
    if route is None or (tags and not known):
        return None
    return AdminCall(route, now, None, None, known)


class AdminCalls:
    """Routes and tags come from fixed sets, so no flood of calls can push another out."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.unattended = 0
        """How many calls are still read for their answer, although their callers have left."""
        self._open: dict[str, dict[object, AdminCall]] = {}
        """By route, oldest first. Each has a connection, which bounds their number."""
        self._ended: dict[tuple[str, frozenset[str], bool], AdminCall] = {}
        self._open_elsewhere: tuple[AdminCall, ...] = ()

    def note(self, key: object, call: AdminCall) -> None:
        """Record the latest that is known of a call whose answer may still come."""
        self._open.setdefault(call.path, {})[key] = call
        self.changed.set()

    def end(self, key: object, call: AdminCall) -> None:
        del self._open[call.path][key]
        self.add([call])
        self.changed.set()

    def add(self, calls: Iterable[AdminCall]) -> None:
        """Take calls that have ended. Those that were refused have changed nothing."""
        for call in calls:
            key = call.path, call.tags, call.accepted
            is_latest = key not in self._ended or self._ended[key].known_at <= call.known_at
            if is_latest and (call.accepted or call.status is None):
                self._ended[key] = call

    def inherit(self, reported: Iterable[AdminCall]) -> None:
        """Take what the old process reports after an upgrade, in place of its last report."""
        calls = [
            replace(call, path=route, tags=call.tags & routes.MEMORY_TAGS)
            for call in reported
            if (route := routes.route_of(call.path))
        ]
        before = self.latest()
        self._open_elsewhere = tuple(call for call in calls if call.ended_at is None)
        self.add(call for call in calls if call.ended_at is not None)
        if self.latest() != before:
            self.changed.set()

    def latest(self) -> tuple[AdminCall, ...]:
        oldest = (next(iter(calls.values())) for calls in self._open.values() if calls)
        return (*self._ended.values(), *self._open_elsewhere, *oldest)
