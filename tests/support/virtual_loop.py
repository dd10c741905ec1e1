"""An event loop whose clock jumps to the next timer, so that waiting takes no time."""

import asyncio
import functools
import selectors
from unittest import mock


class _SkippingSelector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        self.now += max(timeout or 0, 1e-6)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """It serves no sockets, and does at once the work that would go to a thread."""

    def __init__(self):
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, _, function, *arguments):
        (done := self.create_future()).set_result(function(*arguments))
        return done


def on_virtual_time(test):
    """Run an async test on a `VirtualLoop`, whose clock is also what `time.monotonic` reads."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        with (
            asyncio.Runner(loop_factory=VirtualLoop) as runner,
            mock.patch("time.monotonic", runner.get_loop().time),
        ):
            runner.run(test(*arguments, **fixtures))

    return run
