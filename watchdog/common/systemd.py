"""systemd's two protocols for a service: notifications, and sockets that it passes in."""

import os
import socket
from contextlib import suppress

_FIRST_PASSED_FD = 3


def passed_sockets() -> dict[int, socket.socket]:
    """The listening sockets of a socket unit, by port."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return {}
    count = int(os.environ.get("LISTEN_FDS", "0"))
    sockets = [socket.socket(fileno=_FIRST_PASSED_FD + index) for index in range(count)]
    for passed in sockets:
        passed.set_inheritable(False)
    internet = (socket.AF_INET, socket.AF_INET6)
    return {passed.getsockname()[1]: passed for passed in sockets if passed.family in internet}


def notify(*assignments: str) -> None:
    """Notify the service manager, if there is one. A message that cannot be sent is dropped."""
    path = os.environ.get("NOTIFY_SOCKET")
    if not path:
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.setblocking(False)
        address = "\0" + path[1:] if path.startswith("@") else path
        manager.sendto("\n".join(assignments).encode(), address)


def share_watchdog() -> None:
    """If this process is to send `WATCHDOG=1`, let those that it starts ask for that."""
    if os.environ.pop("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        os.environ.pop("WATCHDOG_USEC", None)


def watchdog_interval() -> float | None:
    """How often to send `WATCHDOG=1`: a third of `WatchdogSec`, so a late one does no harm."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    enabled = microseconds.isdigit() and int(microseconds) > 0
    return int(microseconds) / 3e6 if enabled else None
