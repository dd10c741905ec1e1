"""The probes that lie in one DP rank's cache, and which of them to read next. No I/O.

One, the hot probe, is read often, so that it stays on the device. The others are left alone for
longer and longer, until traffic has pushed them to the host or to storage.
"""

from dataclasses import dataclass

from .prompts import ProbePrompt
from .reads import Source
from .scores import Scores

READS_BEFORE_AGEING = 3
"""Some write policies copy a prefix to the host only after two hits."""
_READS_BEFORE_RENEWAL = 12
"""A new probe uses other cache slots, and takes its ending from another part of its list."""
_LONG_PROBES = 4
_SHORTEST_GAP, _LONGEST_GAP = 3, 1500
"""In intervals between probes."""
_GROWTH = {Source.DEVICE: 2.0, Source.HOST: 1.25, Source.STORAGE: 1.25, Source.MISSED: 0.5}
"""The gap grows slowly in the lower tiers, so that most of a probe's reads come from there."""


@dataclass(eq=False, slots=True)
class CachedProbe:
    prompt: ProbePrompt
    salt: str
    dp_rank: int | None
    reference: Scores
    """The logprobs of its first, uncached run."""
    read_at: float
    reads: int = 0
    gap: float = 0.0
    """How long it is left alone before its next read."""
    retired: bool = False
    """It has differed from its reference, and is not read again, so no fault counts twice."""

    def note_read(self, source: Source, now: float) -> None:
        age = now - self.read_at
        age = min(age, self.gap) if source is Source.MISSED else age
        self.gap = age * _GROWTH.get(source, 1.0)
        self.read_at, self.reads = now, self.reads + 1


class ProbePool:
    def __init__(self, room: int) -> None:
        """`room` is the number of probes that may be ageing."""
        self._room = room
        self._hot: CachedProbe | None = None
        self._ageing: list[CachedProbe] = []
        self._long: list[CachedProbe] = []

    def hot(self) -> CachedProbe | None:
        """None if a new one must be added."""
        self._ageing = [probe for probe in self._ageing if not probe.retired]
        if probe := self._hot:
            if probe.retired or probe.reads >= _READS_BEFORE_RENEWAL:
                self._hot = None
            elif probe.reads >= READS_BEFORE_AGEING and len(self._ageing) < self._room:
                # It starts at the age that the others have found to reach the lower tiers.
                probe.gap = min((other.gap for other in self._ageing), default=0.0)
                self._ageing.append(probe)
                self._hot = None
        return self._hot

    def add(self, probe: CachedProbe) -> None:
        self._hot = probe

    def wants_long(self) -> bool:
        self._long = [probe for probe in self._long if not probe.retired]
        return len(self._long) < _LONG_PROBES

    def add_long(self, probe: CachedProbe) -> None:
        """It only ages, since an uncached read of it would cost its whole length."""
        self._long.append(probe)

    def next_due(self, now: float, interval: float, share: float = 1.0) -> CachedProbe | None:
        """The ageing probe that became due last. Each is due after this share of its gap.

        If there are too few rounds for all, some are then read on time, rather than all too late.
        """

        def waited_share(probe: CachedProbe) -> float:
            gap = min(max(probe.gap, _SHORTEST_GAP * interval), _LONGEST_GAP * interval)
            return (now - probe.read_at) / gap

        every = (*self._ageing, *self._long)
        due = (each for each in every if not each.retired and waited_share(each) >= share)
        return min(due, key=waited_share, default=None)
