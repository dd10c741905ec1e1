"""Addresses to listen on, and their sockets."""

import errno
import ipaddress
import os
import socket
from typing import Annotated, NamedTuple

from pydantic import PlainValidator

from .errors import UserError

BACKLOG = 4096


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def local(self) -> "Address":
        """Where a process on the same host reaches this address."""
        return self._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))


def parse_address(value: object) -> Address:
    """Read `HOST:PORT`, `[IPV6]:PORT`, `:PORT` (every interface) or `PORT` (loopback)."""
    if isinstance(value, Address):
        return value
    host, colon, port = str(value).strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535) or any(
        character in host for character in "/ "
    ):
        raise ValueError(f"{value!r} is not an address; write it like 127.0.0.1:30080")
    return Address(host.strip("[]") or ("0.0.0.0" if colon else "127.0.0.1"), int(port))


ListenAddress = Annotated[Address, PlainValidator(parse_address)]


def is_loopback(host: str) -> bool:
    """Whether a host name or address can only mean this machine."""
    if host.lower().removesuffix(".") == "localhost":
        return True
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def listen_on(address: Address, purpose: str, *, later: bool = False) -> socket.socket:
    """With `later`, the port is only reserved, and refuses connections until `open_port`."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        # `localhost` has both families, and clients that try only one try IPv4.
        family, _, _, _, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family) as server:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, address.host != "::")
            # Accepted sockets inherit this. uvloop sets it on them anyway, but asyncio does not.
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.bind(where)
            if later:  # Otherwise another program could still bind it.
                server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            else:
                open_port(server)
            return server.dup()
    except (socket.gaierror, UnicodeError):
        cause = "the host name is unknown"
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        cause = "the port is already in use" if in_use else os.strerror(error.errno or 0).lower()
    raise UserError(f"cannot listen on {address} for {purpose}: {cause}")


def open_port(bound: socket.socket) -> None:
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.listen(BACKLOG)


def is_open(bound: socket.socket) -> bool:
    return bool(bound.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
