"""Tests whether a fresh salt reaches the engine, as `replay` and repair's retry need it to."""

import secrets

from ...wire.cache_use import CacheReporting, CacheUse
from ...wire.routes import ApiFormat
from ..trials.cache import COUNT_FIX, SALT_FIX, warm
from ..trials.sender import Sender
from ..trials.workload import CHAT_PATH, chat_request
from .flag_checks import Check, Level

_NAME = "cache_salt"
_PROMPT_WORDS = 320
"""An engine caches only whole pages, which hold up to 256 tokens."""


async def check_salt(sender: Sender, url: str, model: str | None) -> Check:
    """Repeat a prompt until it is cached, and then see whether it still is under fresh salts."""
    prompt = f"Cache test {secrets.token_hex(4)}. Answer OK.{' word' * _PROMPT_WORDS}"
    request, reporting = chat_request(model, prompt, max_tokens=1), CacheReporting()
    warm_ups = await warm(sender, url, CHAT_PATH, request)
    if (last := warm_ups[-1]).judgement is None:
        return _untested(f"a request failed ({last.problem})")
    if (use := reporting.read(ApiFormat.CHAT, last.judgement.usage)) is CacheUse.MISS:
        return _untested("a repeated prompt was never cached")
    if use is CacheUse.UNKNOWN:
        summary = "No count of cached tokens is reported, so replay cannot confirm a cache bypass."
        return Check(_NAME, Level.WARNING, summary, COUNT_FIX)
    # One miss may only mean that another replica answered, so ask more often than a hit took.
    uses = set()
    for _ in range(len(warm_ups) + 1):
        sent = await sender.send(url, CHAT_PATH, request, salted=True)
        if sent.judgement is None:
            return _untested(f"a salted request failed ({sent.problem})")
        uses.add(reporting.read(ApiFormat.CHAT, sent.judgement.usage))
    if CacheUse.HIT in uses:
        summary = (
            "A request with a fresh salt had cached tokens, so neither replay nor a retry can "
            "bypass the cache."
        )
        fix = f"{SALT_FIX} A decode server needs one too if it has a prefix cache of its own."
        return Check(_NAME, Level.WARNING, summary, fix)
    if CacheUse.UNKNOWN in uses:
        return _untested("a salted request came back without its usage")
    summary = "A fresh salt reaches the engine, so replay and retries can bypass the cache."
    return Check(_NAME, Level.OK, summary)


def _untested(why: str) -> Check:
    return Check(_NAME, Level.SKIPPED, f"Whether a salt reaches the engine is unknown: {why}.")
