"""Lets long work on the event loop stop in its middle, so that other streams do not wait for it.

Judging a large turn takes a tenth of a second or more, deep inside plain functions. A thread would
not help, since the loop would have to win the interpreter's lock back for every event. So the work
runs in a greenlet, and calls `pause_point` wherever it can afford to be interrupted.
"""

import asyncio
import math
import re
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, Generic, TypeVar, cast

from greenlet import getcurrent, greenlet

T = TypeVar("T")
_PIECE = 16 << 10
_QUEUED_SLICE = 0.002
_BETWEEN_WORDS = re.compile(r"[\s,，。]")


class _Worker(greenlet):
    """Does one job after another, since starting a greenlet costs more than most jobs do."""

    deadline = 0.0
    work: Callable[[], Any] | None = None
    """None once it is done."""
    result: Any = None
    has_room = True
    wants_room = False


def _serve() -> None:
    """The greenlet's loop. It holds no reference to its worker, so that both can be freed."""
    while True:
        _do_work()
        _switch_back()


def _do_work() -> None:
    work = cast(_Worker, getcurrent()).work
    assert work
    result = work()
    worker = cast(_Worker, getcurrent())
    worker.work, worker.result = None, result


def _switch_back() -> None:
    cast(greenlet, getcurrent().parent).switch()


class _Spare(threading.local):
    worker: _Worker | None = None


_spare = _Spare()


class Job(Generic[T]):
    """Nothing else may change the objects that the work uses, until it is done or dropped."""

    __slots__ = ("_worker", "result")
    result: T

    def __init__(self, work: Callable[[], T], *, has_room: bool = True) -> None:
        """Room is permission to use much memory. Without it the work waits at `needs_room`."""
        worker = self._worker = _spare.worker or _Worker(_serve)
        _spare.worker, worker.work, worker.has_room = None, work, has_room

    @property
    def wants_room(self) -> bool:
        return self._worker.wants_room

    def give_room(self) -> None:
        self._worker.has_room = True

    def advance(self, seconds: float) -> bool:
        """Works for about so long. Returns True once `result` is set; raises what the work does."""
        worker = self._worker
        worker.parent, worker.deadline = getcurrent(), monotonic() + seconds
        worker.switch()
        if worker.work is not None:
            return False
        self.result, worker.result, _spare.worker = worker.result, None, worker
        return True


class JobQueue:
    """Runs one job at a time, so that hundreds which begin together hold up the loop no longer than
    one does, and only one has its working memory."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def run(self, work: Callable[[], T]) -> T:
        async with self._turn:
            job = Job(work)
            while True:
                await asyncio.sleep(0)
                if job.advance(_QUEUED_SLICE):
                    return job.result


def pause_point() -> None:
    """Suspends the calling job if its time is up. Outside a job it does nothing."""
    if monotonic() >= getattr(getcurrent(), "deadline", math.inf):
        _switch_back()


def needs_room() -> None:
    """Call before work that takes megabytes. A job with a deadline waits for `give_room`."""
    worker = getcurrent()
    if isinstance(worker, _Worker):
        worker.wants_room = True
        while not worker.has_room and worker.deadline < math.inf:
            _switch_back()
        worker.wants_room = False


def in_pieces(text: str) -> Iterator[str]:
    """A long text in pieces that are cut between words, with a pause point before each."""
    start = 0
    while start < len(text):
        pause_point()
        cut = _BETWEEN_WORDS.search(text, start + _PIECE)
        end = cut.start() if cut else len(text)
        yield text[start:end]
        start = end
