"""The process that the user has started. It holds the sockets, and forks the one that serves.

A fork has the code and the settings loaded, so a crash is made good at once. After an upgrade the
new code has a supervisor of its own, which the first one then waits for. That first one is never
replaced, so it does no more than an init would, and later releases must still speak its protocol:
each packet on its socket is a notification for systemd, but for `MAINPID=`, which it keeps.
"""

import contextlib
import fcntl
import os
import signal
import socket
import threading
import time
from collections.abc import Iterable
from signal import SIGCHLD, SIGHUP, SIGINT, SIGIO, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2

import psutil

from ...common import systemd
from ...recovery.child.subreaper import become_subreaper
from .checkpoint import Checkpoint

_SIGNALS = {SIGCHLD, SIGIO, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}
_LEAST_LIFE = 0.5
"""Processes that keep crashing are started no more often than this."""


class Supervisor:
    def __init__(self, first: int | None) -> None:
        """`first` is the socket to the first supervisor, unless this process is that one."""
        self.checkpoint = Checkpoint()
        self.crashes = self.last_status = 0
        self._inbox: socket.socket | None = None
        self._stopping = False
        if first is not None:
            self.link = socket.socket(fileno=first)
            return
        self._inbox, self.link = socket.socketpair(type=socket.SOCK_SEQPACKET)
        fcntl.fcntl(self._inbox, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._inbox, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        become_subreaper()
        systemd.share_watchdog()

    def fork(self, for_the_first: Iterable[int] = ()) -> None:
        """It returns in each serving process, and never in this one. No thread may be running."""
        mask, files = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS), list(for_the_first)
        while child := os.fork():
            began = time.monotonic()
            while files:
                os.close(files.pop())
            ended, status = self._wait_for(child)
            if self._stopping or ended != child or self.checkpoint.is_empty():
                os._exit(status if status >= 0 else 128 - status)
            self.crashes, self.last_status = self.crashes + 1, status
            time.sleep(max(began + _LEAST_LIFE - time.monotonic(), 0))
        if self._inbox:
            self._inbox.close()
        threading.Thread(target=self._end_with_first, name="supervisor", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def notify(self, *assignments: str) -> None:
        """Call it in the serving process, whose own notifications systemd would refuse."""
        with contextlib.suppress(OSError):
            self.link.send("\n".join(assignments).encode(), socket.MSG_DONTWAIT)

    def _wait_for(self, main: int) -> tuple[int, int]:
        """Pass signals on until the main process has ended, and give its id and its status."""
        while True:
            number, ended = signal.sigwait(_SIGNALS), {}
            with contextlib.suppress(ChildProcessError):
                while (found := os.waitpid(-1, os.WNOHANG))[0]:
                    ended[found[0]] = os.waitstatus_to_exitcode(found[1])
            with contextlib.suppress(BlockingIOError):
                while self._inbox and (text := self._inbox.recv(4096).decode()):
                    if text.startswith("MAINPID="):
                        main = int(text.removeprefix("MAINPID="))
                    else:
                        systemd.notify(text)
            self._stopping |= number in (SIGTERM, SIGINT)
            if not psutil.pid_exists(main):
                return main, ended.get(main, 1)
            if number not in (SIGCHLD, SIGIO):
                os.kill(main, number)

    def _end_with_first(self) -> None:
        """Whoever kills the process that they started must get the ports and the GPUs back."""
        with contextlib.suppress(OSError):
            self.link.recv(1)
        try:
            self.checkpoint.clear()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
