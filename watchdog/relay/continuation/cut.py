"""Decides whether a stream that was cut can be continued, from its request and what was sent."""

from typing import NamedTuple

from ...common.slices import pause_point
from ...inspection.degeneration.repetition import without_repeats
from ...inspection.judge.observer import Judge
from ...wire.decoding import Json, Unreadable, decode_request, encode
from ...wire.grammars import has_grammar
from ...wire.request import ApiRequest
from ...wire.routes import ApiFormat
from .delivered import Delivered, PartialTurn
from .extending import EXTENDERS
from .joining import replayed
from .obstacles import CannotContinue, Obstacle

_NOT_CARRIED = (
    "echo", "suffix", "return_logprob", "return_hidden_states", "return_routed_experts",
    "return_output_ids_in_sglext", "return_token_ids", "input_embeds", "session_params", "task",
)  # fmt: skip
"""With these, the prompt or the response depends on more than the text that the client has."""
_PARSERS_WITH_A_GRAMMAR = ("glm47",)
"""SGLang constrains every request that has tools if it uses one of these tool-call parsers."""


class Cut(NamedTuple):
    """A stream that can be continued."""

    api: ApiFormat
    """The format in which the engine is asked to continue."""
    request: bytes
    """The client's request in that format."""
    turn: PartialTurn
    client_api: ApiFormat


def examine(
    api: ApiFormat,
    body: bytes,
    delivered: Delivered,
    judge: Judge,
    tool_parser: str = "",
    loop_period: int = 0,
) -> Cut:
    """Raises `CannotContinue`. With a `loop_period`, the answer goes on from its first copy.

    `api` is the format of `body`, which is not the client's if an earlier cut has translated it.
    """
    turn, extender = delivered.partial_turn(), EXTENDERS[api]
    # A model that is shown its own repeats goes on repeating, even with a correct cache.
    turn = turn._replace(answer=without_repeats(turn.answer, loop_period))
    try:
        pause_point()
        request = decode_request(body)
        pause_point()
        if extender.as_chat:
            request = extender.as_chat(request)
            api, body = ApiFormat.CHAT, encode(request)
            pause_point()
        if ApiRequest(api, body).choices > 1 or (request.get("best_of") or 1) > 1:
            raise CannotContinue(Obstacle.SEVERAL_CHOICES)
        if any(map(request.get, _NOT_CARRIED)) or not extender.has_room(request, turn):
            raise CannotContinue(Obstacle.UNSUPPORTED)
        if turn.answer and _is_constrained(request, turn, tool_parser):
            raise CannotContinue(Obstacle.GRAMMAR)
    except (Unreadable, LookupError, TypeError, AttributeError):
        # The engine took the request, but its shape is not the one that is known here.
        raise CannotContinue(Obstacle.UNSUPPORTED) from None
    observer = judge.observer(api, body, "text/event-stream")
    for frame in replayed(api, turn):
        pause_point()
        observer.feed(frame)
    if any(not finding.doubtful for finding in observer.finish(complete=False).findings):
        raise CannotContinue(Obstacle.BAD_TEXT)
    return Cut(api, body, turn, delivered.api)


def _is_constrained(request: Json, turn: PartialTurn, tool_parser: str) -> bool:
    if has_grammar(request):
        return True
    if not (tools := request.get("tools")) or request.get("tool_choice") == "none":
        return False
    # A strict tool's grammar begins with its call, but only after it has seen the thought end.
    strict = turn.reasoning and any(tool["function"].get("strict") for tool in tools)
    return bool(strict or tool_parser in _PARSERS_WITH_A_GRAMMAR)
