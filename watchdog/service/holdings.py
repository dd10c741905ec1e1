"""What only one watchdog can have: its state directory and its sockets."""

import contextlib
import socket
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..common import systemd
from ..common.address import Address, listen_on
from ..common.state_dir import lock_state_dir
from ..engine.node import Node
from .config.model import Config
from .config.taken_port import choose_admin
from .handover.messages import Offer


@dataclass(frozen=True, slots=True)
class Holdings:
    state_dir: Path
    lock: int
    admin: socket.socket
    relays: dict[str, socket.socket]
    hosts: socket.socket | None
    """For the watchdogs of the engine's other hosts."""


def state_dir_of(config: Config, node: Node | None) -> Path:
    """A worker has its own below the head's, since the hosts may share a file system."""
    shared = config.own_state_dir
    if not (node and node.rank):
        return shared
    with contextlib.suppress(OSError):  # Locking the directory reports what is wrong.
        shared.mkdir(mode=0o700, parents=True, exist_ok=True)
    return shared / f"node-{node.rank}"


def acquire(config: Config, state_dir: Path, node: Node | None) -> Holdings:
    passed = systemd.passed_sockets()

    def bind(address: Address, purpose: str, *, later: bool = False) -> socket.socket:
        return passed.get(address.port) or listen_on(address, purpose, later=later)

    # A taken port opens when the engine's does, since platforms take that for readiness.
    later = node is not None
    relays = {e.name: bind(e.listen, "the relay", later=later) for e in config.engines if e.listen}
    bind_admin = partial(bind, purpose="the admin listener")
    may_move = node is not None and "admin" not in config.model_fields_set
    admin = choose_admin(config, bind_admin) if may_move else bind_admin(config.admin)
    hosts = None
    if node and node.nodes > 1:
        # The head's name may not resolve yet, so its address is not known.
        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        host = "127.0.0.1" if node.head.host in ("127.0.0.1", "localhost") else everywhere
        hosts = bind(Address(host, node.own_port), "the engine's other hosts")
    return Holdings(state_dir, lock_state_dir(state_dir), admin, relays, hosts)


def inherit(offer: Offer, state_dir: Path) -> Holdings:
    relays = {name: socket.socket(fileno=file) for name, file in offer.relays.items()}
    hosts = None if offer.hosts is None else socket.socket(fileno=offer.hosts)
    return Holdings(state_dir, offer.lock, socket.socket(fileno=offer.admin), relays, hosts)
