"""Copies the engine's output from its pipes, to the watchdog's own and to the monitor."""

import asyncio
import contextlib
import os
import select
import threading
from collections import deque
from collections.abc import Callable

_CHUNK = 64 * 1024
_MAX_WAITING_CHUNKS = 256
_JOIN_TIMEOUT = 2.0


class Lines:
    """Takes whole lines from the copying threads to the event loop."""

    def __init__(self, on_output: Callable[[bytes], None]) -> None:
        self._on_output = on_output
        self._chunks: deque[bytes] = deque(maxlen=_MAX_WAITING_CHUNKS)

    def put(self, loop: asyncio.AbstractEventLoop, chunk: bytes) -> None:
        if chunk:
            self._chunks.append(chunk)
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        if self._chunks:
            self._on_output(self._chunks.popleft())


class Copier:
    """Copies in a thread, so that a stalled reader can block the engine but never the relay."""

    def __init__(self, pipe: int, target: int | None, lines: Lines) -> None:
        self.pipe = pipe
        self._target, self._lines = target, lines
        self._loop = asyncio.get_running_loop()
        self._closed = False
        self._one_read = threading.Lock()
        self._thread = threading.Thread(target=self._copy, name="engine-output", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Leave further output in the pipe. No read begins after this returns."""
        with self._one_read:
            self._closed = True
            os.close(self.pipe)

    async def finish(self) -> None:
        """Wait for the end of the output."""
        await asyncio.to_thread(self._thread.join, _JOIN_TIMEOUT)

    def _read(self) -> bytes:
        readable = select.poll()
        readable.register(self.pipe, select.POLLIN)
        while not self._closed:
            readable.poll()
            with self._one_read:
                # Another watchdog may have emptied the pipe, so the read must not be left to block.
                if not self._closed and readable.poll(0):
                    return os.read(self.pipe, _CHUNK)
        return b""

    def _copy(self) -> None:
        unfinished = b""
        while data := self._read():
            # Queue only whole lines, or lines from the two pipes would be mixed up.
            text = unfinished + data
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            end = end if len(text) - end < _CHUNK else len(text)
            unfinished = text[end:]
            self._lines.put(self._loop, text[:end])
            if self._target is not None:
                _write_all(self._target, data)
        self._lines.put(self._loop, unfinished and unfinished + b"\n")


def _write_all(target: int, data: bytes) -> None:
    """Output that nobody reads any more is dropped, so that the engine never gets SIGPIPE."""
    with contextlib.suppress(OSError):
        while data:
            try:
                data = data[os.write(target, data) :]
            except BlockingIOError:
                select.select([], [target], [])
