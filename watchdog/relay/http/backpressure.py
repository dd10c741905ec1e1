"""Back-pressure on a transport."""

from asyncio import Transport
from contextlib import suppress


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

    def _apply(self) -> None:
        # uvloop raises for a socket that has failed but whose loss is not yet reported.
        with suppress(RuntimeError):
            if self.open and not self._pauses:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()
