"""What a response says, independent of the API format. A whole response is a list of these."""

from msgspec import Struct


class FinishReason:
    """The values of `Stop.reason` that all formats share. Any other is the engine's own word."""

    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"


class Text(Struct, gc=False):
    choice: int
    text: str
    reasoning: bool = False


class CallDelta(Struct, gc=False):
    """Part of a tool call. `index` numbers the choice's calls from 0, whatever the engine sent."""

    choice: int
    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


class Opaque(Struct, gc=False):
    """Output that is neither text nor a function call, such as a built-in tool's."""

    choice: int


class ChoiceStop(Struct, gc=False):
    choice: int
    reason: str
    by_stop_string: bool = False


class Usage(Struct, frozen=True, gc=False):
    """Token counts of the whole response; None where the engine gave none."""

    prompt_tokens: int | None = None
    """Includes the cached tokens."""
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None

    @property
    def computed(self) -> int:
        """The tokens that did not come from the cache, as far as the counts tell."""
        prompt = (self.prompt_tokens or 0) - (self.cached_tokens or 0)
        return max(prompt, 0) + max(self.completion_tokens or 0, 0)


class ReportedError(Struct, gc=False):
    """An error that the engine reported in a response with HTTP status 200."""


class Done(Struct, gc=False):
    """The stream's own end marker."""


Delta = Text | CallDelta | Opaque | ChoiceStop | Usage | ReportedError | Done
