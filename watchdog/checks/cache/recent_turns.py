"""The last real turns, which stay in memory to be audited, and which of them is next. No I/O."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from random import Random

from .turns import RealTurn

MAX_TURNS, MAX_BYTES = 256, 8 << 20
"""For the ordinary turns, and as much again for the bad, doubtful and wrong ones."""
MAX_AGE = 3600.0
_CANDIDATES = 8
_UNCACHED_WEIGHT = 0.1


class _Shelf:
    def __init__(self) -> None:
        self.turns: deque[tuple[RealTurn, int]] = deque()
        self._size = 0

    def add(self, turn: RealTurn) -> None:
        self.turns.append((turn, size := turn.size))
        self._size += size
        while self._size > MAX_BYTES or len(self.turns) > MAX_TURNS:
            self._size -= self.turns.popleft()[1]

    def forget(self, before: float) -> None:
        """A turn that is kept longer joins behind newer ones, so every turn is looked at."""
        self.turns = deque(each for each in self.turns if each[0].at >= before)
        self._size = sum(size for _, size in self.turns)

    def __iter__(self) -> Iterator[RealTurn]:
        """The last to be added comes first."""
        return (turn for turn, _ in reversed(self.turns))


class RecentTurns:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._ordinary, self.suspects = _Shelf(), _Shelf()

    def add(self, turn: RealTurn) -> None:
        has_findings = any(choice.report.findings for choice in turn.judgement.choices)
        (self.suspects if has_findings else self._ordinary).add(turn)

    def keep_longer(self, turn: RealTurn) -> None:
        """`replay` and `bisect` send a turn again that was shown wrong."""
        if not any(each is turn for each in self.suspects):
            self.suspects.add(turn)

    def forget(self, before: float) -> None:
        self._ordinary.forget(before)
        self.suspects.forget(before)

    def __iter__(self) -> Iterator[RealTurn]:
        yield from self.suspects
        yield from self._ordinary

    def next_suspect(self) -> RealTurn | None:
        return next((turn for turn in self.suspects if not turn.tried), None)

    def next_ordinary(self, *, screened_too: bool) -> RealTurn | None:
        """One of the newest, since their entries are still cached."""
        open_ = (t for t in self._ordinary if not t.tried or (screened_too and t.audit is None))
        if newest := list(islice(open_, _CANDIDATES)):
            return self._random.choices(newest, list(map(_weight, newest)))[0]
        return None


def _weight(turn: RealTurn) -> float:
    """A conversation has gathered the faults of all its turns, and some faults need a long one."""
    weight = (turn.judgement.request.rounds or 1) * math.sqrt(len(turn.request) + 1)
    return weight * _UNCACHED_WEIGHT if turn.judgement.usage.cached_tokens == 0 else weight
