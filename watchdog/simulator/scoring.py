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


def _copy(words: list[str], end: int, seen: dict[object, int], lost: range) -> tuple[str, float]:
    """The word that the model expects after `words[:end]`, and its logprob."""
    source = seen.get((words[end - 2], words[end - 1]), end)
    source = source if source < end - 1 else seen.get(words[end - 1], end)
    if source >= end - 1 or source in lost or source + 1 in lost:
        return "the", _UNEXPECTED
    match = 1
    while match < min(3, source + 1) and words[source - match] == words[end - 1 - match]:
        match += 1
    return words[source + 1], _BY_MATCH[match]


def score(
    words: list[str], start: int, new_tokens: int, lost: range, lost_in_decode: range
) -> tuple[list[tuple[float, str]], list[tuple[float, str]]]:
    """The logprobs of the words after `start`, and the generated words with theirs."""
    seen: dict[object, int] = {}
    for place in reversed(range(len(words))):
        seen[words[place]] = seen[words[place - 1], words[place]] = place
    scored = []
    for place in range(start + 1, len(words)):
        expected, logprob = _copy(words, place, seen, lost)
        scored.append((logprob if expected == words[place] else _UNEXPECTED, words[place]))
    words, generated = list(words), []
    for step in range(new_tokens):
        word, logprob = _copy(words, len(words), seen, (step and lost_in_decode) or lost)
        words.append(word)
        generated.append((logprob, word))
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
