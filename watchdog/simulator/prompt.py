"""The parts of a generation request that the simulator acts on, whatever its API."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from .reply import Count, ScriptedReply, count_tokens

APIS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/generate": "generate",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}
_INPUT_FIELDS = {
    "chat": ("messages",),
    "completions": ("prompt",),
    "generate": ("text", "input_ids"),
    "responses": ("input",),
    "messages": ("messages",),
}
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.DecodeError


class RequestError(Exception):
    """A request that SGLang would answer with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def bad_request() -> Iterator[None]:
    """Answer with status 400 if the block cannot read the request."""
    try:
        yield
    except _MALFORMED as error:
        raise RequestError(400, f"Invalid request: {error}") from None


class Tool(NamedTuple):
    name: str
    schema: dict[str, Any]


class _SamplingFields(Struct):
    max_new_tokens: Count | None = None
    stream_interval: Count | None = None
    temperature: float | None = None


class _Fields(Struct):
    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    stream_interval: Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    temperature: float | None = None
    sampling_params: _SamplingFields | None = None
    rid: str | None = None
    routed_dp_rank: Count | None = None
    bootstrap_room: Any = None
    cache_salt: str | None = None
    extra_key: str | None = None
    return_logprob: bool | None = None
    logprob_start_len: int | None = None
    continue_final_message: bool = False
    simulate: ScriptedReply | str | None = None


class ParsedPrompt:
    def __init__(self, api: str, body: dict[str, Any], rank_header: str | None) -> None:
        self.body = body
        self.fields = fields = msgspec.convert(body, _Fields)
        self.tools = _callable_tools(fields)
        self.rank = int(rank_header) if rank_header and api == "chat" else fields.routed_dp_rank
        given = next(filter(None, map(body.get, _INPUT_FIELDS[api])), None)
        if given is None:
            raise ValueError(f"{_INPUT_FIELDS[api][0]} is required")
        self.api = api
        self.simulate = fields.simulate
        """The reply, or the kind of bad turn, that the request itself asks for."""
        self.stream = bool(fields.stream)
        self.include_usage = bool((fields.stream_options or {}).get("include_usage"))
        self.choices = (fields.n or 1) if api in ("chat", "completions") else 1
        messages = given if isinstance(given, list) else [given]
        self.text = given if isinstance(given, str) and api in ("completions", "generate") else ""
        """The prompt, if no template is applied to it."""
        self.begun = ScriptedReply()
        """The part of its turn that the model is asked to continue."""
        if api == "chat" and fields.continue_final_message and messages[-1]["role"] == "assistant":
            *messages, last = messages
            self.begun = ScriptedReply(last["content"] or "", last.get("reasoning_content"))
        self.parts = [json.dumps(message, ensure_ascii=False) for message in messages]
        """The messages, as the units of the prefix cache."""
        sampling = fields.sampling_params or _SamplingFields(temperature=fields.temperature)
        self.temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self.stream_interval = sampling.stream_interval or fields.stream_interval or 1
        """After its first piece, a stream is sent this many at a time."""
        limits = (
            fields.max_completion_tokens,
            fields.max_tokens,
            fields.max_output_tokens,
            sampling.max_new_tokens,
        )
        self.max_tokens = next((tokens for tokens in limits if tokens is not None), None)

    @property
    def tokens(self) -> int:
        begun = self.begun.content, self.begun.reasoning_content or ""
        return sum(count_tokens(len(part)) for part in (*self.parts, *begun))

    @property
    def cache_root(self) -> int:
        return hash((self.fields.cache_salt or "", self.fields.extra_key or ""))

    @property
    def cache_keys(self) -> list[int]:
        """One for each message, which also stands for all those before it."""
        ids = map(message_id, self.parts)
        return list(accumulate(ids, lambda key, each: hash((key, each)), initial=self.cache_root))[
            1:
        ]

    @property
    def is_scored(self) -> bool:
        """It asks for the logprobs of its own prompt, in one whole response."""
        wanted = self.fields.return_logprob and (self.fields.logprob_start_len or 0) > 0
        has_prompt = self.text.split() or self.body.get("input_ids")
        return bool(wanted and self.api == "generate" and has_prompt and not self.stream)

    @property
    def is_probe(self) -> bool:
        """One-token requests are canaries: they use up no script and never get a random fault."""
        return self.max_tokens == 1


def message_id(part: str) -> int:
    """It lies above every token of the vocabulary."""
    return (1 << 32) + zlib.crc32(part.encode(errors="replace"))


def _callable_tools(fields: _Fields) -> list[Tool]:
    """The declared tools that `tool_choice` lets the model call."""
    choice = fields.tool_choice if isinstance(fields.tool_choice, dict) else {}
    if "none" in (fields.tool_choice, choice.get("type")):
        return []
    named = choice.get("function", choice).get("name")
    functions = [tool.get("function", tool) for tool in fields.tools or []]
    return [
        Tool(function["name"], function.get("parameters") or function.get("input_schema") or {})
        for function in functions
        if "name" in function and named in (None, function["name"])
    ]


def read_prompt(api: str, raw: bytes, rank_header: str | None) -> ParsedPrompt:
    with bad_request():
        return ParsedPrompt(api, json.loads(raw), rank_header)
