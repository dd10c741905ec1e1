"""The filter of repair mode. It runs the repairer in slices, and contains its faults."""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from ...common.slices import Job
from ...common.traffic import RequestMeta
from ..client_response import ClientResponse
from ..context import RelayContext
from ..http.messages import ResponseHead
from ..metrics import SkipReason
from ..repair.actions import Ending
from ..repair.base import MayRetry, Repairer
from .filters import ResponseFilter

SLICE = 0.001
"""Seconds for which repair works on one response, before the other streams get a turn."""


class RepairFilter(ResponseFilter):
    """Passes the response, and that of a retry, through a `Repairer`."""

    def __init__(
        self,
        head: ResponseHead,
        context: RelayContext,
        repairer: Repairer,
        request: bytes,
        response: ClientResponse,
        keep_alive: float,
    ) -> None:
        self.head = self._first_head = head
        self._context = context
        self._repairer = repairer
        self._request = request
        self._response = response
        self._keep_alive = keep_alive
        self._keep_alive_timer: asyncio.TimerHandle | None = None
        self._ended = self._cut = False
        self._unfed = b""
        """What came while the repairer was busy. The engine is not read meanwhile."""
        self._feeding: Job[bytes] | None = None
        self._ending: Job[Ending] | None = None

    @property
    def repairer(self) -> Repairer:
        return self._repairer

    @property
    def holds_finish(self) -> bool:
        return self._repairer.holds_finish

    @property
    def wants_room(self) -> bool:
        job = self._feeding or self._ending
        return job is not None and job.wants_room

    def give_room(self) -> None:
        if job := self._feeding or self._ending:
            job.give_room()

    def feed(self, data: bytes) -> bytes:
        if self.crashed:
            return data
        repairer, self._unfed = self._repairer, self._unfed + data
        if self._feeding is None:
            self._feeding = Job(partial(repairer.feed, self._unfed), has_room=False)
            self._unfed = b""
        try:
            self.busy, self.batcher = not self._feeding.advance(self._slice), None
        except Exception as error:
            return self._crash(error)
        if self.busy:
            return b""
        released, self._feeding = self._feeding.result, None
        self.runaway, self.busy = repairer.runaway, bool(self._unfed)
        self.batcher = None if self.busy else repairer.batcher
        if released is not data and repairer.holding:
            self._schedule_keep_alive()
        return released

    def catch_up(self, batch: bytes) -> bytes:
        try:
            self._repairer.catch_up(batch)
        except Exception as error:
            return self._crash(error)
        self.batcher = self._repairer.batcher
        return b""

    def end(self, *, complete: bool, may_retry: MayRetry) -> Ending:
        def step() -> Ending:
            return self._repairer.end(
                complete=complete, may_retry=lambda: not self._cut and may_retry()
            )

        return self._end_by(step)

    def accept_retry(self, head: ResponseHead) -> bool:
        first = self._first_head
        same_form = head.is_event_stream == first.is_event_stream
        if head.status != 200 or not same_form or head.encoding != first.encoding:
            return False
        self.head = head
        return True

    def retry_failed(self) -> Ending:
        self.head, self.may_pause = self._first_head, False
        return self._end_by(self._repairer.retry_failed)

    def flush(self) -> bytes:
        self.may_pause, self._cut = False, True
        return b"" if self._ended else self.end(complete=False, may_retry=lambda: False).data

    def close(self, meta: RequestMeta, *, complete: bool) -> None:
        self.discard()
        if self.crashed:
            return
        try:
            for action in self._repairer.actions:
                self._context.metrics.repairs[action].inc()
            if bypass := self._repairer.bypass:
                self._context.metrics.retry_bypasses[bypass].inc()
            if judgement := self._repairer.judgement:
                self._context.inspection.conclude(judgement, self._request, meta)
        except Exception as error:
            self._context.inspection.fault(error)

    def discard(self) -> None:
        self._feeding = self._ending = None
        if self._keep_alive_timer:
            self._keep_alive_timer.cancel()

    @property
    def _slice(self) -> float:
        return SLICE if self.may_pause else math.inf

    def _end_by(self, step: Callable[[], Ending]) -> Ending:
        """Finishes feeding first. While the filter is `busy`, the ending is only more data."""
        released = b""
        while self._feeding or self._unfed:
            released += self.feed(b"")
            if self.may_pause:
                # The client must have this before the end is judged, since a continuation begins
                # where the client's text stops.
                self.busy = True
                return Ending(released)
        if self.crashed:
            return Ending(released)
        job = self._ending = self._ending or Job(step, has_room=False)
        try:
            self.busy = not job.advance(self._slice)
        except Exception as error:
            return Ending(released + self._crash(error))
        if self.busy:
            return Ending(released)
        self._ending = None
        self._note_ending(job.result)
        return job.result._replace(data=released + job.result.data)

    def _note_ending(self, ending: Ending) -> None:
        self.runaway, self._ended = False, ending.retry_body is None
        if not self._ended:
            self.retrying = True
            self._schedule_keep_alive()
        elif ending.changed:
            actions = ", ".join(dict.fromkeys(action for action, _ in self._repairer.actions))
            self.head = self.head.for_new_body(ending.data, b"X-Watchdog-Repaired", actions)
        else:
            self.head = self._first_head  # Any retry was no better, so this is the first answer.

    def _crash(self, error: Exception) -> bytes:
        """Count a fault in repair itself, and return what it held so that nothing is lost."""
        self.crashed, self.runaway, self.busy, self.batcher = True, False, False, None
        unfed, self._unfed, self._feeding, self._ending = self._unfed, b"", None, None
        self._context.inspection.fault(error)
        self._context.inspection.skip(SkipReason.ERROR)
        return self._repairer.abandon() + unfed

    def _schedule_keep_alive(self) -> None:
        """Send comments while output is withheld, so that the client does not time out."""
        if self._response.is_stream and self._keep_alive_timer is None:
            loop = asyncio.get_running_loop()
            self._keep_alive_timer = loop.call_later(self._keep_alive, self._send_keep_alive)

    def _send_keep_alive(self) -> None:
        self._keep_alive_timer = None
        if not self.crashed and (self._repairer.holding or self.retrying):
            self._response.keep_alive()
            self._schedule_keep_alive()
