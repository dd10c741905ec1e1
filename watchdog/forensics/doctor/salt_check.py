"""Tests whether a fresh salt reaches the engine, as `replay` and repair's retry need it to."""

import secrets

from ...wire.cache_salt import Bypass
from ..replay.bypass import COUNT_FIX, SALT_FIX, CacheCounts, overall
from ..trials.sender import Sender
from ..trials.workload import CHAT_PATH
from .flag_checks import Check, Level

_NAME = "cache_salt"
_MAX_WARM_UPS = 9
"""With eight replicas or DP ranks that take turns, the ninth request finds a warm cache."""
_PROMPT_WORDS = 320
"""An engine caches only whole pages, which hold up to 256 tokens."""


async def check_salt(sender: Sender, url: str, model: str | None) -> Check:
    """Repeat a prompt until it is cached, and then see whether it still is under fresh salts."""
    prompt = f"Cache test {secrets.token_hex(4)}. Answer OK.{' word' * _PROMPT_WORDS}"
    request = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 1}
    warm_ups = 0
    while warm_ups < _MAX_WARM_UPS:
        warm_ups += 1
        sent = await sender.send(url, CHAT_PATH, request)
        if sent.judgement is None:
            return _untested(f"a request failed ({sent.problem})")
        if sent.judgement.usage.cached_tokens:
            break
    else:
        if sent.judgement and sent.judgement.usage.cached_tokens == 0:
            return _untested("a repeated prompt was never cached")
        summary = "No count of cached tokens is reported, so replay cannot confirm a cache bypass."
        return Check(_NAME, Level.WARNING, summary, COUNT_FIX)
    # One miss may only mean that another replica answered, so ask more often than a hit took.
    counts = CacheCounts()
    for _ in range(warm_ups + 1):
        sent = await sender.send(url, CHAT_PATH, request, salted=True)
        if sent.judgement is None:
            return _untested(f"a salted request failed ({sent.problem})")
        counts.add(sent.judgement.usage)
    return _finding(overall(counts.judge(engine_counts=True)))


def _finding(bypass: Bypass) -> Check:
    if bypass is Bypass.CONFIRMED:
        summary = "A fresh salt reaches the engine, so replay and retries can bypass the cache."
        return Check(_NAME, Level.OK, summary)
    if bypass is Bypass.UNKNOWN:
        return _untested("a salted request came back without its usage")
    summary = (
        "A request with a fresh salt had cached tokens, so neither replay nor a retry can bypass "
        "the cache."
    )
    fix = f"{SALT_FIX} A decode server needs one too if it has a prefix cache of its own."
    return Check(_NAME, Level.WARNING, summary, fix)


def _untested(why: str) -> Check:
    return Check(_NAME, Level.SKIPPED, f"Whether a salt reaches the engine is unknown: {why}.")
