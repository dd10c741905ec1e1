"""What an engine produced for one choice, independent of the API format."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct


class Finish(StrEnum):
    """Why the output ended."""

    STOP = "stop"
    TOOL_CALLS = "tool_calls"
    LENGTH = "length"
    INTERRUPTED = "interrupted"
    """Aborted, filtered or disconnected by either side, so missing output is not a fault."""

    @property
    def normal(self) -> bool:
        """Whether the model itself chose to end."""
        return self in _NORMAL


_NORMAL = frozenset((Finish.STOP, Finish.TOOL_CALLS))


class Call(NamedTuple):
    """A tool call. Its arguments are JSON text."""

    name: str
    arguments: str


class ChoiceUsage(Struct, frozen=True, gc=False):
    """Token counts of this choice alone; None where they are unknown or shared among choices."""

    completion_tokens: int | None = None
    reasoning_tokens: int | None = None


NO_USAGE = ChoiceUsage()


class Output(Struct, frozen=True, gc=False):
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    finish: Finish = Finish.STOP
    usage: ChoiceUsage = NO_USAGE
