"""What probes and audits have shown. Every time is a reading of `time.monotonic`."""

import math
from collections.abc import Iterable, Reversible
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import NamedTuple


class Source(StrEnum):
    """Where the engine took a probe's prefix from, by its own counts."""

    DEVICE = "device"
    HOST = "host"
    STORAGE = "storage"
    UNCACHED = "uncached"
    MISSED = "missed"
    """It was meant to come from the cache, and was computed."""
    UNBYPASSED = "unbypassed"
    """It had a new salt, and still came from the cache."""


TIERS = (Source.DEVICE, Source.HOST, Source.STORAGE)
_MISSES = 10
USUAL_SHARE = 0.15
"""The share of wrong reads that is assumed of a fault whose own is not known."""


class Read(NamedTuple):
    """One run of a probe or of a real turn, compared with its uncached run."""

    at: float
    source: Source
    dp_rank: int | None = None
    wrong: bool = False
    only_in_decode: bool = False
    """It is wrong in the tokens that were generated, although prefill read the prefix correctly."""
    control: bool = False
    """It repeats what another read has shown, so it is no separate evidence."""
    turn_tokens: int = 0
    """For an audit, the length of the turn's prompt."""
    spoilt: bool = False
    """The entries themselves are wrong. The read that spoilt them may have come from any tier."""
    weighed: bool = False
    """Enough of the turn's delivered tokens were judged to show a fault of decode."""
    served_at: float = math.inf
    """When that turn ended."""


@dataclass(frozen=True, slots=True)
class ReadCounts:
    cached: int = 0
    cached_wrong: int = 0
    uncached: int = 0
    uncached_wrong: int = 0
    inconclusive: int = 0
    """Reads that missed the cache or could not bypass it, and so prove nothing about it."""
    wrong: int = 0
    """Wrong answers of every source."""
    audits: int = 0
    audits_wrong: int = 0
    """These two count the reads of real turns once more."""

    @property
    def total(self) -> int:
        return self.cached + self.uncached + self.inconclusive

    def describe(self) -> str:
        """A clause without a full stop."""
        was = "was" if self.cached_wrong == 1 else "were"
        cached = f"{self.cached_wrong} of {self.cached} cached reads {was} wrong"
        return f"{cached} and {self.uncached_wrong} of {self.uncached} uncached"


def tally(reads: Iterable[Read]) -> ReadCounts:
    every = list(reads)
    cached = [read.wrong for read in every if read.source in TIERS]
    uncached = [read.wrong for read in every if read.source is Source.UNCACHED]
    inconclusive = len(every) - len(cached) - len(uncached)
    wrong = sum(read.wrong for read in every)
    audits = [read.wrong for read in every if read.turn_tokens]
    return ReadCounts(
        *(len(cached), sum(cached), len(uncached), sum(uncached)),
        *(inconclusive, wrong, len(audits), sum(audits)),
    )


def misses_the_cache(reads: Reversible[Read]) -> bool:
    """Whether the last probes that were meant to come from the cache have all been computed."""
    meant = (
        r for r in reversed(reads) if not r.turn_tokens and r.source in (*TIERS, Source.MISSED)
    )
    last = [read.source for read in islice(meant, _MISSES)]
    return last == [Source.MISSED] * _MISSES


class Fault(StrEnum):
    """Where the data goes wrong. It is the reason code of a `corruption` incident."""

    CACHE = "cache"
    """Only reads from the prefix cache are wrong."""
    TRANSFER = "transfer"
    """Prefill reads the prefix correctly, and the decode server does not."""
    COMPUTATION = "computation"
    """Answers are wrong without the cache too."""
    KV_CANARY = "kv_canary"
    """The engine's own check has logged a violation."""


@dataclass(frozen=True, slots=True)
class Corruption:
    """A confirmed fault, as it stands now."""

    fault: Fault
    summary: str
    """Sentences for a page, which say how many reads were wrong, and where."""
    began_at: float
    tally: ReadCounts = ReadCounts()
    tiers: tuple[Source, ...] = ()
    """The tiers that gave wrong reads."""
    dp_ranks: tuple[int, ...] = ()
    """The ranks that gave wrong reads, on an engine that has several."""
    share: float = USUAL_SHARE
    """A lower bound on the share of wrong reads from those tiers and ranks, while it lasts."""
    least_tokens: int = 0
    """If only real turns went wrong, the shortest prompt among them."""
    exposed_since: float = -math.inf
    """Since when it may have gone on unseen."""
