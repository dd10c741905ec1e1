"""What only one watchdog can have: its state directory and its sockets."""

import socket
from dataclasses import dataclass
from pathlib import Path

from ..common import systemd
from ..common.address import Address, listen_on
from ..common.state_dir import lock_state_dir
from .config.model import Config
from .handover.messages import Offer


@dataclass(frozen=True, slots=True)
class Holdings:
    state_dir: Path
    lock: int
    admin: socket.socket
    relays: dict[str, socket.socket]


def acquire(config: Config, state_dir: Path) -> Holdings:
    passed = systemd.passed_sockets()

    def bind(address: Address, purpose: str) -> socket.socket:
        return passed.get(address.port) or listen_on(address, purpose)

    relays = {e.name: bind(e.listen, "the relay") for e in config.engines if e.listen}
    admin = bind(config.admin, "the admin listener")
    return Holdings(state_dir, lock_state_dir(state_dir), admin, relays)


def inherit(offer: Offer, state_dir: Path) -> Holdings:
    relays = {name: socket.socket(fileno=file) for name, file in offer.relays.items()}
    return Holdings(state_dir, offer.lock, socket.socket(fileno=offer.admin), relays)
