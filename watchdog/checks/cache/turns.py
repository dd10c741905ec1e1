"""A real turn, and what an audit needs to know of its request and its answer. No I/O."""

from dataclasses import dataclass, field
from enum import StrEnum
from random import Random
from typing import NamedTuple

from ...common.errors import UserError
from ...engine.client import EngineClient
from ...inspection.judge.judgement import Judgement
from ...inspection.verdicts import Place
from ...wire.as_chat import from_messages, from_responses
from ...wire.decoding import Json, Unreadable, decode_request
from ...wire.grammars import has_grammar
from ...wire.routes import ApiFormat
from .audit import Audit

MAX_REQUEST = 2 << 20
"""About half a million tokens. Reading a larger one would hold up the event loop."""
MAX_ANSWER_TOKENS = 128
"""With the copies, at most 160 rows are scored. Each takes 4 bytes a word of the vocabulary."""
_COPIES, _COPY_TOKENS = 4, 8
_ORDINARY_TEXT, _AFTER_FINDING = 1024, 120
"""Characters of an answer that are tokenized: its beginning, or up to a little after its fault."""
_THOUGHT_ENDS = "</think>"
_AS_CHAT = {ApiFormat.MESSAGES: from_messages, ApiFormat.RESPONSES: from_responses}
_RENDERED = (
    "model", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format",
    "reasoning", "reasoning_effort", "chat_template_kwargs", "continue_final_message", "task",
)  # fmt: skip
_MEDIA = ("image_data", "audio_data", "video_data", "input_embeds")
_STORED = ("previous_response_id", "conversation", "session_params", "session_id")
_STEERING = ("logit_bias", "custom_logit_processor", "ignore_eos", "min_tokens", "min_new_tokens")
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}


class NotAudited(StrEnum):
    """Why a turn cannot be audited. These are values of a metric's label."""

    MEDIA = "media"
    ADAPTER = "adapter"
    SEVERAL_CHOICES = "several_choices"
    STORED_HISTORY = "stored_history"
    TOO_LARGE = "too_large"
    UNSUPPORTED = "unsupported"
    SEVERAL_ENGINES = "several_engines"
    REFUSED = "refused"
    NO_ANSWER = "no_answer"


_WHY = {
    NotAudited.MEDIA: "The request holds images or other media, which token ids cannot carry.",
    NotAudited.ADAPTER: "The request uses a LoRA adapter.",
    NotAudited.SEVERAL_CHOICES: "The response has several choices, or none.",
    NotAudited.STORED_HISTORY: "The conversation's history is stored in the engine.",
    NotAudited.TOO_LARGE: "The turn is too long.",
    NotAudited.UNSUPPORTED: "The request has a part that cannot be tokenized.",
    NotAudited.SEVERAL_ENGINES: "The router does not say which of its engines had the prompt.",
}


class CannotAudit(UserError):
    """The message is a sentence, and quotes neither the request nor the response."""

    def __init__(self, reason: NotAudited, sentence: str = "") -> None:
        super().__init__(sentence or _WHY[reason])
        self.reason = reason


@dataclass(eq=False, slots=True)
class RealTurn:
    api: ApiFormat
    request: bytes = field(repr=False)
    judgement: Judgement = field(repr=False)
    salt: str | None = None
    """The watchdog's own, if the request was sent under one."""
    dp_rank: int | None = None
    router: EngineClient | None = None
    """The router through which it came."""
    client_key: bytes = field(default=b"", repr=False)
    engine: str = ""
    at: float = 0.0
    """These two find its row in the store."""
    audit: Audit | None = None
    tried: bool = False
    evicted: bool = False
    """What the cache holds for its prompt now may have been computed since."""

    @property
    def is_audited(self) -> bool:
        return bool(self.audit and self.audit.reads)

    @property
    def size(self) -> int:
        outputs = (choice.output for choice in self.judgement.choices)
        return len(self.request) + sum(len(o.content) + len(o.reasoning) for o in outputs)


class TurnText(NamedTuple):
    prompt: Json | list[int]
    """What to have tokenized, or the ids themselves."""
    salts: dict[str, str]
    """The fields under which the engine has cached it."""
    answer: str
    shows_finding: bool
    """The answer ends soon after its fault, so its last tokens are scored, and not its first."""
    greedy: bool
    steered: bool
    """A grammar, a bias, a penalty or a high temperature had a part in choosing its tokens."""


def text_of(turn: RealTurn, served_model: str | None, *, salts_lost: bool) -> TurnText:
    """`salts_lost` says that the turn passed a router. Raises `CannotAudit`."""
    if len(turn.request) > MAX_REQUEST:
        raise CannotAudit(NotAudited.TOO_LARGE)
    if len(turn.judgement.choices) != 1:
        raise CannotAudit(NotAudited.SEVERAL_CHOICES)
    try:
        request = decode_request(turn.request)
        if any(map(request.get, _STORED)):
            raise CannotAudit(NotAudited.STORED_HISTORY)
        model = request.get("model") or ""
        if request.get("lora_path") or (":" in model and model != served_model):
            raise CannotAudit(NotAudited.ADAPTER)
        steered = any(map(request.get, _STEERING))
        request = _AS_CHAT[turn.api](request) if turn.api in _AS_CHAT else request
        sampling = request.get("sampling_params") or request
        # Without a temperature the model's own default applies, which is taken to be at most 1.
        temperature = 1 if sampling.get("temperature") is None else sampling["temperature"]
        steered |= temperature > 1 or has_grammar(request) or any(map(sampling.get, _STEERING))
        steered |= any(sampling.get(name) not in (None, off) for name, off in _PENALTIES.items())
        greedy = temperature == 0 or sampling.get("top_k") == 1
        answer, shows_finding = _answer(turn.judgement)
        if request.get("include_reasoning") is False or request.get("echo"):
            answer, shows_finding = "", False  # The text is not what followed the prompt.
        salts = _salts(turn, request, lost=salts_lost)
        return TurnText(_prompt(turn.api, request), salts, answer, shows_finding, greedy, steered)
    except (Unreadable, LookupError, TypeError, AttributeError):
        raise CannotAudit(NotAudited.UNSUPPORTED) from None


def _prompt(api: ApiFormat, request: Json) -> Json | list[int]:
    contents = (message.get("content") for message in request.get("messages") or ())
    parts = (part for content in contents if isinstance(content, list) for part in content)
    if any(map(request.get, _MEDIA)) or any(part["type"] != "text" for part in parts):
        raise CannotAudit(NotAudited.MEDIA)
    if not (api.raw or request.get("input_ids")):
        return {name: request[name] for name in _RENDERED if name in request}
    match request.get("input_ids") or request[api.spec.prompt_field]:
        case str(text) | [str(text)]:
            return {"prompt": text}
        case [list(ids)] | list(ids) if all(type(token) is int for token in ids):
            return ids
    raise CannotAudit(NotAudited.UNSUPPORTED)


def _salts(turn: RealTurn, request: Json, *, lost: bool) -> dict[str, str]:
    salts = {name: request[name] for name in ("cache_salt", "extra_key") if request.get(name)}
    if not all(isinstance(salt, str) for salt in salts.values()):
        raise CannotAudit(NotAudited.UNSUPPORTED)
    if lost and turn.api.spec.router_drops_salt:
        salts = {}
    elif lost and turn.api is ApiFormat.GENERATE:
        salts.pop("cache_salt", None)
    return salts | dict.fromkeys(turn.api.spec.salt_fields, turn.salt) if turn.salt else salts


def _answer(judgement: Judgement) -> tuple[str, bool]:
    """Calls are left out, since the engine's parser has taken their markup away."""
    output = judgement.choices[0].output
    thought = output.reasoning + _THOUGHT_ENDS * bool(output.reasoning and output.content)
    text = thought + output.content
    for finding in judgement.findings:
        start = finding.offset + len(thought) * (finding.place is Place.CONTENT)
        if finding.place is not Place.ARGUMENTS and start < len(text):
            return text[: start + _AFTER_FINDING], True
    return text[:_ORDINARY_TEXT], False


class ScoredTurn(NamedTuple):
    ids: list[int]
    scored_from: int
    delivered: int
    """How many of the scored tokens were delivered. The copies follow them."""


def to_score(prompt: list[int], answer: list[int], text: TurnText, random: Random) -> ScoredTurn:
    """The prompt and its answer, and then copies from the prompt's end and from each other part.

    As in a probe, the copies make the model read its prefix. On real SGLang they show a stale read
    about ten times as clearly as the answer, and they serve a turn that has nothing but calls.
    """
    if text.shows_finding:
        prompt, answer = prompt + answer[:-MAX_ANSWER_TOKENS], answer[-MAX_ANSWER_TOKENS:]
    answer, size, parts = answer[:MAX_ANSWER_TOKENS], len(prompt), _COPIES - 1
    starts = [max(size - 2 * _COPY_TOKENS, 0)]
    starts += [int((part + random.random()) * starts[0] / parts) for part in range(parts)]
    copies = [token for start in starts for token in prompt[start : start + _COPY_TOKENS]]
    return ScoredTurn([*prompt, *answer, *copies], size - 1, len(answer))
