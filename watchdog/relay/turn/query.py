"""A small request of the relay's own, whose whole answer is awaited."""

import asyncio

from ...wire.routes import ApiFormat
from ..attempt import Attempt
from ..backends.backend import Backend
from ..http.messages import HttpRequest, ResponseHead
from ..http.upstream_connection import UpstreamFailure

MAX_ANSWER = 8 * 1024 * 1024
"""Enough for the token ids of a prompt of a million tokens."""


class QueryFailed(Exception):
    def __init__(self, failure: UpstreamFailure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


async def query(
    backend: Backend, api: ApiFormat, request: HttpRequest, body: bytes
) -> tuple[int, bytes]:
    """The answer's status and body. Raises `QueryFailed`."""
    collector = _Collector(api)
    attempt = Attempt(collector, backend, request, body)
    attempt.start(fresh=True)
    try:
        await collector.ended.wait()
    finally:
        attempt.cancel()
    if collector.failure:
        raise QueryFailed(collector.failure)
    return collector.status, collector.body


class _Collector:
    """Stands in for both the exchange and its client."""

    blocked = False

    def __init__(self, api: ApiFormat) -> None:
        self.api = api
        self.status, self.body = 0, b""
        self.failure: UpstreamFailure | None = None
        self.ended = asyncio.Event()

    @property
    def client(self) -> "_Collector":
        return self

    def on_head(self, head: ResponseHead) -> None:
        self.status = head.status

    def on_body(self, data: bytes) -> None:
        self.body += data[: MAX_ANSWER - len(self.body)]

    def on_end(self) -> None:
        self.ended.set()

    def on_failure(self, attempt: Attempt, failure: UpstreamFailure) -> None:
        self.failure = failure
        self.ended.set()

    def on_interim(self, head: ResponseHead) -> None: ...
    def on_fast_path_batch(self, data: bytes) -> None: ...
    def resume_upload(self) -> None: ...
    def exchange_done(self, keep_alive: bool) -> None: ...
