"""Reads the versions of what an engine's process runs on. It runs none of the engine's code."""

import platform
import re
from contextlib import suppress
from pathlib import Path

from ..common.masking import one_line

_MAX_READ = 8 << 20
_TORCH_LIBRARY = re.compile(r" (/.*/torch)/lib/libtorch[^/\n]*\.so$", re.MULTILINE)


def read_versions(pid: int, root: Path = Path("/")) -> dict[str, str]:
    """Each version that can be read, by the name of its part. This call blocks.

    Files are read through the process's own root, since it may be in another container.
    """
    process = root / "proc" / str(pid)
    torch = ""
    if library := _TORCH_LIBRARY.search(_read(process / "maps")):
        torch = _read(process / f"root{library[1]}" / "version.py")
    found = {
        "torch": _assigned("__version__", torch),
        "torch's CUDA": _assigned("cuda", torch),
        "torch's ROCm": _assigned("hip", torch),
        "NVIDIA driver": _read(root / "sys/module/nvidia/version"),
        "AMD driver": _read(root / "sys/module/amdgpu/version"),
        "OS": _assigned("PRETTY_NAME", _read(process / "root/etc/os-release")),
        "Kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    return {part: one_line(version, 100) for part, version in found.items() if version.strip()}


def _assigned(name: str, text: str) -> str:
    found = re.search(rf"""^{name}(?::[^=\n]*)? ?= ?["']([^"'\n]*)""", text, re.MULTILINE)
    return found[1] if found else ""


def _read(path: Path) -> str:
    with suppress(OSError), path.open(errors="replace") as file:
        return file.read(_MAX_READ)
    return ""
