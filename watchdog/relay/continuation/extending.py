"""Puts the partial turn at the end of a request's prompt, in each format.

How an engine renders a partial turn depends on its release and on the model's template, and a
router hides both. So the engine is asked: each question is a request for one token after a tiny
prompt, and the count of prompt tokens in the answer shows what was rendered. No I/O is done here.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import Decoder

from ...common.aio import all_of
from ...wire.as_chat import (
    RESPONSES_HEADROOM,
    from_messages,
    from_responses,
    with_one_system_message,
)
from ...wire.decoding import ANY, Json, decode, encode
from ...wire.reading import int_field
from ...wire.routes import ApiFormat
from .delivered import PartialTurn
from .joining import Spent
from .obstacles import CannotContinue, Obstacle

Ask = Callable[[ApiFormat, Json], Awaitable[Json]]
"""Sends a request to the engine, on the route of that format, and returns its answer."""

_RENDERING_FIELDS = ("model", "lora_path", "chat_template_kwargs", "reasoning_effort", "reasoning")
_SALT_FIELDS = ("cache_salt", "extra_key")
"""Some questions hold the client's text, which must stay in the client's part of the cache."""
_PROMPT_FIELDS = ("tools", "response_format")
_QUESTION = {"role": "user", "content": "Work out 17 times 3"}
"""It ends in a digit, which no tokenizer joins with a line break that follows."""
_LONG_THOUGHT = "Ten times three is thirty, and seven times three is twenty-one. " * 4
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
"""vLLM needs the second field, and SGLang ignores it."""
_MARKER = re.compile(r"[<\[◁].+[>\]▷]")
_THOUGHT_OPENER = re.compile(r"[<\[◁][\w:]*think[>\]▷]", re.IGNORECASE)
_USUAL_CLOSER = "</think>"
_CALL_ID = "c00000001"
_PROMPT_TAIL = 64
_ITEMS = Decoder(list[Raw])


class Extender(NamedTuple):
    """How a stream in one format is continued."""

    has_room: Callable[[Json, PartialTurn], bool]
    """Whether the partial turn can be put at the end of this request's prompt."""
    extend: Callable[[Json, PartialTurn, Ask], Awaitable[Spent]]
    """Puts it there. The request's long values are still raw."""
    as_chat: Callable[[Json], Json] | None = None
    """For a format that takes no partial turn. The two above then get the translated request."""
    sampling_field: str = ""
    """The object that holds the token limits, if they are not at the top level."""


def decoded(value: object) -> Any:
    return decode(ANY, value) if isinstance(value, Raw) else value


def _generation_has_room(request: Json, turn: PartialTurn) -> bool:
    if ids := request.get("input_ids"):
        return isinstance(ids[0], int) and len(turn.token_ids) == turn.token_count > 0
    return isinstance(request["text"], str) and turn.token_count > 0


async def _extend_generation(request: Json, turn: PartialTurn, _: Ask) -> Spent:
    if request.get("input_ids"):
        request["input_ids"] = [*decoded(request["input_ids"]), *turn.token_ids]
    else:
        request["text"] = decoded(request["text"]) + turn.answer
    return Spent(turn.token_count)


def _chat_has_room(request: Json, turn: PartialTurn) -> bool:
    if not (turn.answer or turn.reasoning):
        return True
    # The thought must be known, and known to be a thought.
    if False in (request.get("include_reasoning"), request.get("separate_reasoning")):
        return False
    last = request["messages"][-1]
    if last["role"] != "assistant":
        return not request.get("input_ids")
    extends_the_clients = request.get("continue_final_message") and not turn.reasoning
    return bool(extends_the_clients) and isinstance(last["content"], str)


def _messages_of(request: Json) -> list[Any]:
    """The request's own list of messages. Each of them may still be raw."""
    if isinstance(request["messages"], Raw):
        request["messages"] = decode(_ITEMS, request["messages"])
    messages: list[Any] = request["messages"]
    return messages


async def _extend_messages(request: Json, turn: PartialTurn, ask: Ask) -> Spent:
    await _place_earlier_thoughts(request, ask)
    return await _extend_chat(request, turn, ask)


async def _place_earlier_thoughts(request: Json, ask: Ask) -> None:
    """For most templates, the Messages route puts them into the content, or leaves them out."""
    messages = _messages_of(request)
    if not any(decoded(message).get("reasoning_content") for message in messages):
        return
    # Some templates keep a thought only if a tool's result follows it.
    blocks = [
        {"type": "thinking", "thinking": _LONG_THOUGHT, "signature": ""},
        {"type": "tool_use", "id": _CALL_ID, "name": "multiply", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": _CALL_ID, "content": "51"}
    history = [
        _QUESTION,
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [result]},
    ]
    question = {"model": request.get("model", "default"), "max_tokens": 1, "messages": history}
    as_chat: Json = from_messages(question) | {"stream": False, "stream_options": None}
    placings: tuple[Callable[[Json], Json], ...] = (
        dict,
        _with_thought_in_content,
        _without_thought,
    )
    own, *others = await all_of(
        ask(ApiFormat.MESSAGES, question),
        *(
            ask(ApiFormat.CHAT, as_chat | {"messages": list(map(p, as_chat["messages"]))})
            for p in placings
        ),
    )
    tokens = _prompt_tokens(own) + (int_field(own, "usage", "cache_read_input_tokens") or 0)
    for place, answer in zip(placings, others, strict=True):
        if _prompt_tokens(answer) == tokens:
            request["messages"] = [Raw(encode(place(decoded(message)))) for message in messages]
            return
    raise CannotContinue(Obstacle.UNSUPPORTED)


def _without_thought(message: Json) -> Json:
    return {name: value for name, value in message.items() if name != "reasoning_content"}


def _with_thought_in_content(message: Json) -> Json:
    if not (thought := message.get("reasoning_content")):
        return message
    said, wrapped = message["content"], f"<think>{thought}\n{_USUAL_CLOSER}"
    parts = [{"type": "text", "text": said}] if isinstance(said, str) else said
    content = [{"type": "text", "text": wrapped}, *parts] if said else wrapped
    return _without_thought(message) | {"content": content}


async def _extend_responses(request: Json, turn: PartialTurn, ask: Ask) -> Spent:
    await _place_system_messages(request, ask)
    return await _extend_chat(request, turn, ask)


async def _place_system_messages(request: Json, ask: Ask) -> None:
    """For some templates, the Responses route gathers all system messages into a first one."""
    if _gathered(_messages_of(request)) is None:
        return
    apart = [{"role": "system", "content": text} for text in ("Be brief", "Be exact")]
    apart.append(_QUESTION)
    question: Json = {"store": False, "max_output_tokens": RESPONSES_HEADROOM + 1}
    question |= {"model": request["model"]} if "model" in request else {}
    inputs = apart, with_one_system_message(apart)
    answers = await all_of(*(ask(ApiFormat.RESPONSES, question | {"input": i}) for i in inputs))
    if _prompt_tokens(answers[0]) == _prompt_tokens(answers[1]):
        request["messages"] = _gathered(request["messages"])


def _gathered(messages: list[Any]) -> list[Any] | None:
    """The messages with one system message at their start, or None if they are so already."""
    given = list(map(decoded, messages))
    gathered = with_one_system_message(given)
    if gathered == given:
        return None
    others = (raw for raw, each in zip(messages, given, strict=True) if each["role"] != "system")
    return [Raw(encode(gathered[0])), *others]


async def _extend_prompt(request: Json, turn: PartialTurn, ask: Ask) -> Spent:
    if not (text := turn.answer):
        return Spent()
    tail = decoded(request["prompt"])[-_PROMPT_TAIL:]
    before, after = await all_of(
        *(ask(ApiFormat.COMPLETIONS, _question(request, prompt=p)) for p in (tail, tail + text))
    )
    request["prompt"] = decoded(request["prompt"]) + text
    return Spent(max(_prompt_tokens(after) - _prompt_tokens(before), 0))


async def _extend_chat(request: Json, turn: PartialTurn, ask: Ask) -> Spent:
    def after(message: Json, **fields: object) -> Awaitable[Json]:
        question = _question(request, messages=[_QUESTION, message], **(_CONTINUE | fields))
        return ask(ApiFormat.CHAT, question)

    if not (turn.answer or turn.reasoning):
        return Spent()
    messages = _messages_of(request)
    if decoded(messages[-1])["role"] == "assistant":  # The client itself began this turn.
        begun = decoded(messages[-1])
        messages[-1] = begun | {"content": begun["content"] + turn.answer}
        before, whole = await all_of(after(begun), after(messages[-1]))
        return Spent(max(_prompt_tokens(whole) - _prompt_tokens(before), 0))
    message = _message(turn.reasoning, "") if turn.reasoning else _message("", turn.answer)
    unparsed = {"separate_reasoning": False, "skip_special_tokens": False}
    bare, continued, closed = await all_of(
        ask(ApiFormat.CHAT, _question(request, messages=[_QUESTION], **unparsed)),
        after(message),
        after(message, continue_final_message=False),
    )
    if _prompt_tokens(continued) == _prompt_tokens(closed):
        # A short thought can be exactly as long as the framing of a new turn. This one cannot.
        other = _message(_LONG_THOUGHT, "It is")
        one, another = await all_of(after(other), after(other, continue_final_message=False))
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
    contents = (decoded(each).get("content") for each in request["messages"])
    if any(part["type"] != "text" for c in contents if isinstance(c, list) for part in c):
        raise CannotContinue(Obstacle.UNSUPPORTED)  # Ids carry no images.
    names = ("messages", "tool_choice", *_PROMPT_FIELDS)
    questions = (
        {name: request[name] for name in names if name in request},
        {"messages": [_QUESTION]},
        {"messages": [_QUESTION, message]} | _CONTINUE,
    )
    with_ids = (_question(request, return_prompt_token_ids=True, **each) for each in questions)
    answers = await all_of(*(ask(ApiFormat.CHAT, question) for question in with_ids))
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
    rendering = {
        name: request[name] for name in (*_RENDERING_FIELDS, *_SALT_FIELDS) if name in request
    }
    return rendering | {"max_tokens": 1, "temperature": 0} | fields


def _prompt_tokens(answer: Json) -> int:
    for name in "prompt_tokens", "input_tokens":
        if tokens := int_field(answer, "usage", name):
            return tokens
    raise CannotContinue(Obstacle.UNSUPPORTED)


EXTENDERS = {
    ApiFormat.CHAT: Extender(_chat_has_room, _extend_chat),
    ApiFormat.MESSAGES: Extender(_chat_has_room, _extend_messages, from_messages),
    ApiFormat.RESPONSES: Extender(_chat_has_room, _extend_responses, from_responses),
    ApiFormat.COMPLETIONS: Extender(
        lambda request, _: isinstance(request["prompt"], str), _extend_prompt
    ),
    ApiFormat.GENERATE: Extender(
        _generation_has_room, _extend_generation, sampling_field="sampling_params"
    ),
}
