"""The puzzles that lie in one DP rank's cache, and which of them to read next. No I/O.

One plant is read often, so that it stays on the device. The others are left alone for longer and
longer, until traffic has pushed them to the host or to storage.
"""

from dataclasses import dataclass

from .puzzles import Puzzle
from .reads import Source
from .scores import Scores

_READS_BEFORE_AGEING = 3
"""Some write policies copy a prefix to the host only after two hits."""
_READS_BEFORE_RENEWAL = 12
"""A new plant lies in other slots, and has its answer in another part of its list."""
_SHORTEST_GAP, _LONGEST_GAP = 3, 1500
"""In intervals between probes."""
_GROWTH = {Source.DEVICE: 2.0, Source.HOST: 1.25, Source.STORAGE: 1.25, Source.MISSED: 0.5}
"""The gap grows slowly in the lower tiers, so that most of a plant's reads come from there."""


@dataclass(eq=False, slots=True)
class Plant:
    puzzle: Puzzle
    salt: str
    dp_rank: int | None
    reference: Scores
    read_at: float
    reads: int = 0
    gap: float = 0.0
    """How long it is left alone before its next read."""
    spoiled: bool = False
    """It has differed from its reference. It is not read again, so no fault is counted twice."""

    def note_read(self, source: Source, now: float) -> None:
        age = now - self.read_at
        age = min(age, self.gap) if source is Source.MISSED else age
        self.gap = age * _GROWTH.get(source, 1.0)
        self.read_at, self.reads = now, self.reads + 1


class Plants:
    def __init__(self, room: int) -> None:
        """`room` is the number of plants that may be ageing."""
        self._room = room
        self._hot: Plant | None = None
        self._ageing: list[Plant] = []

    def hot(self) -> Plant | None:
        """None if a new one must be planted."""
        self._ageing = [plant for plant in self._ageing if not plant.spoiled]
        if plant := self._hot:
            if plant.spoiled or plant.reads >= _READS_BEFORE_RENEWAL:
                self._hot = None
            elif plant.reads >= _READS_BEFORE_AGEING and len(self._ageing) < self._room:
                # It starts at the age that the others have found to reach the lower tiers.
                plant.gap = min((other.gap for other in self._ageing), default=0.0)
                self._ageing.append(plant)
                self._hot = None
        return self._hot

    def add(self, plant: Plant) -> None:
        self._hot = plant

    def next_due(self, now: float, interval: float, share: float = 1.0) -> Plant | None:
        """The ageing plant that has most lately passed this share of its gap.

        If there are too few turns for all, some are thus read on time, rather than all too late.
        """

        def ripeness(plant: Plant) -> float:
            gap = min(max(plant.gap, _SHORTEST_GAP * interval), _LONGEST_GAP * interval)
            return (now - plant.read_at) / gap

        sound = (plant for plant in self._ageing if not plant.spoiled)
        return min((p for p in sound if ripeness(p) >= share), key=ripeness, default=None)
