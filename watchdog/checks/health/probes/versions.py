"""Notes what the engine runs on while it is alive, for the report of an outage."""

import asyncio

from ....engine.versions import read_versions
from .launch import Launch

_WHILE_STARTING = 5.0
_ONCE_KNOWN = 86400.0


async def poll(launch: Launch) -> float:
    if not (processes := launch.tree.confirmed_processes):
        return launch.context.settings().poll_interval
    had_served = launch.facts.has_served
    # The server comes first, and may be only a script that starts the others.
    for process in (processes[0], processes[-1]):
        launch.versions |= await asyncio.to_thread(read_versions, process.pid)
    return _ONCE_KNOWN if had_served else _WHILE_STARTING
