"""The socket between the two processes. Each message is its length, and then MessagePack."""

import asyncio
import contextlib
import socket

import msgspec

from .messages import AnyMessage, Message

TICK = 0.05
"""How often each process tells the other what has changed in its relays."""
_MAX_UNSENT = 64 << 20
_LENGTH = 4


def framed(message: Message) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(_LENGTH) + data


def read_frame(connection: socket.socket) -> bytes:
    """Block until one message has come. The result is empty if the other side has closed."""
    length = int.from_bytes(connection.recv(_LENGTH, socket.MSG_WAITALL))
    return connection.recv(length, socket.MSG_WAITALL) if length else b""


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._decoder: msgspec.msgpack.Decoder[AnyMessage] = msgspec.msgpack.Decoder(AnyMessage)
        self._sent: Message | None = None

    @classmethod
    async def over(cls, connection: socket.socket) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=connection))

    def send(self, message: Message) -> None:
        """It never waits. A message for a process that has gone is dropped."""
        if not self._writer.is_closing():
            self._writer.write(framed(message))

    def update(self, message: Message) -> bool:
        """Send it unless it is the same as the last, or the other process does not read."""
        if message == self._sent or self._writer.transport.get_write_buffer_size() > _MAX_UNSENT:
            return False
        self._sent = message
        self.send(message)
        return True

    async def receive(self) -> AnyMessage | None:
        """None once the other process has gone."""
        while True:
            try:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH))
                return self._decoder.decode(await self._reader.readexactly(length))
            except (asyncio.IncompleteReadError, OSError):
                return None
            except msgspec.MsgspecError:
                continue  # It is of a kind that only another release knows.

    async def close(self, time_limit: float) -> None:
        """Send what is left, unless that takes too long."""
        self._writer.close()
        with contextlib.suppress(OSError):
            await asyncio.wait_for(self._writer.wait_closed(), time_limit)
