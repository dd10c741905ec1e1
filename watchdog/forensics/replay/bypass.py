"""Decides from the counts of cached tokens whether salted requests really bypassed the cache."""

from collections import Counter
from dataclasses import dataclass, field

from ...wire.cache_salt import Bypass, judge_bypass
from ...wire.deltas import Usage

SALT_FIX = (
    "SGLang's router drops cache_salt. Give each engine or prefill server behind it a relay "
    "(`listen`), and start the router with those addresses; a relay puts the salt back."
)
COUNT_FIX = "Start the engine with --enable-cache-report; on a pair, both servers."


@dataclass(slots=True)
class CacheCounts:
    """What some responses said about their cached tokens."""

    kinds: Counter[Usage] = field(default_factory=Counter)
    """Each count is reduced to absent, 0 or 1, so there are at most six keys."""

    def add(self, usage: Usage) -> None:
        prompt, cached = usage.prompt_tokens, usage.cached_tokens
        self.kinds[Usage(prompt and 1, cached and 1)] += 1

    @property
    def counted(self) -> bool:
        """Whether any response had a count."""
        return any(usage.cached_tokens is not None for usage in self.kinds)

    @property
    def hit(self) -> bool:
        """Whether any response had cached tokens."""
        return any(usage.cached_tokens for usage in self.kinds)

    def judge(self, *, engine_counts: bool) -> Counter[Bypass]:
        """How many of the responses confirm a bypass, contradict it, or cannot tell."""
        found: Counter[Bypass] = Counter()
        for usage, number in self.kinds.items():
            found[judge_bypass(usage, engine_counts=engine_counts)] += number
        return found


def overall(responses: Counter[Bypass]) -> Bypass:
    """A bypass is confirmed only if every response confirms it."""
    if responses[Bypass.CONTRADICTED]:
        return Bypass.CONTRADICTED
    return Bypass.CONFIRMED if set(+responses) == {Bypass.CONFIRMED} else Bypass.UNKNOWN


def doubts(upstream: str, responses: Counter[Bypass]) -> list[str]:
    """Say why the bypass at this upstream cannot be trusted, and what to do about it."""
    found, among = [], f"of {responses.total():,} salted requests to {upstream}"
    if cached := responses[Bypass.CONTRADICTED]:
        found.append(
            f"The cache was not bypassed: {cached:,} {among} had cached tokens. {SALT_FIX}"
        )
    if unknown := responses[Bypass.UNKNOWN]:
        found.append(
            f"The bypass is not confirmed: {unknown:,} {among} had no count of cached tokens. "
            f"{COUNT_FIX}"
        )
    return found
