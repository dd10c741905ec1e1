"""What inspection needs to know about the request, read only when it is needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from .calls.schemas import ToolSchema, read_schema
from .served_model import ServedModel


@dataclass(frozen=True, slots=True)
class DeclaredTools:
    """The tools of a request, and the rules for calling them."""

    tools: Mapping[str, bytes] = field(default_factory=dict)
    """Each declared name with its schema as JSON; empty bytes where it has none."""
    allowed: frozenset[str] | None = None
    """The names that `tool_choice` permits: None for all of them, empty for `none`."""
    parallel: bool = True
    structured: bool = False
    """The client asked for a JSON answer, so bare JSON is never a call."""
    known: bool = True
    """False if the request is not available, so no tool name can be reported as undeclared."""

    def schema(self, name: str) -> ToolSchema:
        return read_schema(self.tools.get(name, b""))

    def permits(self, name: str) -> bool:
        """Whether a call to this tool may be delivered."""
        return name in self.tools and (self.allowed is None or name in self.allowed)


@dataclass(frozen=True, slots=True)
class Prompt:
    """The text of the request's messages by role, oldest first."""

    system: Sequence[str] = ()
    user: Sequence[str] = ()
    tool: Sequence[str] = ()
    assistant: Sequence[str] = ()
    tool_descriptions: Sequence[str] = ()


class Context:
    """What is known of one request. All its choices share it.

    The tools, the prompt and the model are read at most once, and for most responses never. `raw`
    marks a route on which no parser runs, so that markup is expected.
    """

    def __init__(
        self,
        declared: Callable[[], DeclaredTools] = DeclaredTools,
        prompt: Callable[[], Prompt] = Prompt,
        model: Callable[[], ServedModel] = ServedModel,
        *,
        raw: bool = False,
    ) -> None:
        self._read_declared = declared
        self._read_prompt = prompt
        self._read_model = model
        self.raw = raw

    @cached_property
    def declared(self) -> DeclaredTools:
        return self._read_declared()

    @cached_property
    def prompt(self) -> Prompt:
        return self._read_prompt()

    @cached_property
    def model(self) -> ServedModel:
        return self._read_model()
