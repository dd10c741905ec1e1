"""Asks the kernel which user holds the other end of a TCP connection on this machine."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, ip_address
from pathlib import Path

Endpoint = tuple[str, int]
_MAPPED = bytes(10) + b"\xff\xff"
_EVERY_UID = ["0", "0", str(2**32 - 1)]


def user_of(peer: Endpoint, own: Endpoint) -> int | None:
    """The peer's uid, or None if that cannot be told. This call blocks."""
    with suppress(OSError, ValueError):
        # A table that changes while it is read may skip a row.
        for _ in range(2):
            for uid, inode in _sockets(peer, own):
                # A socket that its process has closed has no inode, and is listed as root's.
                return uid if inode and not _is_overflow_uid(uid) else None
    return None


def _sockets(local: Endpoint, remote: Endpoint) -> Iterator[tuple[int, int]]:
    """An IPv6 socket may hold an IPv4 connection, under mapped addresses."""
    ends = [_packed(host) for host, _ in (local, remote)]
    tables = {"tcp6": ends}
    if all(end.startswith(_MAPPED) for end in ends):
        tables = {"tcp": [end.removeprefix(_MAPPED) for end in ends], **tables}
    for table, (near, far) in tables.items():
        wanted = f" {_as_in_proc(near, local[1])} {_as_in_proc(far, remote[1])} "
        with suppress(FileNotFoundError), open(f"/proc/self/net/{table}") as rows:
            for fields in (row.split() for row in rows if wanted in row):
                yield int(fields[7]), int(fields[9])


def _packed(host: str) -> bytes:
    address = ip_address(host)
    return _MAPPED + address.packed if isinstance(address, IPv4Address) else address.packed


def _as_in_proc(address: bytes, port: int) -> str:
    """As in proc_net(5): words of 32 bits, each in the machine's byte order."""
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", address)) + f":{port:04X}"


def _is_overflow_uid(uid: int) -> bool:
    """In a user namespace, all the users that it does not map are listed under one uid."""
    return (
        uid != 0
        and uid == int(Path("/proc/sys/kernel/overflowuid").read_text())
        and Path("/proc/self/uid_map").read_text().split() != _EVERY_UID
    )
