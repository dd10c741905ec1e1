"""The calls that the watchdog makes to an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ..common.http import ConnectionFailure, HttpClient, HttpError, Reply, read_reply
from ..wire.marks import REPLAY_HEADER
from .roles import Role

_FAKE_TRANSFER = "2.2.2.2"
"""The host that makes a prefill or decode server skip the KV transfer. Nothing connects to it."""
_STUB_ROUTES = {"/health", "/health_generate", "/ping", "/metrics"}
_PARSERS = ("tool_call_parser", "reasoning_parser")
_MODEL_FACTS = ("model_path", "architectures", *_PARSERS)
_NOT_SETTINGS = ("internal_states", "launch_command", "api_key", "admin_api_key", "status")


class Answer(NamedTuple):
    status: int = 0
    body: bytes = b""
    failure: ConnectionFailure | None = None

    @property
    def ok(self) -> bool:
        return self.status == 200

    @property
    def key_refused(self) -> bool:
        return self.status in (401, 403)

    @property
    def from_proxy(self) -> bool:
        """Whether its status is one that a proxy gives when it cannot reach the engine."""
        return self.status in (502, 503, 504)

    @property
    def withheld(self) -> bool:
        """Whether the engine's own answer is still unknown, so that asking again may bring it."""
        return bool(self.failure) or self.key_refused or self.from_proxy or self.status == 429

    @property
    def document(self) -> dict[str, Any]:
        return Reply(self.status, self.body).document if self.ok else {}


@dataclass(frozen=True, slots=True)
class Identity:
    role: Role
    model: str | None = None
    """The name that requests use."""
    model_path: str = ""
    native: bool = False
    """It is an SGLang server, and has `/generate`."""
    generates: bool = True
    parsers: tuple[str | None, ...] = ()
    """Its tool-call and reasoning parsers, if it tells them."""
    context_length: int | None = None
    model_facts: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The model's path, architectures and parsers, under SGLang's names, as far as it tells."""


class CanaryForm(Enum):
    TEXT = auto()
    TOKEN_IDS = auto()
    """For an engine that was started without a tokenizer."""
    CHAT = auto()


class EngineClient:
    """Create it on the event loop, and `close` it after use."""

    def __init__(self, url: str, api_key: str | None, headers: Mapping[str, str] = {}) -> None:
        self.url = url
        self.api_key = api_key
        self.proof = "1"
        """Tells a watchdog between here and the engine that these requests are not a client's."""
        self._http = HttpClient({"X-Watchdog-Probe": "1", **headers})

    def reopen(self) -> None:
        """Undo `close`, if it was called."""
        if self._http.closed:
            self._http = HttpClient(self._http.headers)

    async def close(self) -> None:
        await self._http.aclose()

    async def call(
        self,
        path: str,
        body: object = None,
        *,
        timeout: float | None = 5.0,
        method: str = "",
        headers: dict[str, str] | None = None,
    ) -> Answer:
        method, url = method or ("GET" if body is None else "POST"), self.url + path
        headers = {REPLAY_HEADER.decode(): self.proof} | (headers or {})
        try:
            async with self._http.stream(
                method, url, body, timeout=timeout, token=self.api_key, headers=headers
            ) as response:
                return Answer(*await read_reply(response))
        except HttpError as error:
            return Answer(failure=error.failure)

    async def call_with_legacy_fallback(self, name: str, timeout: float = 5.0) -> Answer:
        """Call `/NAME`, or `/get_NAME` if the engine is an older release that lacks it."""
        answer = await self.call(f"/{name}", timeout=timeout)
        return await self.call(f"/get_{name}", timeout=timeout) if answer.status == 404 else answer

    async def identify(self, role: Role) -> Identity | Answer:
        """Find out what kind of server the engine is. If a call fails, return its answer."""
        info = await self.call_with_legacy_fallback("model_info")
        if info.withheld:
            return info
        models = await self.call("/v1/models")
        if models.withheld:
            return models
        facts = info.document
        native = "model_path" in facts and role is not Role.ROUTER
        if native and (facts.get("disaggregation_mode") is None or _PARSERS[0] not in facts):
            # Older releases tell these only there. A request of the wrong form can crash a prefill
            # or decode server, and repair makes no call until it knows the parser.
            server_info = await self.call_with_legacy_fallback("server_info", 2.0)
            facts = facts | server_info.document | {k: v for k, v in facts.items() if v is not None}
        mode = facts.get("disaggregation_mode")
        match models.document:
            case {"data": [{"id": str(model)} as card, *_]}:
                context_length = card.get("max_model_len")
            case _:
                model, context_length = "", None
        return Identity(
            Role(mode) if native and mode in ("prefill", "decode") else role,
            model or None,
            str(facts.get("model_path") or model)[-200:],
            native,
            facts.get("is_generation") is not False,
            tuple(facts[name] for name in _PARSERS) if facts.keys() >= set(_PARSERS) else (),
            context_length if isinstance(context_length, int) else None,
            {"model_path": model} | {name: facts[name] for name in _MODEL_FACTS if name in facts},
        )

    async def only_answers_probes(self) -> bool:
        """Whether it is the stub that SGLang serves on an engine's further hosts."""
        routes = (await self.call("/openapi.json")).document.get("paths")
        return isinstance(routes, dict) and {"/health_generate"} <= routes.keys() <= _STUB_ROUTES

    async def settings(self) -> tuple[str | None, dict[str, Any]] | None:
        """The engine's version and arguments, without API keys. A hung SGLang does not answer."""
        answer = await self.call_with_legacy_fallback("server_info")
        if answer.withheld:
            return None
        info = answer.document or (await self.call("/version")).document
        version = info.pop("version", None)
        arguments = {name: value for name, value in info.items() if name not in _NOT_SETTINGS}
        return (version if isinstance(version, str) else None), arguments

    async def canary(self, identity: Identity, dp_rank: int | None, form: CanaryForm) -> Answer:
        """Ask for one token. There is no time limit, since a cancelled request may keep running."""
        body: dict[str, Any]
        if form is CanaryForm.CHAT:
            path = "/v1/chat/completions"
            body = {"model": identity.model or "default", "max_tokens": 1, "temperature": 0}
            body["messages"] = [{"role": "user", "content": "ping"}]
        else:
            path = "/generate"
            body = {"text": "ping"} if form is CanaryForm.TEXT else {"input_ids": [0]}
            body["sampling_params"] = {"max_new_tokens": 1, "temperature": 0}
            body["log_metrics"] = False
        fields, headers = placement(identity, dp_rank)
        return await self.call(path, body | fields, timeout=None, headers=headers)


def placement(identity: Identity, dp_rank: int | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields and headers with which one server, on one DP rank, answers a request by itself."""
    fields: dict[str, Any] = {}
    headers = {}
    if dp_rank is not None:
        fields |= {"routed_dp_rank": dp_rank, "data_parallel_rank": dp_rank}
        headers["X-Data-Parallel-Rank"] = str(dp_rank)  # vLLM reads only this.
    if identity.role.is_disaggregated:
        fields |= {"bootstrap_host": _FAKE_TRANSFER, "bootstrap_room": dp_rank or 0}
    return fields, headers
