"""Reads requests in all five formats. Message text, the bulk of a request, is decoded lazily."""

import zlib
from functools import cached_property
from operator import attrgetter
from typing import Any

from msgspec import Raw, Struct, defstruct
from msgspec.json import Decoder
from msgspec.structs import asdict

from ..common.slices import needs_room, pause_point
from .decoding import ANY, Json, TooLarge, decode, encode, fields_of
from .density import MAX_VALUES, count_values, is_dense
from .peek import pinned_rank
from .routes import ApiFormat

_ABSENT = Raw(b"null")
_LARGE = 256 << 10
_NUMBERS = frozenset((int, float, bool))
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")


class _Routing(Struct, gc=False):
    routed_dp_rank: Any = None
    data_parallel_rank: Any = None
    bootstrap_room: Any = None


class _DeclaredFunction(Struct, gc=False):
    name: str | None = None
    description: Raw = _ABSENT
    parameters: Raw = _ABSENT
    input_schema: Raw = _ABSENT


class _Tool(_DeclaredFunction, gc=False):
    """Chat nests the function inside the tool. The Responses and Messages APIs do not."""

    type: str | None = None
    function: _DeclaredFunction | None = None


class _Message(Struct, gc=False):
    """A message, or an input item of the Responses API."""

    role: str | None = None
    type: str | None = None
    content: Raw = _ABSENT
    output: Raw = _ABSENT
    tools: list[_Tool] | None = None


class _Sampling(_Routing, gc=False):
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    repetition_penalty: Any = None
    seed: Any = None
    n: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    max_new_tokens: Any = None
    ignore_eos: Any = None
    skip_special_tokens: Any = None


class _Body(_Sampling, gc=False):
    model: Any = None
    messages: list[_Message] | None = None
    input: list[_Message] | str | None = None
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    prompt: Raw = _ABSENT
    text: Raw = _ABSENT
    """The prompt in `/generate`, but the output format in the Responses API."""
    previous_response_id: Any = None
    conversation: Any = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    response_format: Any = None
    output_config: Any = None
    include_reasoning: Any = None
    separate_reasoning: Any = None
    stop: Any = None
    stop_sequences: Any = None
    logit_bias: Any = None
    continue_final_message: Any = None
    sampling_params: Any = None
    user: Any = None
    metadata: Any = None


_SAMPLING = [name for name in _Sampling.__struct_fields__ if name not in _Routing.__struct_fields__]
_sampling = attrgetter(*_SAMPLING)
_BODY = Decoder(_Body)
PROMPT_FIELDS = ("messages", "input", "system", "instructions", "prompt", "text")
_DISPENSABLE = ("metadata", "user", "stop", "stop_sequences", "logit_bias", "prompt")
"""Any other field may say that a leaked call is an echo, or that it must not be made."""
_READ_FIELDS = Decoder(defstruct("_Read", [(n, Raw, _ABSENT) for n in _Body.__struct_fields__]))


class RequestFacts(Struct, frozen=True, gc=False):
    """Facts about the request that may explain a bad response. They hold no prompt."""

    tools: int = 0
    """How many functions were declared."""
    rounds: int | None = None
    """The number of this assistant turn in the conversation, from 1."""
    sampling: dict[str, float] = {}
    """The numeric sampling parameters that the client set, under the names that it used."""
    dp_rank: int | None = None
    conversation: int | None = None
    """A 32-bit hash that the turns of one conversation share."""
    user: str = ""
    """The client's name for its user. Only a keyed hash of it is stored."""
    token_limit: float = 0
    """0 if only the context's length limits the answer."""
    has_stop: bool = False
    """It has stop strings of its own."""
    keeps_thinking: bool = False
    """It asks the engine to leave the thinking in the content."""
    has_bias: bool = False
    """It raises or lowers the odds of chosen tokens."""

    @property
    def temperature(self) -> float | None:
        return self.sampling.get("temperature")


def with_fields(body: bytes, fields: Json) -> bytes:
    """The request with these top-level fields set, or removed where the value is None."""
    merged = fields_of(body) | fields
    return encode({name: value for name, value in merged.items() if value is not None})


def judged_fields(body: bytes) -> dict[str, Raw]:
    """The fields that bear on a verdict, less those with too many values. Raises `Unreadable`."""
    given = {n: raw for n, raw in asdict(decode(_READ_FIELDS, body)).items() if raw is not _ABSENT}
    kept, room = {}, MAX_VALUES
    for name in sorted(given, key=lambda name: (name in _DISPENSABLE, len(given[name]))):
        if (values := count_values(given[name])) <= room:
            kept[name], room = given[name], room - values
        elif name not in _DISPENSABLE:
            raise TooLarge(f"{name} has too many values")
    return kept


class ApiRequest:
    """The parts of a request that bear on its response. Raises `Unreadable`."""

    def __init__(self, api: ApiFormat, body: bytes) -> None:
        self._api, self._size = api, len(body)
        self.dense = is_dense(body)
        """It has too many values to be rewritten for a second attempt."""
        self._body = seen = decode(_BODY, encode(judged_fields(body)) if self.dense else body)
        if isinstance(seen.input, str):
            seen.input = [_Message(role="user", content=Raw(encode(seen.input)))]
        self._messages = seen.messages or seen.input or []
        self.model = seen.model[:256] if isinstance(seen.model, str) else ""
        self.paired = seen.bootstrap_room is not None
        """The request goes to both a prefill and a decode server, which pair it by its room."""
        self.hides_reasoning = seen.include_reasoning is False
        self.hides_history = bool(seen.previous_response_id or seen.conversation)
        """Earlier turns are stored in the engine, and are not in the request."""
        self.begins_the_turn = bool(seen.continue_final_message)
        """The response is only the rest of a turn, and may stand inside a quotation."""
        self.sampling = self._read_sampling()
        """The numeric parameters that the client set."""
        self.has_builtin_tools = api.spec.has_builtin_tools and any(
            tool.type not in (None, "function") for tool in seen.tools or ()
        )
        self._functions = self._read_functions()

    @property
    def facts(self) -> RequestFacts:
        body, sampling = self._body, self.sampling
        _, default_limit = self._api.spec.default_limit or ("", 0)
        user = body.user
        if user is None and isinstance(body.metadata, dict):  # The Messages API has it there.
            user = body.metadata.get("user_id")
        return RequestFacts(
            tools=len(self._functions),
            rounds=None if self._api.raw or self.hides_history else _round_of(self._messages),
            sampling=sampling,
            dp_rank=pinned_rank(body.routed_dp_rank, body.data_parallel_rank),
            conversation=_hash_of_first_question(self._messages),
            user=user if isinstance(user, str) else "",
            token_limit=next(filter(None, map(sampling.get, _LIMITS)), default_limit),
            has_stop=bool(body.stop or body.stop_sequences),
            keeps_thinking=body.separate_reasoning is False,
            has_bias=bool(body.logit_bias),
        )

    @property
    def choices(self) -> int:
        """How many choices the response will have."""
        prompt = decode(ANY, self._raw_prompt)
        batched = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return max(int(self.sampling.get("n", 1)), 1) * (len(prompt) if batched else 1)

    @property
    def schemas(self) -> dict[str, bytes]:
        """Each function's schema as JSON; empty where it has none."""
        return {name: _schema(function) for name, function in self._functions.items()}

    @property
    def descriptions(self) -> list[str]:
        given = (decode(ANY, function.description) for function in self._functions.values())
        return [text for text in given if isinstance(text, str)]

    @property
    def allowed(self) -> frozenset[str] | None:
        """The functions that `tool_choice` permits; None for all."""
        match self._body.tool_choice:
            case "none" | {"type": "none"}:
                return frozenset()
            case {"allowed_tools": {"tools": list(tools)}} | {"tools": list(tools)}:
                return frozenset(filter(None, map(_named, tools)))
            case {"type": "auto" | "any" | "required"}:
                return None
            case dict(choice):
                return frozenset(filter(None, [_named(choice)]))
        return None

    @property
    def parallel(self) -> bool:
        match self._body.tool_choice:
            case {"disable_parallel_tool_use": True}:
                return False
        return self._body.parallel_tool_calls is not False

    @property
    def structured(self) -> bool:
        """Whether the client asked for a JSON answer."""
        text = None if self._api.raw else decode(ANY, self._body.text)
        match self._body.response_format or text or self._body.output_config:
            case {"type": kind} | {"format": {"type": kind}}:
                return kind in ("json_object", "json_schema")
        return False

    @cached_property
    def texts(self) -> dict[str, list[str]]:
        """The text of the messages, under `system`, `user`, `tool` and `assistant`."""
        if self._size > _LARGE:
            needs_room()
        texts: dict[str, list[str]] = {role: [] for role in ("system", "user", "tool", "assistant")}
        sources = [("system", self._body.system), ("system", self._body.instructions)]
        sources.append(("user", self._raw_prompt))
        for message in self._messages:
            if message.type != "reasoning":
                role = (
                    message.role
                    if message.role in texts
                    else _ROLE_ALIASES.get(message.role, "user")
                )
                sources += [(role, message.content), ("tool", message.output)]
        for role, raw in sources:
            if raw is not _ABSENT:
                pause_point()
                _gather(decode(ANY, raw), role, texts)
        return texts

    @property
    def _raw_prompt(self) -> Raw:
        prompt: Raw = getattr(self._body, self._api.spec.prompt_field)
        return prompt

    def _read_sampling(self) -> dict[str, float]:
        nested = self._body.sampling_params
        given = map(nested.get, _SAMPLING) if isinstance(nested, dict) else _sampling(self._body)
        pairs = zip(_SAMPLING, given, strict=True)
        return {
            name: value for name, value in pairs if value is not None and type(value) in _NUMBERS
        }

    def _read_functions(self) -> dict[str, _DeclaredFunction]:
        # SGLang also lets a system or developer message declare tools.
        declared = list(self._body.tools or ())
        for message in self._messages:
            declared += message.tools or ()
        if not declared:
            return {}
        if self._api.spec.has_builtin_tools:
            declared = [tool for tool in declared if tool.type in (None, "function")]
        functions = [tool.function or tool for tool in declared]
        return {function.name: function for function in functions if function.name}


_MODEL_ITEMS = frozenset({"function_call", "custom_tool_call", "reasoning"})
_ROLE_ALIASES: dict[str | None, str] = {"developer": "system", "function": "tool"}


def _round_of(messages: list[_Message]) -> int:
    rounds, was_model = 1, False
    for message in messages:
        is_model = message.role == "assistant" or message.type in _MODEL_ITEMS
        rounds += is_model and not was_model
        was_model = is_model
    return rounds


def _hash_of_first_question(messages: list[_Message]) -> int | None:
    for message in messages:
        if message.role == "user":
            content = memoryview(message.content)
            return zlib.crc32(content[-1024:], zlib.crc32(content[:1024]))
    return None


def _schema(function: _DeclaredFunction) -> bytes:
    schema = bytes(function.input_schema if function.parameters is _ABSENT else function.parameters)
    return b"" if schema == b"null" else schema


def _named(choice: object) -> str | None:
    match choice:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _gather(content: object, role: str, texts: dict[str, list[str]]) -> None:
    """Find the text in a string, or in parts that may nest. Images and the like are left out."""
    stack = [(content, role)]
    while stack:
        part, role = stack.pop()
        match part:
            case str():
                texts[role].append(part)
            case list():
                stack += [(inner, role) for inner in reversed(part)]
            case {"type": "tool_result", "content": inner}:
                stack.append((inner, "tool"))
            case {"text": inner} | {"content": inner} | {"source": {"type": "text", "data": inner}}:
                stack.append((inner, role))
