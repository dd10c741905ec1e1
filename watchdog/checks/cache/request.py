"""Has SGLang's `/generate` score a probe or a real turn, directly or through its router."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from ...common.errors import UserError
from ...engine.client import Answer, EngineClient, Identity, placement
from ...engine.roles import Role
from ...wire.cache_salt import SALT_HEADER
from ...wire.decoding import Json, encode
from .prompts import ENDING_TOKENS
from .reads import Source
from .scores import NOT_A_NUMBER, Scores

_TIME_LIMIT = 600.0
"""A cancellation can itself wedge an engine, so only a probe that is surely lost is given up."""
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_TOKENIZE_LIMIT = 30.0
_FIRST_CHOICE = {"top_logprobs_num": 1, "return_text_in_logprobs": True}
_BUSY = (408, 429)


class CannotProbe(UserError):
    """The engine does not take probes. The message is a sentence, and quotes no response."""


class NoAnswer(UserError):
    """This probe failed, and the next one may not."""


class ProbeRequest(NamedTuple):
    text: str | list[int]
    """A probe's text, or the token ids of a real turn."""
    scored_from: int
    """The first token whose logprob is wanted. Only those before it can come from the cache."""
    salt: str | Mapping[str, str]
    """One of the watchdog's own, or else the fields that separate a client's cache entries."""
    dp_rank: int | None
    decodes: bool = False


_Logprob = tuple[float | None, int, str | None]
"""With the id of its token, and its text."""


class _Tiers(Struct):
    host: int | None = None
    storage: int | None = None


class _ScoredMeta(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None
    cached_tokens_details: _Tiers | None = None
    input_token_logprobs: list[_Logprob] | None = None
    input_top_logprobs: list[list[_Logprob] | None] | None = None
    output_token_logprobs: list[_Logprob] | None = None
    dp_rank: int | None = None
    weight_version: str | int | None = None
    finish_reason: dict[str, Any] | None = None


class _Tokenized(Struct):
    tokens: list[int]


class _ScoredResponse(Struct):
    meta_info: _ScoredMeta


def why_not_probed(identity: Identity) -> str | None:
    """Why this kind of server cannot be probed, if it cannot."""
    if identity.role.is_disaggregated:
        # A request that skips the transfer, as a canary does, is never put in the cache.
        return "A prefill or decode server can be probed only through its router."
    if not (identity.native or identity.role is Role.ROUTER) or not identity.generates:
        return "Probes need SGLang's /generate, which this engine does not offer."
    return None


async def send_probe(client: EngineClient, identity: Identity, request: ProbeRequest) -> Scores:
    """Raises `CannotProbe` or `NoAnswer`."""
    fields, headers = placement(identity, request.dp_rank)
    if isinstance(salt := request.salt, str):
        headers[SALT_HEADER.decode()] = salt
        salt = {"cache_salt": salt, "extra_key": salt}  # Some releases and the router read one.
    is_text = isinstance(request.text, str)
    body = {
        **salt,
        **({"text": request.text} if is_text else {"input_ids": request.text, **_FIRST_CHOICE}),
        "sampling_params": _GREEDY | {"max_new_tokens": ENDING_TOKENS if request.decodes else 1},
        "return_logprob": True,
        "logprob_start_len": request.scored_from,
        "log_metrics": False,
        **fields,
    }
    answer = await client.call("/generate", encode(body), timeout=_TIME_LIMIT, headers=headers)
    return read_scores(_accepted(answer, "a probe" if is_text else "an audit"))


async def tokenize(client: EngineClient, request: Json) -> list[int]:
    """The ids of a `prompt`, or of `messages` in the engine's own template. It computes nothing."""
    answer = await client.call("/v1/tokenize", encode(request), timeout=_TOKENIZE_LIMIT)
    try:
        return msgspec.json.decode(_accepted(answer, "/v1/tokenize"), type=_Tokenized).tokens
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise CannotProbe("The engine's /v1/tokenize is not in SGLang's format.") from None


def _accepted(answer: Answer, what: str) -> bytes:
    if answer.key_refused:
        raise CannotProbe("The engine refuses the probes' key; set api_key.")
    if 300 <= answer.status < 500 and answer.status not in _BUSY:
        raise CannotProbe(f"The engine refuses {what} with status {answer.status}.")
    if not answer.ok:
        raise NoAnswer(f"The engine gave {what} {answer.status or 'no answer'}.")
    return answer.body


def read_scores(body: bytes) -> Scores:
    try:
        meta = msgspec.json.decode(body, type=_ScoredResponse).meta_info
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise CannotProbe("The engine's answer to a probe is not in SGLang's format.") from None
    if (meta.finish_reason or {}).get("type") == "abort":
        raise NoAnswer("The engine aborted a probe.")
    # The first token that is listed has no logprob.
    if not (listed := (meta.input_token_logprobs or [])[1:]):
        raise CannotProbe("The engine gives no logprobs for a prompt.")
    tops = (meta.input_top_logprobs or [])[1:]
    tiers, cached = meta.cached_tokens_details or _Tiers(), meta.cached_tokens or 0
    return Scores(
        tuple((token, NOT_A_NUMBER if score is None else score) for score, token, _ in listed),
        tuple(token for _, token, _ in meta.output_token_logprobs or ()),
        cached,
        Source.STORAGE if tiers.storage else Source.HOST if tiers.host else Source.DEVICE,
        max(meta.prompt_tokens - cached, 0) + meta.completion_tokens,
        meta.dp_rank,
        None if meta.weight_version is None else str(meta.weight_version),
        tuple(_first_choice(own, top[0]) for own, top in zip(listed, tops, strict=False) if top),
    )


def _first_choice(own: _Logprob, best: _Logprob) -> float | None:
    """A model may write `!` eight times where the tokenizer would make one token of them."""
    shorter, longer = sorted((own[2] or "", best[2] or ""), key=len)
    return None if own[1] != best[1] and shorter and longer.startswith(shorter) else best[0]
