"""Keeps an attempt's events in order while its turn is busy with other work."""

from collections.abc import Callable

from ..attempt import Attempt


class Inbox:
    """The engine is not read while this is open, so it holds only what had been read already."""

    def __init__(self, attempt: Attempt | None) -> None:
        self.events: list[Callable[[], None]] = []
        self._connection = attempt.connection if attempt else None
        if self._connection:
            self._connection.reading.pause()

    def close(self) -> None:
        if self._connection:
            self._connection.reading.resume()
