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
_LIST_TOKENS = 256
_LONGEST_PAGE = 1024
_SENTENCE_WORDS, _CUE_WORDS = 7, 3
_COPIES = 8


class ProbePrompt(NamedTuple):
    text: str
    ending: str
    """The rest of the last sentence, which the engine should generate."""
    cached_tokens: int
    """The tokens that may come from the cache. The rest are computed and scored."""


def new_prompt(random: Random, page_size: int = 1) -> ProbePrompt:
    """The list fills whole pages, since only those are cached."""
    page_size = min(page_size, _LONGEST_PAGE)
    size = math.ceil(_LIST_TOKENS / page_size) * page_size
    count = math.ceil(size / (_SENTENCE_WORDS + 1))  # A full stop is a token too.
    words = random.sample(WORDS * math.ceil(size / len(WORDS)), count * _SENTENCE_WORDS)
    sentences = [words[start::count] for start in range(count)]
    copied = [
        random.randrange(n * count // _COPIES, (n + 1) * count // _COPIES) for n in range(_COPIES)
    ]
    random.shuffle(copied)
    last = sentences[random.choice([n for n in range(count) if n not in copied])]
    whole = (" ".join(each) + "." for each in (*sentences, *(sentences[n] for n in copied)))
    text = " ".join([*whole, *last[:_CUE_WORDS]])
    return ProbePrompt(text, f" {' '.join(last[_CUE_WORDS:])}.", size)
