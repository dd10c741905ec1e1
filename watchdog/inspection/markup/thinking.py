"""Decides whether a special token is a real control token, or is only mentioned. No I/O."""

import re
from dataclasses import dataclass

from ..sentences import ends_sentence
from .position import is_set_apart
from .scanner import SpecialToken, TokenKind

_NAMED = re.compile(r"""(?:[\w,(] |[“‘«「『（(\[]|(?:\A|[\s(\[:])["'*_]{1,3}|<(?:code|b|tt)>)\Z""")
"""The token continues a sentence, or follows an opening quote or bracket."""
LOOKAHEAD = 2
_SENTENCE_GOES_ON = re.compile("\0 [a-z]|[぀-鿿]\0[぀-鿿]")
"""The text around the token, which NUL stands for, reads on as one sentence."""
_XML_ELEMENT = re.compile(r"<[a-z]+\d+>\w")
"""A reserved token such as `<unused1>` is also a valid opening tag."""
_INTRODUCED = re.compile(r"[:：]\s*\Z")
_CLOSERS_OF_DEBRIS = 5
"""A model closes its thinking once. This many closers with no opener are debris."""


@dataclass(slots=True)
class Thinking:
    """Follows the think tags of one text."""

    is_open: bool = False
    _was_named: bool = False
    _lone_closers: int = 0

    @property
    def is_debris(self) -> bool:
        return self._lone_closers >= _CLOSERS_OF_DEBRIS

    def acts(
        self,
        token: SpecialToken,
        following: str,
        *,
        own: bool,
        answer_began: bool,
        after_markup: bool,
    ) -> bool:
        """Take the next token. Returns False if it may be only named, or is not the model's own."""
        goes_on = _SENTENCE_GOES_ON.search(f"{token.preceding[-1:]}\0{following}") is not None
        named = goes_on or (not after_markup and _NAMED.search(token.preceding) is not None)
        named |= bool(following) and is_set_apart(token.preceding.rpartition("\n")[2])
        if token.kind is TokenKind.THINK_OPEN:
            # Thinking comes before the answer. A later opener would hide the rest of it.
            acts = own and not (answer_began or goes_on)
            self.is_open, self._was_named = self.is_open or acts, self._was_named or not acts
            return acts
        if token.kind is not TokenKind.THINK_CLOSE:
            return own and not (named or _XML_ELEMENT.match(token.text + following))
        if self.is_open and own:
            self.is_open = False
            return True
        self._lone_closers += not (named or self._was_named)
        alone = own and (after_markup or ends_sentence(token.preceding))
        return alone and not (named or self._was_named or _INTRODUCED.search(token.preceding))
