"""What an engine produced for one choice, in no API's format."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Finish(StrEnum):
    """Why the output ended."""

    STOP = "stop"
    TOOL_CALLS = "tool_calls"
    LENGTH = "length"
    INTERRUPTED = "interrupted"
    """Aborted, filtered or cut by either side, so that what is missing proves nothing."""

    @property
    def normal(self) -> bool:
        """Whether the model itself chose to end."""
        return self is Finish.STOP or self is Finish.TOOL_CALLS


class Call(NamedTuple):
    """A tool call. Its arguments are JSON text."""

    name: str
    arguments: str


class Usage(NamedTuple):
    """Token counts of this choice alone; None where they are unknown or shared among choices."""

    completion_tokens: int | None = None
    reasoning_tokens: int | None = None


NO_USAGE = Usage()


@dataclass(frozen=True, slots=True)
class Output:
    """One whole choice."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    finish: Finish = Finish.STOP
    usage: Usage = NO_USAGE
