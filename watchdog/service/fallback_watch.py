"""Checks that an engine's fallback answers and serves the same model."""

import asyncio
import math
from collections.abc import Callable
from pathlib import PurePosixPath
from time import monotonic

import structlog
from prometheus_client import Gauge

from ..engine.client import Answer, CanaryForm, EngineClient, Identity
from ..engine.roles import Role
from ..relay.backends.fallback import Fallback
from ..wire.marks import MOVED_HEADER

log = structlog.get_logger()

CHECK_EVERY = 10.0
RECHECK_AFTER = 2.0
HEALTH_TIMEOUT = 10.0
SILENT_FOR = 10.0
"""When no moved request has had output for this long, the fallback is sent a canary."""
CANARY_TIMEOUT = 20.0
_NO_TOKEN = "It answers, but gives no token."
_NO_ANSWER = "It does not answer."
_OUTAGES = (_NO_TOKEN, _NO_ANSWER, "It answers with HTTP 5")
HUNG_AFTER = 60.0
"""A fallback that has neither passed a check nor sent output for this long loses its requests."""


def model_problem(own: Identity | None, other: Identity) -> str | None:
    """Hosts keep a model in different directories, so only the last part of its path counts."""
    if own is None:
        return "This engine has not answered yet, so their models cannot be compared."
    if other.role.is_disaggregated:
        return f"It is a {other.role} server. Give the router of its pair."
    if own.model != other.model:
        return f"It serves its model as {other.model!r}, and this engine as {own.model!r}."
    ours, theirs = (PurePosixPath(each.model_path).name for each in (own, other))
    if ours.lower() != theirs.lower():
        return f"It has loaded {theirs!r}, and this engine {ours!r}."
    if own.parsers and other.parsers and own.parsers != other.parsers:
        return "Its tool-call or reasoning parser differs from this engine's."
    if (other.context_length or math.inf) < (own.context_length or 0):
        return f"It takes {other.context_length} tokens, and this engine {own.context_length}."
    return None


def answer_problem(answer: Answer) -> str | None:
    if answer.failure:
        return _NO_ANSWER
    if answer.key_refused:
        return "It refuses this engine's api_key."
    return f"It answers with HTTP {answer.status}." if answer.status >= 429 else None


class FallbackWatch:
    def __init__(
        self, name: str, fallback: Fallback, own: Callable[[], Identity | None], usable: Gauge
    ) -> None:
        # A watchdog there must not move a canary back here.
        self.client = EngineClient(fallback.backend.url, None, {MOVED_HEADER.decode(): "0"})
        self._keyless = EngineClient(fallback.backend.url, None)
        self._name, self._fallback, self._own, self._usable = name, fallback, own, usable
        self._described: Identity | None = None
        """The fallback as it last described itself in full."""

    async def run(self) -> None:
        fallback, passed_at = self._fallback, monotonic()
        self.client.reopen()
        self._keyless.reopen()
        try:
            while True:
                self._record(await self._find_problem())
                if fallback.usable:
                    passed_at = monotonic()
                elif fallback.problem == _NO_TOKEN or self._silent_for(passed_at) > HUNG_AFTER:
                    fallback.give_up(monotonic())
                await self._until_next_check()
        finally:
            await self.client.close()
            await self._keyless.close()

    async def _until_next_check(self) -> None:
        fallback, checked_at = self._fallback, monotonic()
        while True:
            await asyncio.sleep(min(RECHECK_AFTER, CHECK_EVERY))
            lost_one = (fallback.backend.last_failure or -math.inf) > checked_at
            if lost_one or not fallback.usable or monotonic() - checked_at >= CHECK_EVERY:
                return

    async def _find_problem(self) -> str | None:
        found = await self._identify()
        if isinstance(found, Answer):
            return answer_problem(found)
        if problem := model_problem(self._own(), found):
            return problem
        if self.client.api_key and await self._takes_any_key():
            return "It needs no API key, so it would serve clients that this engine refuses."
        if problem := answer_problem(await self.client.call("/health", timeout=HEALTH_TIMEOUT)):
            return problem
        return await self._test_progress(found)

    async def _takes_any_key(self) -> bool:
        """A router lists its models for anybody, so only an SGLang server's answer counts."""
        info = await self._keyless.call_with_legacy_fallback("model_info")
        return "model_path" in info.document and not (await self._keyless.call("/readiness")).ok

    async def _test_progress(self, identity: Identity) -> str | None:
        """`/health` passes through some wedges, and a silent request may only be a long one."""
        requests = self._fallback.backend.traffic().requests
        waits_since = min((each.sent_at for each in requests), default=math.inf)
        if self._fallback.problem != _NO_TOKEN and self._silent_for(waits_since) < SILENT_FOR:
            return None
        asked_at = monotonic()
        try:
            async with asyncio.timeout(CANARY_TIMEOUT):
                return answer_problem(await self.client.canary(identity, None, CanaryForm.CHAT))
        except TimeoutError:
            return _NO_TOKEN if self._silent_for(asked_at) >= CANARY_TIMEOUT - 1 else None

    async def _identify(self) -> Identity | Answer:
        """A router asks one of its engines for the model's path, even if that engine is down.

        So the path that it gave earlier stands while it is ready and lists the same model.
        """
        found = await self.client.identify(Role.REGULAR)
        if isinstance(found, Identity) and found.native:
            self._described = found
        elif self._described and await self._is_ready_router_of(self._described.model):
            return self._described
        return found

    async def _is_ready_router_of(self, model: str | None) -> bool:
        if not (await self.client.call("/readiness")).document.get("healthy_workers"):
            return False
        match (await self.client.call("/v1/models")).document:
            case {"data": [{"id": listed}, *_]}:
                return bool(listed == model)
        return False

    def _silent_for(self, since: float) -> float:
        return monotonic() - max(since, self._fallback.backend.traffic().last_output or -math.inf)

    def _record(self, problem: str | None) -> None:
        if problem is None and not self._fallback.usable:
            log.info("fallback usable", engine=self._name)
        elif problem != self._fallback.problem and self._own():
            log.warning("fallback not usable", engine=self._name, reason=problem)
        if problem and self._fallback.usable and problem.startswith(_OUTAGES):
            self._fallback.backend.note_failure()
        elif problem is None and not self._fallback.usable:
            self._fallback.backend.gate.trials.forget_lost()
        self._fallback.problem = problem
        self._usable.set(problem is None)
