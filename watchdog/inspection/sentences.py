"""What counts as a sentence, by form alone and in any script."""

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}"
"""The scripts that put no space between words."""
_STOP = r"(?!\.\w)[\p{Sentence_Terminal}…]"
_WORD = r"[\p{L}\p{M}]{1,40}+"
_NEXT_WORD = rf"(?:,? |['’]){_WORD}"
SENTENCE = regex.compile(
    rf"(?<![\p{{L}}\p{{M}}]){_WORD}(?:(?:{_NEXT_WORD}){{2,}}+(?:{_STOP})?|{_NEXT_WORD}{_STOP})"
    rf"|[{_UNSPACED}](?:[{_UNSPACED}]{{3,}}+(?:{_STOP})?|[{_UNSPACED}]{{1,2}}{_STOP})"
)
"""Three words in a row, or two before a full stop. Without spaces, it takes four letters or two."""
_END = regex.compile(
    rf"(?:\A|\n|(?:{_STOP}|[:：]|\p{{Extended_Pictographic}})[)\"”’*]{{0,3}})[^\S\n]*\Z"
)


def ends_sentence(preceding: str) -> bool:
    """Whether what comes next begins a line or a sentence, and so is no part of the last one."""
    return _END.search(preceding[-24:]) is not None
