"""Tokenizes and scores real turns, as an audit asks.

A message's first token stands for its text, so the ids of a prompt find the entries that its
messages left in the prefix cache. Every token is the model's first choice, unless a fault made it.
"""

import json
import zlib
from collections import OrderedDict
from random import Random
from typing import Any

from .faults import meets_conditions
from .journal import Entry
from .prompt import ParsedPrompt, message_id
from .reply import ScriptedReply, count_tokens, split, token_id
from .scheduler import Scheduler
from .scoring import FAKE_TRANSFER

_VOCABULARY = 128_000
_REMEMBERED = 100_000
_STALE_SHIFT, _UNLIKELY = 1.0, -16.0


def tokenize(request: dict[str, Any]) -> list[int]:
    if request.get("add_special_tokens") is False:
        return [token_id(piece) for piece in split(request["prompt"])]
    parts = (
        json.dumps(m, ensure_ascii=False) for m in request.get("messages") or [request["prompt"]]
    )
    return [token for p in parts for token in (message_id(p), *range(1, count_tokens(len(p))))]


class TurnScorer:
    def __init__(self, seed: int, scheduler: Scheduler) -> None:
        self._random, self._scheduler = Random(f"turns {seed}"), scheduler
        self._torn: OrderedDict[int, None] = OrderedDict()
        """The last messages of the turns whose answers came after a torn transfer."""

    def serve(self, prompt: ParsedPrompt, entry: Entry, reply: ScriptedReply) -> ScriptedReply:
        """Apply the cache's and the transfer's faults to a client's turn."""
        faults, random = self._scheduler.faults, self._random
        if prompt.is_probe or not meets_conditions(faults, prompt, entry):
            return reply
        keys = prompt.cache_keys
        is_stale = entry.cached_tokens and random.random() < faults.stale_share
        if is_stale and prompt.tokens > faults.stale_above:
            self._scheduler.spoilt.add(keys[-1])
        if faults.torn_transfer_share and random.random() < faults.torn_transfer_share:
            self._torn[message_id(prompt.parts[-1])] = None
            if len(self._torn) > _REMEMBERED:
                self._torn.popitem(last=False)
        if self._scheduler.spoilt.isdisjoint(keys):
            return reply
        entry.kind = "stale"
        return reply if reply.if_stale is None else ScriptedReply(reply.if_stale)

    def answer(self, prompt: ParsedPrompt, entry: Entry) -> dict[str, Any]:
        scheduler, faults, ids = self._scheduler, self._scheduler.faults, prompt.body["input_ids"]
        start = prompt.fields.logprob_start_len or 0
        firsts = [place for place, token in enumerate(ids[: start + 1]) if token >= _VOCABULARY]
        key, cached, spoilt = prompt.cache_root, 0, False
        inserts = prompt.body.get("bootstrap_host") != FAKE_TRANSFER
        for first, end in zip(firsts, [*firsts[1:], start], strict=False):
            key = hash((key, ids[first]))
            if scheduler.use_prefix(key, insert=inserts) is not None:
                cached, spoilt = end, spoilt or key in scheduler.spoilt
        entry.cached_tokens = cached
        may_be_stale = cached > faults.stale_above and meets_conditions(faults, prompt, entry)
        is_stale = may_be_stale and self._random.random() < faults.stale_share
        is_torn = bool(firsts) and ids[firsts[-1]] in self._torn
        scored, best = [], []
        for place, token in enumerate(ids[start + 1 :]):
            logprob = -(zlib.crc32(str(token).encode()) % 100) / 50
            shift = _STALE_SHIFT * (place % 2) * (spoilt + 2 * is_stale)
            logprob = min(logprob - shift + self._random.gauss(0, faults.logprob_noise), 0.0)
            scored.append((_UNLIKELY if is_torn and place else logprob, token, None))
            best.append([(logprob, 0 if is_torn and place else token, None)])
        meta = {
            "finish_reason": {"type": "length", "length": 1},
            "prompt_tokens": len(ids),
            "weight_version": "default",
            "input_token_logprobs": [(None, ids[start], None), *scored],
            "input_top_logprobs": [None, *best],
            "completion_tokens": 1,
            "cached_tokens": cached,
        }
        return {"text": "", "output_ids": [0], "meta_info": meta}
