"""Reads what each GPU is doing, and which processes hold it.

A stuck driver can block a library call for ever, so this runs `nvidia-smi` or `amd-smi`, which
can be abandoned.
"""

from typing import Literal

import msgspec

from .amd_smi import read_amd_cards
from .programs import run_program

MAX_GPUS = 64
_FIELDS = "uuid,index,utilization.gpu,utilization.memory,power.draw,power.limit,memory.used"


class Gpu(msgspec.Struct, frozen=True):
    """A reading is None if the card does not give it."""

    uuid: str
    index: str
    use_percent: float | None = None
    """The share of time in which a kernel ran. A deadlocked kernel counts too."""
    memory_traffic_percent: float | None = None
    """The share of time in which its memory was read or written. AMD's cards have another scale."""
    power_watts: float | None = None
    power_limit_watts: float | None = None
    memory_used_mib: float | None = None
    pids: dict[int, float] = {}
    """The MiB that each process holds. In a container the ids may be those of the host."""
    vendor: Literal["nvidia", "amd"] = "nvidia"


def read_gpus() -> list[Gpu]:
    """The list is empty if there is no driver, or it does not answer. This call blocks."""
    return _read_nvidia_cards() or [Gpu(**card, vendor="amd") for card in read_amd_cards(MAX_GPUS)]


def _read_nvidia_cards() -> list[Gpu]:
    cards = query(f"--query-gpu={_FIELDS}")[:MAX_GPUS]
    users = query("--query-compute-apps=gpu_uuid,pid,used_memory") if cards else []
    found = []
    for uuid, index, *cells in cards:
        use, traffic, power, limit, memory = map(number, cells)
        pids = {int(pid): number(mib) or 0 for on, pid, mib in users if on == uuid if pid.isdigit()}
        found.append(Gpu(uuid, index, use, traffic, power, limit, memory, pids))
    return found


def query(option: str) -> list[list[str]]:
    """The rows that `nvidia-smi` gives for a `--query-...=FIELDS` option, without its errors."""
    done = run_program(["nvidia-smi", option, "--format=csv,noheader,nounits"])
    lines = done.stdout.decode(errors="replace").splitlines() if done else []
    whole = [line for line in lines if line.count(",") == option.count(",")]
    return [[cell.strip() for cell in line.split(",")] for line in whole]


def number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None  # nvidia-smi prints "[N/A]" for a value that it cannot read.
