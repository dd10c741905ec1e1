"""Counts the request bodies that are in memory, and bounds them. No I/O; the time is passed in.

Past `relay.keep_total`, a large body is still read whole, but only to be abridged and sent. Those
take turns in a small reserve, and the other uploads wait in their sockets meanwhile.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from .settings import RelaySettings

KEEP_ALWAYS = 64 * 1024
"""A body up to this size is kept whole even when `relay.keep_total` is used up."""
RESERVE = 64 << 20
_WITH_ABRIDGED = 1.25
STANDSTILL = 3.0
"""When no turn has ended for this long, uploads stop waiting for one, and are streamed through."""
LONGEST_WAIT = 30.0


class _Upload(NamedTuple):
    size: int
    since: float
    resume: Callable[[], None]


class KeptBodies:
    def __init__(self, settings: RelaySettings) -> None:
        self.settings = settings
        self.size = 0
        self._sizes: dict[object, int] = {}
        self._waiting: dict[object, _Upload] = {}
        self._turns: dict[object, int] = {}
        self._turn_ended_at = -math.inf

    def is_crowded_by(self, size: int) -> bool:
        return size > KEEP_ALWAYS and self.size > self.settings.keep_total

    def has_room_for_abridged(self, size: int) -> bool:
        """A prompt that is full of calls stays large, so those have a limit too."""
        limit = self.settings.keep_total * _WITH_ABRIDGED + 2 * RESERVE
        return size <= KEEP_ALWAYS or self.size + size <= limit

    def count(self, owner: object, size: int) -> None:
        self.size += size - self._sizes.get(owner, 0)
        self._sizes[owner] = size

    def forget(self, owner: object, now: float) -> None:
        self.size -= self._sizes.pop(owner, 0)
        if self._waiting or self._turns:
            self._waiting.pop(owner, None)
            self.end_turn(owner, now)

    def may_read(self, owner: object, size: int, resume: Callable[[], None], now: float) -> bool:
        """If not, `resume` is called once it may."""
        if owner in self._turns or not self.is_crowded_by(size):
            self._waiting.pop(owner, None)
            return True
        self._waiting.setdefault(owner, _Upload(size, now, resume))
        self._give_turns()
        return owner in self._turns

    def has_turn(self, owner: object) -> bool:
        return owner in self._turns

    def has_waited_too_long(self, owner: object, now: float) -> bool:
        if not (upload := self._waiting.get(owner)):
            return False
        still = now - max(upload.since, self._turn_ended_at)
        return still > STANDSTILL or now - upload.since > LONGEST_WAIT

    def end_turn(self, owner: object, now: float) -> None:
        if self._turns.pop(owner, None) is not None:
            self._turn_ended_at = now
        self._give_turns()

    def _give_turns(self) -> None:
        while self._waiting:
            owner, upload = next(iter(self._waiting.items()))
            if self.is_crowded_by(upload.size):
                if self._turns and sum(self._turns.values()) + upload.size > RESERVE:
                    return
                self._turns[owner] = upload.size
            del self._waiting[owner]
            upload.resume()
