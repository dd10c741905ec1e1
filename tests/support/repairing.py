"""Repair's filters driven as the relay drives them, with no socket."""

import functools
import json

from prometheus_client import CollectorRegistry

from sglang_watchdog.relay.metrics import EngineMetrics, RelayMetrics
from sglang_watchdog.relay.repair.selection import make_repairer
from sglang_watchdog.relay.steps import FastPath, StopEngine
from sglang_watchdog.relay.turn.filters import ResponseFilter
from sglang_watchdog.relay.turn.second_answer import SecondAnswerFilter
from sglang_watchdog.wire.routes import ApiFormat

from .cases import judge_for

STREAM, WHOLE = "text/event-stream", "application/json"


@functools.cache
def _metrics():
    return EngineMetrics(RelayMetrics(CollectorRegistry()), "e")


class _Unguarded(ResponseFilter):
    """Unlike the relay's own filter, it lets a fault in repair reach the test."""

    def __init__(self, repairer):
        self.repairer, self.feed, self.catch_up = repairer, repairer.feed, repairer.catch_up
        self.end, self.ending = repairer.end, repairer.ending

    def for_retry(self):
        return _Unguarded(self.repairer.for_retry())


class Repairing:
    """One request in repair mode. Each method returns the bytes that the client gets from it."""

    def __init__(self, request, api="chat", kind=STREAM, encoding="", judge=None):
        body = request if isinstance(request, bytes) else json.dumps(request).encode()
        self._api, self._is_stream = ApiFormat(api), kind == STREAM
        self.repairer = make_repairer(judge or judge_for(), ApiFormat(api), body, kind, encoding)
        self._filter = _Unguarded(self.repairer)
        self.wants = None
        """What the filter asked for last."""

    @property
    def batcher(self):
        return self.wants.batcher if isinstance(self.wants, FastPath) else None

    @property
    def runaway(self):
        return isinstance(self.wants, StopEngine)

    def feed(self, data):
        return self._follow(self._filter.feed(data))

    def catch_up(self):
        return self._follow(self._filter.catch_up(self.batcher.drain()))

    def judge(self, reads=(), complete=True):
        """Feed these reads, and end the engine's response."""
        sent = b""
        for data in filter(None, reads):
            sent += self.feed(data)
            if self.runaway:
                break
        return sent + self._follow(self._filter.end(complete=complete and not self.runaway))

    def ending(self):
        return self._filter.ending().data

    def play(self, reads=(), complete=True):
        """The whole response, or its rest, with no further retry."""
        return self.judge(reads, complete) + self.ending()

    def retry(self):
        """What is fed from here on answers a retry."""
        self._filter = SecondAnswerFilter(
            self._filter, _metrics(), self._api, None, is_stream=self._is_stream, after_loop=False
        )
        self._filter.begin(None)

    def _follow(self, step):
        self.wants = step.then
        return step.data
