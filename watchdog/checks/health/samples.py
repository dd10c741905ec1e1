"""What the engine's processes have been seen to do during one stall. No I/O and no clock."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .rules.activity import Activity, Observation
from .rules.gpu_work import GpuState

SAMPLES_FOR_PROOF = 3


@dataclass(frozen=True, slots=True)
class UsageSample:
    """What each process did between two readings, by its name."""

    began: float
    ended: float
    seen: Mapping[str, Observation]
    complete: bool = True
    """Whether it has the stack of every rank."""
    has_all_ranks: bool = True
    """Whether it has every rank, with its stack or without."""


class Span(NamedTuple):
    began: float
    until: float
    """The latest time at which the activity can have ended, or infinity while it is seen."""


@dataclass(frozen=True, slots=True)
class Samples:
    latest: tuple[UsageSample, ...] = ()
    spans: Mapping[tuple[str, Activity], Span] = field(default_factory=dict)
    """When each process first and last showed each activity."""
    watched_since: float = math.inf
    """Since when the samples would have shown any work."""

    def with_sample(self, sample: UsageSample, blind_spot: float) -> "Samples":
        """When sampling starts or resumes, the `blind_spot` seconds before it count as watched."""
        spans = {
            key: span._replace(until=sample.ended) if span.until == math.inf else span
            for key, span in self.spans.items()
        }
        for name, seen in sample.seen.items():
            earlier = spans.get((name, seen.activity))
            spans[name, seen.activity] = Span(earlier.began if earlier else sample.began, math.inf)
        watched_since = self.watched_since
        if not any(map(_shows_all, self.latest)):
            watched_since = sample.began - blind_spot
        return Samples((*self.latest, sample)[-SAMPLES_FOR_PROOF:], spans, watched_since)


def _shows_all(sample: UsageSample) -> bool:
    return sample.complete and all(
        seen.gpu is not GpuState.UNKNOWN for seen in sample.seen.values()
    )
