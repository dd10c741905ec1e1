"""The new process, as the old one sees it: how it is started, heard and ended."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

import psutil

from ...common.durations import format_duration
from ...common.errors import UserError
from . import messages
from .channel import Channel, framed

_Expected = TypeVar("_Expected", bound=messages.Message)
_LAST_OUTPUT = 2000
_KILL_TIMEOUT = 10.0


class Successor:
    channel: Channel

    def __init__(self, make_offer: Callable[[int, int], messages.Offer]) -> None:
        """Run this process's own command line again. Nobody who asks for an upgrade has a say.

        `make_offer` gets the descriptors for the standard error and for idle connections.
        """
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._socket, channel = socket.socketpair()
            self._connections, connections = socket.socketpair(type=socket.SOCK_SEQPACKET)
            for own, other in (self._socket, channel), (self._connections, connections):
                ours.enter_context(own)
                theirs.enter_context(other)
            theirs.callback(os.close, stderr := os.dup(2))
            # Until it has read the offer, what it writes can only say why it does not start.
            self._output = os.memfd_create("upgrade")
            ours.callback(os.close, self._output)
            self._connections.setblocking(False)
            self.offer = offer = make_offer(stderr, connections.fileno())
            self._socket.sendall(framed(offer))
            self._first = subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                stdin=subprocess.DEVNULL,
                stderr=self._output,
                pass_fds=[channel.fileno(), stderr, *offer.passing, *offer.lasting],
                env=os.environ | {messages.CHANNEL_VARIABLE: str(channel.fileno())},
            )
            ours.pop_all()
        self.process = psutil.Process(self._first.pid)
        """Its supervisor."""

    async def prepare(self, limit: float) -> messages.Ready:
        """Wait until it is ready to take over."""
        self.channel = await Channel.over(self._socket)
        hello = await self.expect(messages.Hello, limit / 2)
        with contextlib.suppress(psutil.Error):
            self.process = psutil.Process(hello.pid)
        await asyncio.to_thread(self._first.wait)
        return await self.expect(messages.Ready, limit / 2)

    async def expect(self, kind: type[_Expected], limit: float) -> _Expected:
        try:
            message = await asyncio.wait_for(self.channel.receive(), limit)
        except TimeoutError:
            raise UserError(f"the new version was silent for {format_duration(limit)}") from None
        if isinstance(message, kind):
            return message
        begin = max(os.fstat(self._output).st_size - _LAST_OUTPUT, 0)
        lines = os.pread(self._output, _LAST_OUTPUT, begin).decode(errors="replace").splitlines()
        last = next(filter(None, (line.strip(" │╭╮╰╯─") for line in reversed(lines))), "")
        reason = message.reason if isinstance(message, messages.Refusal) else last
        reason = reason.removeprefix("sglang-watchdog: ") or "it ended without a word"
        raise UserError(f"the new version cannot start: {reason}")

    def give(self, engine: str, connection: int) -> bool:
        """Send it a client's connection. False if it cannot take one now."""
        try:
            socket.send_fds(self._connections, [engine.encode()], [connection])
        except OSError:
            return False
        return True

    async def kill(self) -> None:
        """One that it has not yet named ends by itself, when it finds the channel closed."""
        with contextlib.suppress(psutil.Error):
            self.process.suspend()  # Otherwise it could fork another meanwhile.
            for process in (self.process, *self.process.children()):
                process.kill()
        await asyncio.to_thread(self._first.wait)
        await self.close()

    async def close(self) -> None:
        os.close(self._output)
        self._connections.close()
        await self.channel.close(_KILL_TIMEOUT)
