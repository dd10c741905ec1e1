"""The prompts that probes send. They hold no client's text.

A prompt is a list of sentences made of random words, followed by copies of sentences from every
part of it. No model can predict the copies without reading the list, and even a very small one can
with it. So their logprobs show whether the cached list is intact. The last copy is left for the
engine to finish, which makes it decode from the list too.
"""

import math
from random import Random
from typing import NamedTuple

from .words import WORDS

ENDING_TOKENS = 5
LONG_LIST_TOKENS = 8192
"""Four times the length up to which a sparse model attends to all, whatever its indexer holds."""
_LIST_TOKENS = 256
_LONGEST_PAGE = 1024
_SENTENCE_WORDS, _CUE_WORDS = 7, 3
_COPIES, _COPIES_IF_SPARSE = 8, 17
"""DeepSeek V4.1 never takes the last 128 tokens of a prompt from its cache."""


class ProbePrompt(NamedTuple):
    text: str
    ending: str
    """The rest of the last sentence, which the engine should generate."""
    cached_tokens: int
    """The tokens that may come from the cache. The rest are computed and scored."""

    @property
    def scored_from(self) -> int:
        """Under EAGLE the cache's keys are pairs of tokens, so a page takes one token more."""
        return self.cached_tokens + 1


def new_prompt(
    random: Random, page_size: int = 1, *, sparse: bool = False, long: bool = False
) -> ProbePrompt:
    """The list fills whole pages, since only those are cached."""
    page_size, copies = min(page_size, _LONGEST_PAGE), _COPIES_IF_SPARSE if sparse else _COPIES
    size = math.ceil((LONG_LIST_TOKENS if long else _LIST_TOKENS) / page_size) * page_size
    count = math.ceil(size / (_SENTENCE_WORDS + 1))  # A full stop is a token too.
    words = random.sample(WORDS * math.ceil(size / len(WORDS)), count * _SENTENCE_WORDS)
    sentences = [words[start::count] for start in range(count)]
    copied = [
        random.randrange(n * count // copies, (n + 1) * count // copies) for n in range(copies)
    ]
    random.shuffle(copied)
    last = sentences[random.choice([n for n in range(count) if n not in copied])]
    whole = (" ".join(each) + "." for each in (*sentences, *(sentences[n] for n in copied)))
    text = " ".join([*whole, *last[:_CUE_WORDS]])
    return ProbePrompt(text, f" {' '.join(last[_CUE_WORDS:])}.", size)
