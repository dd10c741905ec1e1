"""The five API formats, and the table of all that differs between them.

A new format is a member of `ApiFormat`, a module with its reader, and an entry in `_SPECS`. How a
cut stream is continued in it is in `relay/continuation/extending.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from . import chat, generate, messages, responses, sse
from .decoding import Json
from .reading import Reader
from .writing import Writer

CHAT_PATH = b"/v1/chat/completions"


@dataclass(frozen=True, slots=True)
class FormatSpec:
    routes: tuple[str, ...]
    reader: Callable[[], Reader]
    has_output: Callable[[bytes], bool]
    """Whether complete frames carry some of the answer, and do not only open the stream."""
    writer: Callable[[], Writer] | None = None
    """None for a raw format, which has no calls or reasoning to rewrite."""
    error: Callable[[int, str, str], Json] = chat.error
    """Makes the body of an error from its status, its code and its message."""
    error_frame: Callable[[Json, int], bytes] = lambda error, _: sse.frame(error)
    """Makes a frame from such a body and the number of the stream's next event."""
    sends_deltas: bool = True
    has_blocks: bool = False
    """Its stream opens and closes numbered blocks of content."""
    repeats_id: bool = True
    """Later frames repeat the id that the first frame of a stream gave."""
    stores_turns: bool = False
    """The engine may keep the response, so that a later request can refer to it."""
    has_builtin_tools: bool = False
    """A tool whose type is not `function` is run by the engine, and takes no JSON arguments."""
    prompt_field: str = "prompt"
    """Where a request of a raw format has its text."""
    default_limit: tuple[str, int] | None = None
    """The token limit's field, and the value that the engine takes if a request lacks it."""
    salt_fields: tuple[str, ...] = ("cache_salt",)
    """The fields that separate entries of the prefix cache. Messages has none before SGLang 1.0."""
    router_drops_salt: bool = False
    """SGLang's router passes on none of those fields."""


class ApiFormat(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    GENERATE = "generate"
    RESPONSES = "responses"
    MESSAGES = "messages"

    @cached_property
    def spec(self) -> FormatSpec:
        return _SPECS[self]

    @cached_property
    def path(self) -> str:
        return _SPECS[self].routes[0].split()[1]

    @cached_property
    def raw(self) -> bool:
        """Whether the model's text is returned as it is, with no reasoning or tool-call parser."""
        return _SPECS[self].writer is None

    @cached_property
    def sends_deltas(self) -> bool:
        """Whether each event is sure to hold new text only, and not all the text so far."""
        return _SPECS[self].sends_deltas

    def new_writer(self) -> Writer:
        writer = _SPECS[self].writer
        assert writer, "a raw format is never rewritten"
        return writer()


_SPECS = {
    ApiFormat.CHAT: FormatSpec(
        ("POST /v1/chat/completions", "POST /invocations"),
        chat.ChatReader,
        chat.has_output,
        chat.ChatWriter,
        router_drops_salt=True,
    ),
    ApiFormat.COMPLETIONS: FormatSpec(
        ("POST /v1/completions",),
        chat.ChatReader,
        chat.has_output,
        default_limit=("max_tokens", 16),
    ),
    ApiFormat.GENERATE: FormatSpec(
        ("POST /generate", "PUT /generate"),
        generate.GenerateReader,
        lambda frames: bool(sse.payload(frames)),
        sends_deltas=False,
        prompt_field="text",
        default_limit=("max_new_tokens", 128),
        salt_fields=("cache_salt", "extra_key"),  # The router keeps only the second.
    ),
    ApiFormat.RESPONSES: FormatSpec(
        ("POST /v1/responses",),
        responses.ResponsesReader,
        sse.has_event_besides(
            "response.created", "response.queued", "response.in_progress", "ping"
        ),
        responses.ResponsesWriter,
        error_frame=responses.error_frame,
        has_blocks=True,
        stores_turns=True,
        has_builtin_tools=True,
        router_drops_salt=True,
    ),
    ApiFormat.MESSAGES: FormatSpec(
        ("POST /v1/messages",),
        messages.MessagesReader,
        sse.has_event_besides("message_start", "ping"),
        messages.MessagesWriter,
        error=messages.error,
        error_frame=lambda error, _: sse.named_frame(error),
        has_blocks=True,
        repeats_id=False,
        router_drops_salt=True,
    ),
}
_ROUTES = {tuple(route.split()): api for api in ApiFormat for route in api.spec.routes}


def api_for(method: str, path: str) -> ApiFormat | None:
    """The format of a route, or None if it generates nothing. The path may carry a query."""
    return _ROUTES.get((method, path)) or _ROUTES.get((method, path.partition("?")[0].rstrip("/")))
