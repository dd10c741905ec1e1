"""What probes have shown. Every time is a reading of `time.monotonic`."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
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
USUAL_SHARE = 0.15
"""The share of wrong reads that is assumed of a fault whose own is not known."""


class Read(NamedTuple):
    """One run of a probe, compared with its first, uncached run."""

    at: float
    source: Source
    dp_rank: int | None = None
    wrong: bool = False
    only_in_decode: bool = False
    """It is wrong in the tokens that were generated, although prefill read the prefix correctly."""
    control: bool = False
    """It repeated a wrong read, against the same reference, so it is no separate evidence."""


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
    return ReadCounts(len(cached), sum(cached), len(uncached), sum(uncached), inconclusive, wrong)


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
