"""An event loop whose clock jumps to the next timer, so that waiting takes no time."""

import asyncio
import selectors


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
