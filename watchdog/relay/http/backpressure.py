"""Back-pressure on a transport."""

from asyncio import Transport, get_running_loop
from contextlib import suppress

LARGE_READ = 64 * 1024
"""After such a read the other connections get a turn. The loop would read megabytes in a row."""


class ReadSwitch:
    """Whether a transport is being read."""

    __slots__ = ("_pauses", "_transport", "open")

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.open = True
        """Whether the other side of the relay can take more."""
        self._pauses = 0

    def set(self, wanted: bool) -> None:
        if wanted != self.open:
            self.open = wanted
            self._apply()

    def pause(self) -> None:
        """Stop reading for the relay's own sake, whatever `set` says, until `resume`."""
        self._pauses += 1
        self._apply()

    def resume(self) -> None:
        self._pauses -= 1
        self._apply()

    def yield_turn(self) -> None:
        self.pause()
        get_running_loop().call_soon(self.resume)

    def _apply(self) -> None:
        # uvloop raises for a socket that has failed but whose loss is not yet reported.
        with suppress(RuntimeError):
            if self.open and not self._pauses:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()
