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

from ...common.errors import UserError
from ...recovery.child.process import describe_exit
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
        with contextlib.ExitStack() as theirs:
            self._socket, channel = socket.socketpair()
            self._connections, connections = socket.socketpair(type=socket.SOCK_SEQPACKET)
            theirs.enter_context(channel)
            theirs.enter_context(connections)
            theirs.callback(os.close, stderr := os.dup(2))
            self._connections.setblocking(False)
            self.offer = offer = make_offer(stderr, connections.fileno())
            self._socket.sendall(framed(offer))
            # Until it has read the offer, what it writes can only say why it does not start.
            self._output = os.memfd_create("upgrade")
            files = [channel.fileno(), offer.connections, stderr, offer.lock, offer.admin]
            files += offer.relays.values()
            files += (file for child in offer.children.values() for file in child.files)
            # Without WATCHDOG_PID, systemd's timer is the job of whichever process reads the rest.
            environment = {k: v for k, v in os.environ.items() if k != "WATCHDOG_PID"}
            try:
                self._first = subprocess.Popen(
                    [sys.executable, *sys.orig_argv[1:]],
                    stdin=subprocess.DEVNULL,
                    stderr=self._output,
                    pass_fds=files,
                    env=environment | {messages.CHANNEL_VARIABLE: str(channel.fileno())},
                )
            except OSError:
                os.close(self._output)
                self._socket.close()
                self._connections.close()
                raise
        self.process = psutil.Process(self._first.pid)

    async def prepare(self) -> messages.Ready:
        """Wait until it is ready to take over."""
        self.channel = await Channel.over(self._socket)
        hello = await self.expect(messages.Hello)
        with contextlib.suppress(psutil.Error):
            self.process = psutil.Process(hello.pid)
        await asyncio.to_thread(self._first.wait)
        return await self.expect(messages.Ready)

    async def expect(self, kind: type[_Expected]) -> _Expected:
        message = await self.channel.receive()
        if isinstance(message, kind):
            return message
        if isinstance(message, messages.Refusal):
            raise UserError(f"the new version cannot start: {message.reason}")
        status = await asyncio.to_thread(self._first.wait)
        begin = max(os.fstat(self._output).st_size - _LAST_OUTPUT, 0)
        lines = os.pread(self._output, _LAST_OUTPUT, begin).decode(errors="replace").splitlines()
        last = next(filter(None, (line.strip(" │╭╮╰╯─") for line in reversed(lines))), "")
        ended = f"it {describe_exit(status)}" if status else "it ended without a word"
        reason = last.removeprefix("sglang-watchdog: ") or ended
        raise UserError(f"the new version cannot start: {reason}")

    def give(self, engine: str, connection: int) -> bool:
        """Send it a client's connection. False if it cannot take one now."""
        try:
            socket.send_fds(self._connections, [engine.encode()], [connection])
        except OSError:
            return False
        return True

    async def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.kill()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_KILL_TIMEOUT):
                while message := await self.channel.receive():  # Its end closes the channel.
                    if isinstance(message, messages.Hello):
                        with contextlib.suppress(psutil.Error):
                            psutil.Process(message.pid).kill()
                await asyncio.to_thread(self._first.wait)
        await self.close()

    async def close(self) -> None:
        os.close(self._output)
        self._connections.close()
        await self.channel.close(_KILL_TIMEOUT)
