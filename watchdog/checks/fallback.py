"""Asks an engine's fallback whether it answers, and whether it serves the same model."""

import math
from collections.abc import Callable
from pathlib import PurePosixPath

from ..engine.client import Answer, CanaryForm, EngineClient, Identity
from ..engine.roles import Role
from ..wire.marks import MOVED_HEADER

HEALTH_TIMEOUT = 10.0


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


def _problem_in(answer: Answer) -> str | None:
    if answer.failure:
        raise ConnectionError("It does not answer.")
    if answer.key_refused:
        return "It refuses this engine's api_key."
    problem = f"It answers with HTTP {answer.status}."
    if answer.status >= 500:
        raise ConnectionError(problem)
    return problem if answer.status >= 429 else None


class FallbackProber:
    """The relay's `FallbackProbes` describes its members."""

    def __init__(
        self, url: str, own_client: EngineClient, own: Callable[[], Identity | None]
    ) -> None:
        # A watchdog there must not move a canary back here.
        self._client = EngineClient(url, None, {MOVED_HEADER.decode(): "0"})
        self._keyless = EngineClient(url, None)
        self._own_client, self._own = own_client, own
        self._latest: Identity | None = None
        self._described: Identity | None = None
        """The fallback as it last described itself in full."""

    async def aclose(self) -> None:
        await self._client.close()
        await self._keyless.close()

    @property
    def can_compare(self) -> bool:
        return self._own() is not None

    async def check(self) -> str | None:
        client = self._client
        client.reopen()
        self._keyless.reopen()
        client.api_key, client.proof = self._own_client.api_key, self._own_client.proof
        found = await self._identify()
        if isinstance(found, Answer):
            self._latest = None
            return _problem_in(found)
        self._latest = found
        if problem := model_problem(self._own(), found):
            return problem
        if client.api_key and await self._takes_any_key():
            return "It needs no API key, so it would serve clients that this engine refuses."
        return _problem_in(await client.call("/health", timeout=HEALTH_TIMEOUT))

    async def canary(self) -> str | None:
        if self._latest is None:
            return None
        return _problem_in(await self._client.canary(self._latest, None, CanaryForm.CHAT))

    async def _takes_any_key(self) -> bool:
        """A router lists its models for anybody, so only an SGLang server's answer counts."""
        info = await self._keyless.call_with_legacy_fallback("model_info")
        return "model_path" in info.document and not (await self._keyless.call("/readiness")).ok

    async def _identify(self) -> Identity | Answer:
        """A router asks one of its engines for the model's path, even if that engine is down.

        So the path that it gave earlier stands while it is ready and lists the same model.
        """
        found = await self._client.identify(Role.REGULAR)
        if isinstance(found, Identity) and found.native:
            self._described = found
        elif self._described and await self._is_ready_router_of(self._described.model):
            return self._described
        return found

    async def _is_ready_router_of(self, model: str | None) -> bool:
        if not (await self._client.call("/readiness")).document.get("healthy_workers"):
            return False
        match (await self._client.call("/v1/models")).document:
            case {"data": [{"id": listed}, *_]}:
                return bool(listed == model)
        return False
