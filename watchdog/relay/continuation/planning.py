"""Writes the request that continues a cut stream.

How an engine renders a partial turn depends on its release and on the model's template, and a
router hides both. So the engine is asked: each question is a request for one token after a tiny
prompt, and the count of prompt tokens in the answer shows what was rendered. No I/O is done here.

Hundreds of streams may wait for their answers at once, and decoded text can take four times its
size. So the bulk of the request stays raw, and is decoded only between two waits.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import Decoder

from ...wire.decoding import Json, decode, encode, fields_of
from ...wire.reading import int_field
from ...wire.request import DEFAULT_LIMITS
from ...wire.routes import ApiFormat
from .as_chat import RESPONSES_HEADROOM, with_one_system_message
from .cut import Cut
from .delivered import PartialTurn
from .joining import Spent
from .obstacles import CannotContinue, Obstacle

Ask = Callable[[ApiFormat, Json], Awaitable[Json]]
"""Sends a request to the engine, on the route of that format, and returns its answer."""

_RENDERING_FIELDS = ("model", "lora_path", "chat_template_kwargs", "reasoning_effort", "reasoning")
_PROMPT_FIELDS = ("tools", "response_format")
_QUESTION = {"role": "user", "content": "Work out 17 times 3"}
"""It ends in a digit, which no tokenizer joins with a line break that follows."""
_LONG_THOUGHT = "Ten times three is thirty, and seven times three is twenty-one. " * 4
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
"""vLLM needs the second field, and SGLang ignores it."""
_MARKER = re.compile(r"[<\[◁].+[>\]▷]")
_THOUGHT_OPENER = re.compile(r"[<\[◁][\w:]*think[>\]▷]", re.IGNORECASE)
_USUAL_CLOSER = "</think>"
_PROMPT_TAIL = 64
_LIMITS = ("max_tokens", "max_completion_tokens", "max_new_tokens")
_MINIMUMS = ("min_tokens", "min_new_tokens")
_SHORT = 1024
_ANY: "Decoder[Any]" = Decoder()
_ITEMS = Decoder(list[Raw])


class ContinuationPlan(NamedTuple):
    body: bytes
    spent: Spent


async def plan(cut: Cut, ask: Ask) -> ContinuationPlan:
    """Raises `CannotContinue`, and whatever `ask` raises."""
    fields, turn = fields_of(cut.request), cut.turn
    request = {name: raw if len(raw) > _SHORT else _decoded(raw) for name, raw in fields.items()}
    if cut.api is ApiFormat.CHAT:
        request["messages"] = decode(_ITEMS, fields["messages"])
    request.pop("rid", None)  # The first request's id may still be live, and must be unique.
    if cut.client_api is ApiFormat.RESPONSES:
        await _place_system_messages(request, ask)
    sampling = request
    if cut.api is ApiFormat.GENERATE:
        spent = Spent(turn.token_count)
        sampling = request["sampling_params"] = _decoded(request.get("sampling_params")) or {}
        if request.get("input_ids"):
            request["input_ids"] = [*_decoded(request["input_ids"]), *turn.token_ids]
        else:
            request["text"] = _decoded(request["text"]) + turn.answer
    elif not (turn.answer or turn.reasoning):
        spent = Spent()
    elif cut.api is ApiFormat.COMPLETIONS:
        spent = await _extend_prompt(request, turn.answer, ask)
    else:
        spent = await _extend_chat(request, turn, ask)
    if cut.api in DEFAULT_LIMITS:
        limit = "max_new_tokens" if cut.api is ApiFormat.GENERATE else "max_tokens"
        sampling.setdefault(limit, DEFAULT_LIMITS[cut.api])
    exhausted = _deduct(sampling, spent.tokens)
    return ContinuationPlan(encode(request), spent._replace(exhausted=exhausted))


def _decoded(value: object) -> Any:
    return decode(_ANY, value) if isinstance(value, Raw) else value


def _deduct(sampling: Json, tokens: int) -> bool:
    """Take the tokens off the request's limits. True if none is left to generate."""
    limits = [name for name in _LIMITS if type(sampling.get(name)) is int]
    exhausted = bool(limits) and 0 < sampling[limits[-1]] <= tokens
    for name in limits:
        sampling[name] = max(sampling[name] - tokens, 1)
    for name in _MINIMUMS:
        if type(sampling.get(name)) is int:
            sampling[name] = max(sampling[name] - tokens, 0)
    return exhausted


async def _place_system_messages(request: Json, ask: Ask) -> None:
    """For some templates, the Responses route gathers all system messages into a first one."""
    if _gathered(request["messages"]) is None:
        return
    apart = [{"role": "system", "content": text} for text in ("Be brief", "Be exact")]
    apart.append(_QUESTION)
    question: Json = {"store": False, "max_output_tokens": RESPONSES_HEADROOM + 1}
    question |= {"model": request["model"]} if "model" in request else {}
    inputs = apart, with_one_system_message(apart)
    answers = await _together(*(ask(ApiFormat.RESPONSES, question | {"input": i}) for i in inputs))
    if _prompt_tokens(answers[0]) == _prompt_tokens(answers[1]):
        request["messages"] = _gathered(request["messages"])


def _gathered(messages: list[Raw]) -> list[Raw] | None:
    """The messages with one system message at their start, or None if they are so already."""
    given = list(map(_decoded, messages))
    gathered = with_one_system_message(given)
    if gathered == given:
        return None
    others = (raw for raw, each in zip(messages, given, strict=True) if each["role"] != "system")
    return [Raw(encode(gathered[0])), *others]


async def _extend_prompt(request: Json, text: str, ask: Ask) -> Spent:
    tail = _decoded(request["prompt"])[-_PROMPT_TAIL:]
    before, after = await _together(
        *(ask(ApiFormat.COMPLETIONS, _question(request, prompt=p)) for p in (tail, tail + text))
    )
    request["prompt"] = _decoded(request["prompt"]) + text
    return Spent(max(_prompt_tokens(after) - _prompt_tokens(before), 0))


async def _extend_chat(request: Json, turn: PartialTurn, ask: Ask) -> Spent:
    def after(message: Json, **fields: object) -> Awaitable[Json]:
        question = _question(request, messages=[_QUESTION, message], **(_CONTINUE | fields))
        return ask(ApiFormat.CHAT, question)

    messages = request["messages"]
    if _decoded(messages[-1])["role"] == "assistant":  # The client itself began this turn.
        begun = _decoded(messages[-1])
        messages[-1] = begun | {"content": begun["content"] + turn.answer}
        before, whole = await _together(after(begun), after(messages[-1]))
        return Spent(max(_prompt_tokens(whole) - _prompt_tokens(before), 0))
    message = _message(turn.reasoning, "") if turn.reasoning else _message("", turn.answer)
    unparsed = {"separate_reasoning": False, "skip_special_tokens": False}
    bare, continued, closed = await _together(
        ask(ApiFormat.CHAT, _question(request, messages=[_QUESTION], **unparsed)),
        after(message),
        after(message, continue_final_message=False),
    )
    if _prompt_tokens(continued) == _prompt_tokens(closed):
        # A short thought can be exactly as long as the framing of a new turn. This one cannot.
        other = _message(_LONG_THOUGHT, "It is")
        one, another = await _together(after(other), after(other, continue_final_message=False))
        if _prompt_tokens(one) == _prompt_tokens(another):
            raise CannotContinue(Obstacle.IGNORED)
    base = _prompt_tokens(bare)
    tokens = _prompt_tokens(continued) - base
    thought_tokens = tokens if turn.reasoning else 0
    if turn.reasoning and tokens <= 0:
        # The engine has left the thought out, so it goes into the content, between its tags.
        opener, closer = _thought_tags(bare)
        thought = _message("", opener + turn.reasoning)
        message = (
            _message("", thought["content"] + closer + turn.answer) if turn.answer else thought
        )
        tokens = thought_tokens = _prompt_tokens(await after(thought)) - base
    elif turn.reasoning:
        message = _message(turn.reasoning, turn.answer)
    if turn.reasoning and turn.answer:
        tokens = _prompt_tokens(await after(message)) - base
        thought_tokens += 1  # The closing tag counts as reasoning.
    if tokens <= 0:
        raise CannotContinue(Obstacle.IGNORED)
    if await _refuses_to_render(request, message, ask):
        request["input_ids"] = await _prompt_ids(request, message, ask)
    messages.append(message)
    request |= _CONTINUE
    return Spent(tokens, thought_tokens)


async def _refuses_to_render(request: Json, message: Json, ask: Ask) -> bool:
    """DeepSeek V4's encoder takes no partial turn in a request that has tools, for example."""
    if not any(map(request.get, _PROMPT_FIELDS)):
        return False
    fields = {name: request[name] for name in _PROMPT_FIELDS if name in request} | _CONTINUE
    try:
        await ask(ApiFormat.CHAT, _question(request, messages=[_QUESTION, message], **fields))
    except CannotContinue:
        return True
    return False


async def _prompt_ids(request: Json, message: Json, ask: Ask) -> list[int]:
    """The first prompt and the partial turn, each rendered without the other.

    SGLang takes these ids in place of its template, and still starts its parsers from `message`.
    """
    contents = (_decoded(each).get("content") for each in request["messages"])
    if any(part["type"] != "text" for c in contents if isinstance(c, list) for part in c):
        raise CannotContinue(Obstacle.UNSUPPORTED)  # Ids carry no images.
    names = ("messages", "tool_choice", "cache_salt", "extra_key", *_PROMPT_FIELDS)
    questions = (
        {name: request[name] for name in names if name in request},
        {"messages": [_QUESTION]},
        {"messages": [_QUESTION, message]} | _CONTINUE,
    )
    with_ids = (_question(request, return_prompt_token_ids=True, **each) for each in questions)
    answers = await _together(*(ask(ApiFormat.CHAT, question) for question in with_ids))
    first, bare, continued = (answer["choices"][0].get("prompt_token_ids") for answer in answers)
    if not (first and bare and continued and continued[: len(bare)] == bare):
        raise CannotContinue(Obstacle.REFUSED)
    return [*first, *continued[len(bare) :]]


def _message(reasoning: str, content: str) -> Json:
    """SGLang reads the thought from `reasoning_content`, and vLLM from `reasoning`."""
    thought = {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}
    return {"role": "assistant", "content": content} | thought


def _thought_tags(bare: Json) -> tuple[str, str]:
    """The tags to put around a thought. The opener is needed if the model writes it itself."""
    match bare:
        case {"choices": [{"message": {"content": str(first_token)}}]}:
            token = first_token.strip()
            if _THOUGHT_OPENER.fullmatch(token):
                return token, f"{token[0]}/{token[1:]}"
            if _MARKER.fullmatch(token):  # The model frames its thoughts in another way.
                raise CannotContinue(Obstacle.UNSUPPORTED)
    return "", _USUAL_CLOSER


def _question(request: Json, **fields: object) -> Json:
    rendering = {name: request[name] for name in _RENDERING_FIELDS if name in request}
    return rendering | {"max_tokens": 1, "temperature": 0} | fields


def _prompt_tokens(answer: Json) -> int:
    for name in "prompt_tokens", "input_tokens":
        if tokens := int_field(answer, "usage", name):
            return tokens
    raise CannotContinue(Obstacle.UNSUPPORTED)


async def _together(*questions: Awaitable[Json]) -> list[Json]:
    """All the answers. Each question is waited for, so that none has to be cancelled."""
    answers = await asyncio.gather(*questions, return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return [answer for answer in answers if isinstance(answer, dict)]
