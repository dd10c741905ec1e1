"""Free ports, polling for an outcome within a deadline, and jobs that run meanwhile."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

# Below the ephemeral range, so that no outgoing connection can take a port once it is chosen.
_FIRST_PORT, _BLOCKS, _BLOCK_SIZE = 10000, 100, 200
_block_locks = []


def _reserved_ports():
    """Yield ports from blocks that no other test process uses while this one lives.

    A chosen port stays unbound until its server has started, and again during a restart, so
    being able to bind it does not show that it is free. An abstract socket locks each block.
    """
    for step in range(_BLOCKS):
        first = _FIRST_PORT + (os.getpid() + step) % _BLOCKS * _BLOCK_SIZE
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0sglang-watchdog-test-ports-{first}")
        except OSError:
            lock.close()
            continue
        _block_locks.append(lock)
        yield from range(first, first + _BLOCK_SIZE)


_PORTS, _ONE_THREAD = _reserved_ports(), threading.Lock()


def free_port():
    with _ONE_THREAD:
        for port in _PORTS:
            with socket.socket() as probe:
                try:
                    probe.bind(("127.0.0.1", port))
                except OSError:
                    continue
            return port
    raise OSError("no free port")


def free_ports(count):
    """The first of this many free ports in a row."""
    ports = [free_port() for _ in range(count)]
    return ports[0] if ports[-1] - ports[0] == count - 1 else free_ports(count)


def wait_for(check, timeout=30.0, what="the condition"):
    """Return the first true result of `check()`."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


async def eventually(check, timeout=30.0, what="the condition"):
    """Like `wait_for`, but it lets the event loop run while it waits."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.01)
    return result


@contextlib.contextmanager
def in_background(*jobs):
    """Runs each `job(stop)` in a thread. Then it sets `stop`, and raises what a job raised."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(job, stop) for job in jobs]
        try:
            yield
        finally:
            stop.set()
        for job in running:
            job.result()
