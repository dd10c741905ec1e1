"""Warms an engine's prefix cache, and says what to do if its bypass cannot be confirmed."""

from .conditions import Condition
from .load import apply_condition
from .sender import Sender, Sent
from .workload import Request

SALT_FIX = (
    "SGLang's router drops cache_salt. Give each engine or prefill server behind it a relay "
    "(`listen`), and start the router with those addresses; a relay puts the salt back."
)
COUNT_FIX = "Start the engine with --enable-cache-report; on a pair, both servers."
_MAX_WARM_UPS = 9
"""With eight replicas or DP ranks that take turns, the ninth request finds a warm cache."""


async def warm(sender: Sender, upstream: str, path: str, request: Request) -> list[Sent]:
    """Repeat a request until it has cached tokens, or fails. Returns every result."""
    request, results = apply_condition(Condition(upstream), request, path), []
    for _ in range(_MAX_WARM_UPS):
        results.append(sent := await sender.send(upstream, path, request))
        if sent.judgement is None or sent.judgement.usage.cached_tokens:
            break
    return results
