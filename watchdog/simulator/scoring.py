"""Answers a request for a prompt's logprobs, as a model that can only copy from its prompt.

Each word and each full stop is one token. The model expects a word that has followed the same
words before, unless a fault keeps it from reading that place.
"""

from random import Random
from typing import Any

from .faults import meets_conditions
from .journal import Entry
from .prompt import ParsedPrompt
from .reply import token_id
from .scheduler import Scheduler

_UNEXPECTED = -8.0
_BY_MATCH = (_UNEXPECTED, -1.5, -0.1, -0.02)
"""The logprob of a copied word, by how many words before it match."""
FAKE_TRANSFER = "2.2.2.2"
"""SGLang caches no request that names this host."""


def words_of(text: str) -> list[str]:
    return text.replace(".", " .").split()


class _Context:
    """The words so far. Prefill and decode both read from it, so they cannot disagree."""

    def __init__(self, words: list[str]) -> None:
        self._words: list[str] = []
        self._first_places: dict[tuple[str, ...], int] = {}
        """Where each word, and each pair of words, first ended."""
        for word in words:
            self.append(word)

    def append(self, word: str) -> None:
        place = len(self._words)
        self._words.append(word)
        self._first_places.setdefault((word,), place)
        self._first_places.setdefault(tuple(self._words[-2:]), place)

    def expected(self, lost: range) -> tuple[float, str]:
        """The logprob of the word that the model expects next, and that word."""
        words, last = self._words, len(self._words) - 1
        source = self._first_places[tuple(words[-2:])]
        source = source if source < last else self._first_places[(words[last],)]
        if source == last or source in lost or source + 1 in lost:
            return _UNEXPECTED, "the"
        match = 1
        while match < min(3, source + 1) and words[source - match] == words[last - match]:
            match += 1
        return _BY_MATCH[match], words[source + 1]


def score(
    words: list[str], start: int, new_tokens: int, lost: range, lost_in_decode: range
) -> tuple[list[tuple[float, str]], list[tuple[float, str]]]:
    """The logprobs of the words after `start`, and the generated words with theirs."""
    context, scored, generated = _Context(words[: start + 1]), [], []
    for word in words[start + 1 :]:
        logprob, expected = context.expected(lost)
        scored.append((logprob if expected == word else _UNEXPECTED, word))
        context.append(word)
    for step in range(new_tokens):
        logprob, word = context.expected((step and lost_in_decode) or lost)
        generated.append((logprob, word))
        context.append(word)
    return scored, generated


class Scorer:
    def __init__(self, seed: int, mode: str, scheduler: Scheduler) -> None:
        self._random, self._mode, self._scheduler = Random(f"scores {seed}"), mode, scheduler

    def answer(self, prompt: ParsedPrompt, entry: Entry) -> dict[str, Any]:
        """Reads the rank from `entry`, and writes the cached tokens and the kind of turn to it."""
        faults = self._scheduler.faults
        words, fields, random = words_of(prompt.text), prompt.fields, self._random
        start = min(fields.logprob_start_len or 0, len(words) - 1)
        prefix = hash((fields.cache_salt, fields.extra_key, entry.rank, *words[:start]))
        is_cacheable = prompt.body.get("bootstrap_host") != FAKE_TRANSFER
        idle = self._scheduler.use_prefix(prefix) if is_cacheable else None
        entry.cached_tokens = cached = 0 if idle is None else start
        on_host = idle is not None and faults.host_after is not None and idle > faults.host_after
        eligible = meets_conditions(faults, prompt, entry)
        part = range(round(start * (1 - faults.stale_part)), start)
        may_be_stale = eligible and cached > faults.stale_above
        may_be_stale &= on_host or faults.host_after is None
        stale = may_be_stale and random.random() < faults.stale_share
        torn = eligible and random.random() < faults.torn_transfer_share
        most = 1 if self._mode == "prefill" else prompt.max_tokens or 1
        scored, generated = score(
            words, start, most, part if stale else range(0), range(start if torn else 0)
        )
        entry.kind = "stale" if stale or torn else "healthy"

        def listed(pairs: list[tuple[float, str]]) -> list[tuple[float | None, int, None]]:
            noisy = ((p + random.gauss(0, faults.logprob_noise), word) for p, word in pairs)
            return [(min(logprob, 0.0), token_id(word), None) for logprob, word in noisy]

        inputs = [(None, token_id(words[start]), None), *listed(scored)]
        tiers = {"device": 0 if on_host else cached, "host": cached if on_host else 0}
        meta = {
            "finish_reason": {"type": "length", "length": most},
            "prompt_tokens": len(words),
            "weight_version": "default",
            "input_token_logprobs": [] if self._mode == "decode" else inputs,
            "output_token_logprobs": listed(generated),
            "completion_tokens": most,
            "cached_tokens": cached,
            "cached_tokens_details": tiers if cached else None,
        }
        text = "".join(f" {word}" for _, word in generated)
        return {"text": text, "output_ids": [token_id(w) for _, w in generated], "meta_info": meta}
