"""Exempts output that is echoed from the prompt."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property

from ..common.slices import in_pieces, pause_point
from .context import Context
from .markup.echoes import Held, PromptCalls

_ESCAPES = re.compile(r"\\[nrt]|\\")
_MAX_LOOKUPS = 512


class PromptExemptions:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._known: dict[str, int] = {}

    def echoed(self, text: str) -> bool:
        """Whether the prompt, less the assistant's turns, holds this text in any spacing."""
        key = _normalized(text)[:4096]
        return bool(key and self._look_up(key, lambda: self._holds_text(key)))

    def holds_call(self, name: str, arguments: Mapping[str, object]) -> Held:
        """Whether the prompt, less the assistant's turns, holds this call in any spelling."""
        key = f"\0{name} {arguments}"
        return Held(self._look_up(key, lambda: self._calls.hold(name, arguments)))

    def _look_up(self, key: str, search: Callable[[], int]) -> int:
        if key not in self._known and not self.exhausted:
            pause_point()
            self._known[key] = search()
        return self._known.get(key, 0)

    @property
    def exhausted(self) -> bool:
        """Whether the lookup limit, which keeps the work linear, has been reached. Echoes can no
        longer be recognised after that, so no more calls may be salvaged."""
        return len(self._known) >= _MAX_LOOKUPS

    def _holds_text(self, key: str) -> bool:
        for message in self._echoable:
            pause_point()
            if key in message:
                return True
        return False

    @cached_property
    def _echoable(self) -> list[str]:
        return ["".join(map(_normalized, in_pieces(message))) for message in self._messages]

    @cached_property
    def _calls(self) -> PromptCalls:
        return PromptCalls(self._messages)

    @property
    def _messages(self) -> list[str]:
        prompt = self.context.prompt
        return [*prompt.system, *prompt.user, *prompt.tool, *prompt.tool_descriptions]


def _normalized(text: str) -> str:
    if "\\" in text:
        text = _ESCAPES.sub("", text.replace("\\uff5c", "｜").replace("\\u2581", "▁"))
    return "".join(text.split())
