"""Decides when an engine's fallback is checked, and whether requests may go there and stay."""

import asyncio
import math
from contextlib import aclosing
from time import monotonic
from typing import Protocol

import structlog
from prometheus_client import Gauge

from .fallback import Fallback

log = structlog.get_logger()

CHECK_EVERY = 10.0
RECHECK_AFTER = 2.0
SILENT_FOR = 10.0
"""When no moved request has had output for this long, the fallback is sent a canary."""
CANARY_TIMEOUT = 20.0
_NO_TOKEN = "It answers, but gives no token."
HUNG_AFTER = 60.0
"""A fallback that has neither passed a check nor sent output for this long loses its requests."""


class FallbackProbes(Protocol):
    """A probe returns why the fallback is unfit, or raises `ConnectionError` if it is out."""

    @property
    def can_compare(self) -> bool:
        """Whether the engine itself has said which model it serves."""

    async def check(self) -> str | None:
        """Ask whether it is healthy and serves the same model."""

    async def canary(self) -> str | None:
        """Ask for one token, after a check that has passed. It has no time limit."""

    async def aclose(self) -> None: ...


class FallbackWatch:
    def __init__(
        self, name: str, fallback: Fallback, probes: FallbackProbes, usable: Gauge
    ) -> None:
        self._name, self._fallback, self._probes, self._usable = name, fallback, probes, usable

    async def run(self) -> None:
        fallback, passed_at = self._fallback, monotonic()
        async with aclosing(self._probes):
            while True:
                try:
                    self._record(await self._probes.check() or await self._test_progress())
                except ConnectionError as outage:
                    if fallback.usable:
                        fallback.backend.note_failure()
                    self._record(str(outage))
                if fallback.usable:
                    passed_at = monotonic()
                elif fallback.problem == _NO_TOKEN or self._silent_for(passed_at) > HUNG_AFTER:
                    fallback.give_up(monotonic())
                await self._until_next_check()

    async def _until_next_check(self) -> None:
        fallback, checked_at = self._fallback, monotonic()
        while True:
            await asyncio.sleep(min(RECHECK_AFTER, CHECK_EVERY))
            lost_one = (fallback.backend.last_failure or -math.inf) > checked_at
            if lost_one or not fallback.usable or monotonic() - checked_at >= CHECK_EVERY:
                return

    async def _test_progress(self) -> str | None:
        """`/health` passes through some wedges, and a silent request may only be a long one."""
        requests = self._fallback.backend.traffic().requests
        waits_since = min((each.sent_at for each in requests), default=math.inf)
        if self._fallback.problem != _NO_TOKEN and self._silent_for(waits_since) < SILENT_FOR:
            return None
        asked_at = monotonic()
        try:
            async with asyncio.timeout(CANARY_TIMEOUT):
                return await self._probes.canary()
        except TimeoutError:
            if self._silent_for(asked_at) >= CANARY_TIMEOUT - 1:
                raise ConnectionError(_NO_TOKEN) from None
            return None

    def _silent_for(self, since: float) -> float:
        return monotonic() - max(since, self._fallback.backend.traffic().last_output or -math.inf)

    def _record(self, problem: str | None) -> None:
        if problem is None and not self._fallback.usable:
            log.info("fallback usable", engine=self._name)
            self._fallback.backend.gate.probation.forget_lost()
        elif problem != self._fallback.problem and self._probes.can_compare:
            log.warning("fallback not usable", engine=self._name, reason=problem)
        self._fallback.problem = problem
        self._usable.set(problem is None)
