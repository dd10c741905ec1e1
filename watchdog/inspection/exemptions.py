"""Exempts output that the request explains, such as text that is echoed from it."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property

from ..common.slices import in_pieces, pause_point
from .context import Context
from .markup.echoes import PromptCalls

_ESCAPES = re.compile(r"\\[nrt]|\\")
_ABOUT_TOKENS = re.compile(r"tokeni[sz]|\bBPE\b|zalgo|gibberish", re.I)
_ABOUT_ENCODING = re.compile(r"mojibake|garbled|encod(?:ing|ed)|unicode|乱码|文字化け", re.I)
_END_CHARS = 2000
"""Characters read from each end of the last user message, where instructions usually are."""
_MAX_LOOKUPS = 512


class PromptExemptions:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._known: dict[str, bool] = {}

    def echoed(self, text: str) -> bool:
        """Whether the prompt, less the assistant's turns, holds this text in any spacing."""
        key = _normalized(text)[:4096]
        return self._look_up(key, lambda: bool(key) and self._holds_text(key))

    def holds_call(self, name: str, arguments: Mapping[str, object]) -> bool:
        """Whether the prompt, less the assistant's turns, holds this call in any spelling."""
        return self._look_up(f"\0{name} {arguments}", lambda: self._calls.hold(name, arguments))

    def _look_up(self, key: str, search: Callable[[], bool]) -> bool:
        if key not in self._known and not self.exhausted:
            pause_point()
            self._known[key] = search()
        return self._known.get(key, False)

    @property
    def exhausted(self) -> bool:
        """Whether the lookup limit, which keeps the work linear, has been reached. Echoes can no
        longer be recognised after that, so no more calls may be salvaged."""
        return len(self._known) >= _MAX_LOOKUPS

    def about_encoding(self, *, byte_level: bool) -> bool:
        """Whether the user asks about garbled text, so that an answer may well show some."""
        topics = [_ABOUT_TOKENS] if byte_level else [_ABOUT_TOKENS, _ABOUT_ENCODING]
        return any(topic.search(self._instruction) for topic in topics)

    @cached_property
    def _instruction(self) -> str:
        last = "".join(self.context.prompt.user[-1:])
        return last if len(last) <= 2 * _END_CHARS else last[:_END_CHARS] + last[-_END_CHARS:]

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
