"""What a serving process leaves for the next one, should it crash.

It is a packet that waits in a socket of the supervisor. The kernel keeps the packet's files open,
so the engine lives on. A process that ends on purpose clears it, and is then not replaced.
"""

import contextlib
import os
import select
import socket

import msgspec
from msgspec.structs import replace

from ...relay.overlap import RelayReport
from .messages import Handover

_MAX_BYTES, _MAX_FILES = 1 << 20, 64


class Checkpoint:
    def __init__(self) -> None:
        self._ours, self._kept = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._kept.setblocking(False)
        self._saved = b""

    def is_empty(self) -> bool:
        return not select.select([self._kept], [], [], 0)[0]

    def save(self, state: Handover) -> None:
        """The new packet goes in before the old one is dropped, so that there always is one."""
        # Open requests end with the process that has them.
        engines = {
            name: replace(each, relay=RelayReport(fallback=each.relay.fallback))
            for name, each in state.engines.items()
        }
        if (data := msgspec.msgpack.encode(replace(state, engines=engines))) != self._saved:
            socket.send_fds(self._ours, [data], state.files)
            while self._kept.recv(_MAX_BYTES, socket.MSG_PEEK) != data:
                self._kept.recv(1)
            self._saved = data

    def load(self) -> Handover:
        room = socket.CMSG_SPACE(4 * _MAX_FILES)
        data, passed, *_ = self._kept.recvmsg(_MAX_BYTES, room, socket.MSG_PEEK)
        files = [file for *_, numbers in passed for file in memoryview(numbers).cast("i")]
        for file in files:
            os.set_inheritable(file, False)
        state = msgspec.msgpack.decode(data, type=Handover)
        for name, engine in state.engines.items():
            if engine.child:
                state.engines[name] = replace(engine, child=engine.child.on(files))
        return state

    def clear(self) -> None:
        self._saved = b""
        with contextlib.suppress(BlockingIOError):
            while self._kept.recv(1):
                pass
