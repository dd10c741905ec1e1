"""Back-pressure on a transport."""

from asyncio import Transport
from contextlib import suppress


def set_reading(transport: Transport, wanted: bool) -> None:
    # uvloop raises for a socket that has failed but whose loss is not yet reported.
    with suppress(RuntimeError):
        if wanted:
            transport.resume_reading()
        else:
            transport.pause_reading()
