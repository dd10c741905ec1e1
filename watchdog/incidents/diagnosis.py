"""Puts into words what the splits and the probes show about a spike. No I/O."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..checks.cache.reads import ReadCounts

_DOUBT = 0.05


class Pattern(NamedTuple):
    """What the bad responses share."""

    sentence: str
    dimensions: str = ""
    """Those in which they differ from the clean ones beyond chance, joined by commas."""
    suspect: str = ""

    @classmethod
    def of(cls, breakdown: Mapping[str, Any]) -> "Pattern":
        """`breakdown` is what `compare --by all --json` prints."""
        if causes := breakdown["causes"]:
            dimensions = ",".join(cause["by"] for cause in causes)
            return cls(breakdown["sentence"], dimensions, breakdown["suspect"])
        if not (bad := breakdown["overall"]["bad"]):
            return cls("No responses are stored, so none can be compared.")
        if breakdown["more_needed"]:
            return cls(f"The first {bad} bad responses are too few to show a pattern.")
        return cls(breakdown["sentence"])


Splitter = Callable[[str, float], Mapping[str, Any]]
"""Splits an engine's responses since a time by every dimension. It blocks."""


def describe_probes(tallies: Mapping[str, ReadCounts], why_none: str | None) -> str:
    """What the bursts, by engine, have shown when none has confirmed a fault."""
    cached = sum(tally.cached for tally in tallies.values())
    uncached = sum(tally.uncached for tally in tallies.values())
    if doubts := [(name, t) for name, t in tallies.items() if t.cached_wrong + t.uncached_wrong]:
        name, tally = doubts[0]
        return f"Probes of {name} are in doubt: {tally.describe()}."
    if not cached + uncached:
        return f"No probe could check the cache. {why_none or ''}".strip()
    if not cached:
        return f"{uncached} uncached probes were correct, and none was read from the cache."
    # Each engine has a cache of its own, so the one that was read least sets the bound.
    fewest = min(tally.cached for tally in tallies.values() if tally.total)
    no_fault = f"Probes found no fault in {cached} cached and {uncached} uncached reads"
    if not fewest:
        return f"{no_fault}, but did not reach every engine's cache."
    missed = 1 - _DOUBT ** (1 / fewest)
    return f"{no_fault}, though they could miss one that hits under {missed:.0%} of reads."
