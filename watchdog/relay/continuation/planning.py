"""Writes the request that continues a cut stream. No I/O.

Hundreds of streams may wait for the engine's answers at once, and decoded text can take four times
its size. So the bulk of the request stays raw, and is decoded only between two waits.
"""

from typing import NamedTuple

from ...wire.decoding import Json, encode, fields_of
from .cut import Cut
from .extending import EXTENDERS, Ask, decoded
from .joining import Spent

_LIMITS = ("max_tokens", "max_completion_tokens", "max_new_tokens")
_MINIMUMS = ("min_tokens", "min_new_tokens")
_SHORT = 1024


class ContinuationPlan(NamedTuple):
    body: bytes
    spent: Spent


async def plan(cut: Cut, ask: Ask) -> ContinuationPlan:
    """Raises `CannotContinue`, and whatever `ask` raises."""
    fields, extender = fields_of(cut.request), EXTENDERS[cut.client_api]
    request = {name: raw if len(raw) > _SHORT else decoded(raw) for name, raw in fields.items()}
    request.pop("rid", None)  # The first request's id may still be live, and must be unique.
    spent = await extender.extend(request, cut.turn, ask)
    sampling = request
    if nested := extender.sampling_field:
        sampling = request[nested] = decoded(request.get(nested)) or {}
    if default := cut.api.spec.default_limit:
        sampling.setdefault(*default)
    exhausted = _deduct(sampling, spent.tokens)
    return ContinuationPlan(encode(request), spent._replace(exhausted=exhausted))


def _deduct(sampling: Json, tokens: int) -> bool:
    """Take the tokens off the request's limits. True if none is left to generate."""
    limits = [name for name in _LIMITS if type(sampling.get(name)) is int]
    exhausted = bool(limits) and 0 < sampling[limits[-1]] <= tokens
    for name in limits:
        sampling[name] = max(sampling[name] - tokens, 1)
    for name in _MINIMUMS:
        if type(sampling.get(name)) is int:
            sampling[name] = max(sampling[name] - tokens, 0)
    return exhausted
