"""Finds out whether this process may exit and leave another in its place."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

_SHELLS = frozenset(("sh", "bash", "dash", "ash", "zsh"))
_WRAPPERS = frozenset(
    ("tini", "tini-static", "docker-init", "dumb-init", "catatonit", "uv", "uvx", "timeout", "sudo")
)
"""They exit when their child does, as does a shell that runs a script."""
_RUNTIMES = ("containerd-shim", "conmon")
"""The parent of a container's first process, where the host's processes can be seen."""
_RESPAWNERS = frozenset(("supervisord", "runsv", "s6-supervise"))
_ENDS_CONTAINER = (
    "the old process's exit would end its container, and the new process with it; "
    "replace the container instead"
)


class Ancestor(NamedTuple):
    pid: int
    name: str
    has_operands: bool = True
    """False for a shell that reads commands from its user."""
    started_first: bool = True
    """Whether it is the oldest child of its parent. An init waits for that child alone."""

    @property
    def exits_with_child(self) -> bool:
        return self.name in _WRAPPERS or (self.name in _SHELLS and self.has_operands)


def why_not_exit(line: Sequence[Ancestor], environment: Mapping[str, str]) -> str | None:
    """`line` is this process, and then its ancestors as far as they can be seen."""
    ending = [line[0]]
    for parent in line[1:]:
        if not parent.exits_with_child or (parent.pid == 1 and not ending[-1].started_first):
            break
        ending.append(parent)
    if len(ending) == len(line):
        return _ENDS_CONTAINER
    above = line[len(ending)]
    if above.name.startswith(_RUNTIMES):
        return _ENDS_CONTAINER
    if above.name in _RESPAWNERS:
        return (
            f"{above.name} would take the old process's exit for a failure, and start a second "
            "watchdog; restart the watchdog through it instead"
        )
    if above.name == "systemd":
        # systemd has named the unit's main process since its version 248.
        main = environment.get("SYSTEMD_EXEC_PID", str(ending[-1].pid))
        is_unit = "INVOCATION_ID" in environment and main == str(ending[-1].pid)
        if is_unit and "NOTIFY_SOCKET" not in environment:
            return (
                "systemd would stop the unit when the old process exits; "
                "give the unit Type=notify, and restart it once"
            )
    elif above.pid == 1 and ending[-1].started_first and above.name not in (*_SHELLS, "init"):
        return _ENDS_CONTAINER  # The container's own program has started the watchdog.
    return None


def own_line() -> list[Ancestor]:
    line: list[Ancestor] = []
    process: psutil.Process | None = psutil.Process()
    while process:
        try:
            parent, name, words = process.parent(), process.name(), process.cmdline()
        except psutil.Error:
            return [*line, Ancestor(process.pid, "", started_first=False)]
        first = True
        if parent and parent.pid == 1:
            with contextlib.suppress(psutil.Error, ValueError):
                first = process == min(parent.children(), key=lambda p: (p.create_time(), p.pid))
        has_operands = any(not word.startswith("-") for word in words[1:])
        line.append(Ancestor(process.pid, name, has_operands, first))
        process = parent
    return line
