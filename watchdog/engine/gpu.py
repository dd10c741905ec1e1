"""GPU use and power from NVML, through `nvidia-smi`. Evidence only: hangs show 0% and 100% alike.

A stuck driver can block an NVML call for ever, so it is made in a process that can be abandoned.
"""

import shutil
import subprocess
from typing import NamedTuple

_TIMEOUT = 5.0


class Gpu(NamedTuple):
    gpu: str
    use_percent: float | None
    power_watts: float | None
    power_limit_watts: float | None
    memory_used_mib: float | None
    pids: tuple[int, ...]


def read_gpus() -> list[Gpu]:
    """Empty where there is no NVIDIA driver. It blocks."""
    fields = "uuid,index,utilization.gpu,power.draw,power.limit,memory.used"
    gpus = [row for row in _query(f"--query-gpu={fields}") if len(row) == 6]
    users = _query("--query-compute-apps=gpu_uuid,pid") if gpus else []
    return [
        Gpu(
            index,
            _number(use),
            _number(power),
            _number(limit),
            _number(memory),
            tuple(int(row[-1]) for row in users if row[0] == uuid and row[-1].isdigit()),
        )
        for uuid, index, use, power, limit, memory in gpus
    ]


def _query(what: str) -> list[list[str]]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        process = subprocess.Popen(
            [program, what, "--format=csv,noheader,nounits"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
    except OSError:
        return []
    try:
        output = process.communicate(timeout=_TIMEOUT)[0]
    except subprocess.TimeoutExpired:
        process.kill()  # Not waited for: it may be stuck in the driver.
        return []
    return [[cell.strip() for cell in line.split(",")] for line in output.splitlines()]


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None  # "[N/A]"
