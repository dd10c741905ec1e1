"""How many of some responses, requests or reads were bad."""

import math
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from . import statistics

# With fewer clusters than this, their variance is too uncertain to estimate the clustering from.
MIN_CLUSTERS = 10


class Rate(Struct, frozen=True, gc=False):
    bad: int = 0
    total: int = 0
    clustering: float = 1.0
    """The design effect: how many of these responses count as one independent trial."""

    def __add__(self, other: "Rate") -> "Rate":
        """Pool two rates. The pool takes the larger clustering, so it overstates no certainty."""
        clustering = max(self.clustering, other.clustering)
        return Rate(self.bad + other.bad, self.total + other.total, clustering)

    @classmethod
    def of_clusters(cls, clusters: Sequence[tuple[int, int]]) -> Self:
        """The rate over (bad, total) clusters whose members may fail together (Rao-Scott)."""
        bad, total = sum(pair[0] for pair in clusters), sum(pair[1] for pair in clusters)
        if len(clusters) < MIN_CLUSTERS or bad in (0, total):
            return cls(bad, total)
        share = bad / total
        spread = sum((hits - size * share) ** 2 for hits, size in clusters)
        spread *= len(clusters) / (len(clusters) - 1)
        return cls(bad, total, max(1.0, spread / (total * share * (1 - share))))

    @property
    def share(self) -> float:
        return self.bad / self.total if self.total else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """The exact 95% interval, after dividing the counts by the design effect."""
        low, high = statistics.interval(*self._independent)
        return min(low, self.share), max(high, self.share)

    def exceeds(self, share: float, confidence: float) -> bool:
        """Whether the lower end of the interval at this confidence is above `share`."""
        return statistics.exceeds(*self._independent, share, confidence)

    def scaled_to(self, total: int) -> "Rate":
        """A rate with the same share and clustering, but of `total` responses."""
        return Rate(round(self.share * total), total, self.clustering)

    def to_json(self) -> dict[str, float | None]:
        low, high = self.interval
        rate = self.share if self.total else None
        return {"bad": self.bad, "total": self.total, "rate": rate, "low": low, "high": high}

    def __str__(self) -> str:
        return f"{percent(self.share)} ({self.bad:,} of {self.total:,})"

    @property
    def _independent(self) -> tuple[int, int]:
        trials = math.ceil(self.total / self.clustering)
        return round(self.share * trials), trials


def percent(share: float) -> str:
    """Format a share so that only 0 reads as 0%, and only 1 as 100%."""
    if share == 0 or share >= 0.0995:
        return f"{share:.0%}" if share < 0.995 or share == 1 else ">99%"
    return f"{share * 100:.2g}%" if share >= 1e-5 else "<0.001%"
