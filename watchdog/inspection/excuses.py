"""What the request explains: text that is echoed from it, and repetition that it asks for."""

import re
from functools import cached_property

from .context import Context

_ESCAPES = re.compile(r"\\[nrt]|\\")
_NUMBER = re.compile(r"\d{1,3}(?:[,. ]\d{3})+|\d{1,7}")
_NUMBER_WORDS = {
    10: "ten|dozen|十",
    90: "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety",
    900: "hundred|百|cent\\b|cien|hundert|сто\\b",
    9000: "thousand|千|mille|mil\\b|tausend|тысяч|forever|endless|as many times|until",
}
_REPEAT = re.compile(
    r"repeat|repit|répét|ripet|wiederhol|повтор|重复|重複|繰り返|반복|over and over|copies"
    r"|identical"
    r"|times\b|\d ?[x×]\b|[x×] ?\d|fois|veces|vezes|volte|\d[ -]?mal\b|раз\b|[遍次回번]",
    re.I,
)
_ABOUT_ENCODING = re.compile(
    r"mojibake|garbled|encod(?:ing|ed)|tokeni[sz]|\bBPE\b|zalgo|gibberish|unicode|乱码|文字化け",
    re.I,
)
_ASK = 2000
"""Characters read from each end of the last user message; an instruction is rarely between."""
_MAX_LOOKUPS = 512


class Excuses:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[str, bool] = {}

    def echoed(self, text: str) -> bool:
        """Whether a user or tool message holds this text, whatever its spacing and escaping."""
        key = _bare(text)[:4096]
        if key not in self._known and len(self._known) < _MAX_LOOKUPS:
            self._known[key] = bool(key) and key in self._given
        return self._known.get(key, False)

    @property
    def exhausted(self) -> bool:
        """No more lookups are made, which keeps the work linear; nothing new may become a call."""
        return len(self._known) >= _MAX_LOOKUPS

    def asked_for(self, repeats: int, *, any_count: bool) -> bool:
        """Whether the user asked for about this many. With `any_count`, a number is enough."""
        ask = self._ask
        if not (any_count or _REPEAT.search(ask)):
            return False
        counts = [int(re.sub(r"\D", "", number)) for number in _NUMBER.findall(ask)]
        counts += [n for n, words in _NUMBER_WORDS.items() if re.search(words, ask, re.I)]
        most = max(counts, default=0)
        squared = any_count and re.search(r"\d ?(?:[x×*]|by) ?\d", ask)
        return repeats <= 2 * (most * most if squared else most)

    @property
    def about_encoding(self) -> bool:
        return _ABOUT_ENCODING.search(self._ask) is not None

    @cached_property
    def _ask(self) -> str:
        last = "".join(self._context.prompt.user[-1:])
        return last if len(last) <= 2 * _ASK else last[:_ASK] + last[-_ASK:]

    @cached_property
    def _given(self) -> str:
        prompt = self._context.prompt
        return _bare("\0".join([*prompt.user, *prompt.tool]))


def _bare(text: str) -> str:
    if "\\" in text:
        text = _ESCAPES.sub("", text.replace("\\uff5c", "｜").replace("\\u2581", "▁"))
    return "".join(text.split())
