"""An engine's place among its hosts, from its command line, and how to move its HTTP port."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from ..common.address import Address, parse_address
from .command import engine_part, is_vllm, option

_PLACING = ("--host", "--port", "--nnodes", "--node-rank", "--dist-init-addr", "--nccl-init-addr")
_PORT = re.compile(r"""(?<!\S)--port(?:=|[\s\\]+)[^\s;&|)]+""")
_WATCHDOG_PORT_OFFSET = 82
"""From the rendezvous port. SGLang's own ports are the next few above that."""


class Node(NamedTuple):
    nodes: int = 1
    rank: int = 0
    rendezvous: str = ""
    """`--dist-init-addr`, where the hosts find each other. It is on the first one."""

    @property
    def head(self) -> Address:
        """Where the watchdog of the first host listens for the others."""
        host, port = parse_address(self.rendezvous.removeprefix("tcp://"))
        return Address(host, port + _WATCHDOG_PORT_OFFSET)

    @property
    def own_port(self) -> int:
        """It differs for each node, since several may share a host."""
        return self.head.port + self.rank


def node_of(command: Sequence[str]) -> Node:
    """Raises ValueError if the command gives its place in a way that cannot be read."""

    def number(name: str, default: str) -> int:
        if not re.fullmatch("[0-9]{1,3}", value := option(command, name) or default):
            raise ValueError(f"the engine's {name} is {value!r}, which is no number")
        return int(value)

    rendezvous = option(command, "--dist-init-addr") or option(command, "--nccl-init-addr")
    return Node(number("--nnodes", "1"), number("--node-rank", "0"), rendezvous or "")


def placing_options(command: Sequence[str]) -> list[str]:
    """The options of this process's own engine, with its `--config` and variables looked up.

    Raises OSError if that file cannot be read, since the engine may be able to read it.
    """
    in_file, command = {}, [os.path.expandvars(word) for word in command]
    if path := option(command, "--config"):
        text = Path(os.path.expanduser(path)).read_bytes()
        with contextlib.suppress(ValueError, TypeError, yaml.YAMLError):  # The engine reports it.
            in_file = dict(yaml.safe_load(text))
    words = ["vllm", "serve"] if is_vllm(command) else []
    for name in _PLACING:
        if (value := option(command, name) or in_file.get(name[2:])) is not None:
            words += name, str(value)
    return words


def with_port(command: Sequence[str], port: int) -> tuple[str, ...]:
    """The command with another `--port`, also inside `sh -c '...'`. All else stays as it is."""
    words, flag = list(command), f"--port {port}"
    for index, word in enumerate(command):
        if " " in word and (part := engine_part(word)):
            before, own, after = word[: part[0]], word[slice(*part)], word[part[1] :]
            moved, count = _PORT.subn(flag, own)
            # The last one counts, so it overrides one that a variable may hold.
            words[index] = before + (moved if count else f"{own} {flag}") + after
            return tuple(words)
        if index and command[index - 1] == "--port":
            words[index] = str(port)
        elif word.startswith("--port="):
            words[index] = f"--port={port}"
        elif not word.startswith("--port"):
            words[index] = _PORT.sub(flag, word)
    return tuple(words) if option(command, "--port") is not None else (*words, *flag.split())
