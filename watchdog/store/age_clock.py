"""The time by which stored data ages. It does not follow a wall clock that jumps."""

import asyncio
import contextlib
import math
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..common.private_files import write_private
from . import database

DAY = 86400.0
_NAME = "clock.json"
_SLACK = 60.0
"""The wall clock is followed at once this far, and the time is saved this often."""
_MAX_SPANS = 32


class SteadySpan(msgspec.Struct):
    """Readings of the wall clock between two jumps."""

    first: float
    last: float
    behind: float
    """By how many seconds the wall clock was behind the true time."""


class Moment(NamedTuple):
    now: float
    is_sure: bool = True
    """The wall clock is trusted, so a timestamp that lies in the future is wrong."""
    backdated: tuple[SteadySpan, ...] = ()
    """When the wall clock was behind. Data with these timestamps is younger than it looks."""

    def expiry(self, max_age: float) -> tuple[float, list[tuple[float, float]]]:
        """The time before which data has expired, and the ranges of timestamps that are spared."""
        cutoff = self.now - max_age
        spans = self.backdated
        return cutoff, [(max(s.first - _SLACK, cutoff - s.behind), s.last + _SLACK) for s in spans]


class _Saved(msgspec.Struct):
    now: float
    backdated: list[SteadySpan] = []


class AgeClock:
    """Continues from the time that the last watchdog saved, at the pace of the monotonic clock.

    A wall clock that differs is trusted once it has differed for as long as the difference, or for
    a day. Until then the earlier of the two times counts. Downtime looks like such a jump, so it
    delays expiry in the same way.
    """

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / _NAME
        saved = _load(self._path)
        self._now, self._earlier = saved.now, saved.backdated
        self._spans: list[SteadySpan] = []
        self._read_at = self._jumped_at = time.monotonic()
        self._saved_at = -math.inf

    async def read(self) -> Moment:
        running = time.monotonic()
        moment = self._advance(time.time(), running)
        if running - self._saved_at >= _SLACK:
            self._saved_at, saved = running, _Saved(self._now, list(moment.backdated))
            with contextlib.suppress(OSError):
                await asyncio.to_thread(write_private, self._path, msgspec.json.encode(saved))
        return moment

    def _advance(self, wall: float, running: float) -> Moment:
        self._now, self._read_at = self._now + running - self._read_at, running
        behind = self._now - wall
        if not self._spans or abs(behind - self._spans[-1].behind) > _SLACK:
            self._spans = [*self._spans[-_MAX_SPANS:], SteadySpan(wall, wall, behind)]
            self._jumped_at, self._saved_at = running, -math.inf
        self._spans[-1].last = wall
        if is_sure := abs(behind) <= _SLACK or running - self._jumped_at >= min(abs(behind), DAY):
            self._now = wall
            for span in self._spans:
                span.behind -= behind
            self._spans[-1].behind = 0.0
        backdated = [span for span in (*self._earlier, *self._spans) if span.behind > _SLACK]
        return Moment(min(wall, self._now), is_sure, tuple(backdated[-_MAX_SPANS:]))


def _load(path: Path) -> _Saved:
    with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError):
        return msgspec.json.decode(path.read_bytes(), type=_Saved)
    with contextlib.suppress(OSError):
        return _Saved(path.with_name(database.FILE_NAME).stat().st_mtime)
    return _Saved(time.time())
