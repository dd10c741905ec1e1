"""Tells the frames that only open a stream from those that carry some of the answer."""

import re

from . import sse
from .routes import ApiFormat

_DATA_LINE = re.compile(rb"^data:", re.MULTILINE)
MAX_UNFINISHED = 1024 * 1024


def carries_output(api: ApiFormat, data: bytes) -> bool:
    """False only if `data` is complete frames of comments, roles or message-start events."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    return not data.endswith(b"\n\n") or api.spec.has_output(data)


class PreambleFilter:
    """Joins a resent stream to the start of the first one, which the client already has.

    A stream opens with frames that hold no output (a role, `message_start`). The SDKs misread a
    second copy of them, so as many as were sent are dropped from a resend.
    """

    def __init__(self, api: ApiFormat) -> None:
        self.has_output = False
        self._api = api
        self._sent = 0
        self._to_drop = 0
        self._unfinished = b""

    def restart(self) -> None:
        self._to_drop = self._sent
        self._unfinished = b""

    def admit(self, data: bytes) -> bytes:
        """The part of `data` that the client should get now."""
        if self._to_drop:
            data = self._drop_repeats(self._unfinished + data)
        if data and carries_output(self._api, data):
            self.has_output = True
        else:
            self._sent += len(_DATA_LINE.findall(data))
        return data

    def rest(self) -> bytes:
        """An unfinished frame that was kept back when the stream ended."""
        return self._unfinished

    def _drop_repeats(self, data: bytes) -> bytes:
        self._unfinished = b""
        while self._to_drop and (frame := sse.FRAME.match(data)):
            if carries_output(self._api, frame[0]):
                self._to_drop = 0
            else:
                self._to_drop -= bool(_DATA_LINE.search(frame[0]))
                data = data[frame.end() :]
        if self._to_drop and len(data) < MAX_UNFINISHED:
            self._unfinished = data
            return b""
        self._to_drop = 0
        return data
