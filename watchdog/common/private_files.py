"""Writes files that only their owner can read, whatever the umask and the folder's mode."""

import os
from pathlib import Path


def owner_only(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o600)


def write_private(path: Path, data: bytes) -> None:
    """Write a file atomically."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    part = path.with_name(f"{path.name}.part")
    try:
        with open(part, "wb", opener=owner_only) as file:
            file.write(data)
        part.replace(path)
    finally:
        if part.exists():
            part.unlink()
