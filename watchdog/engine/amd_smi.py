"""Runs `amd-smi`, and reads its JSON as ROCm 6.2 to 7.2 print it.

Any value or section may be replaced by a string, such as "N/A" or "No running processes detected".
"""

import re
import socket
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from .programs import run_program

_MAX_OUTPUT = 8 << 20
_DOCUMENT = re.compile(rb'^(?:\[\s*\{|\{\s*")', re.MULTILINE)
_UUID = re.compile("[0-9a-f-]{36}")
_PERCENT, _WATTS = {"%": 1.0}, {"W": 1.0}
_MIB = {"B": 2**-20, "KB": 2**-10, "MB": 1.0, "GB": 2**10}
_MAX_WATTS, _MAX_MIB = 10_000, 1 << 24


class _Quantity(msgspec.Struct):
    value: float | str | None = None
    unit: str = ""


_Value = _Quantity | float | str | None


class _AmdUsage(msgspec.Struct):
    gfx_activity: _Value = None
    umc_activity: _Value = None


class _AmdPower(msgspec.Struct):
    socket_power: _Value = None


class _AmdMemory(msgspec.Struct):
    used_vram: _Value = None
    vram_mem: _Value = None


class _AmdLimit(msgspec.Struct):
    socket_power: _Value = None
    ppt0: "_AmdLimit | str" = ""
    """ROCm 7.2 has the sustained limit in here, under the next name."""
    socket_power_limit: _Value = None


class _AmdProcess(msgspec.Struct):
    pid: int | str = ""
    memory_usage: _AmdMemory | str = ""
    mem_usage: _Value = None


class _ProcessEntry(msgspec.Struct):
    process_info: _AmdProcess | str = ""


class _AmdRow(msgspec.Struct):
    """What a subcommand prints for one GPU, or for one partition of a card."""

    gpu: int
    uuid: str = ""
    usage: _AmdUsage | str = ""
    power: _AmdPower | str = ""
    mem_usage: _AmdMemory | str = ""
    limit: _AmdLimit | str = ""
    process_list: list[_ProcessEntry] | str = ""


class _GpuData(msgspec.Struct):
    gpu_data: list[_AmdRow]


def read_amd_cards(limit: int) -> list[dict[str, Any]]:
    """The fields of each card's `Gpu`. There are none if `amd-smi` does not answer. It blocks."""
    try:
        metrics = _ask("metric", "--usage", "--power", "--mem-usage")
        if not (indexes := tuple(metrics)):
            return []
        ids, limits = _ids(_ask_once(indexes, "list")), _ask_once(indexes, "static", "--limit")
        users = _ask("process")
    except TimeoutError:
        return []  # It is missing, or the driver is stuck and each further call would wait too.
    return [
        {
            "uuid": ids.get(index, f"{socket.gethostname()}/{index}"),
            "index": str(index),
            "use_percent": _number(_at(row, "usage", "gfx_activity"), _PERCENT, 100),
            "memory_traffic_percent": _number(_at(row, "usage", "umc_activity"), _PERCENT, 100),
            "power_watts": _watts(row, "power", "socket_power"),
            "power_limit_watts": _watts(limits.get(index), "limit", "socket_power")
            or _watts(limits.get(index), "limit", "ppt0", "socket_power_limit"),
            "memory_used_mib": _mib(row, "mem_usage", "used_vram"),
            "pids": _pids(users.get(index)),
        }
        for index, row in list(metrics.items())[:limit]
    ]


def _ask(*arguments: str) -> dict[int, _AmdRow]:
    """The rows by their index, or none after an error. Raises TimeoutError if nothing answers."""
    if (done := run_program(["amd-smi", *arguments, "--json"])) is None:
        raise TimeoutError
    # A warning about the user's groups may come before the document.
    if start := _DOCUMENT.search(output := done.stdout[:_MAX_OUTPUT]):
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):
            found = msgspec.json.decode(output[start.start() :], type=list[_AmdRow] | _GpuData)
            return {row.gpu: row for row in (found if isinstance(found, list) else found.gpu_data)}
    return {}


@lru_cache(maxsize=2)
def _ask_once(indexes: tuple[int, ...], *arguments: str) -> dict[int, _AmdRow]:
    """The answer is kept until the `indexes` change, as they do when a card is partitioned."""
    return _ask(*arguments)


def _ids(listed: dict[int, _AmdRow]) -> dict[int, str]:
    """The UUIDs that tell GPUs apart. The partitions of a card may share one."""
    counts = Counter(row.uuid for row in listed.values())
    return {
        index: row.uuid
        for index, row in listed.items()
        if counts[row.uuid] == 1 and _UUID.fullmatch(row.uuid)
    }


def _pids(row: _AmdRow | None) -> dict[int, float]:
    entries = row.process_list if row and isinstance(row.process_list, list) else []
    return {
        info.pid: _mib(info, "memory_usage", "vram_mem") or _mib(info, "mem_usage") or 0.0
        for info in (entry.process_info for entry in entries)
        if isinstance(info, _AmdProcess) and isinstance(info.pid, int) and 0 < info.pid < 1 << 31
    }


def _at(section: object, *names: str) -> object:
    for name in names:
        section = getattr(section, name, None)
    return section


def _watts(section: object, *names: str) -> float | None:
    """The second die of a card gives 0, which is no reading."""
    return _number(_at(section, *names), _WATTS, _MAX_WATTS) or None


def _mib(section: object, *names: str) -> float | None:
    return _number(_at(section, *names), _MIB, _MAX_MIB)


def _number(found: object, units: dict[str, float], most: float) -> float | None:
    """A number above `most`, such as 65535, is the driver's mark for a value that it lacks."""
    if isinstance(found, _Quantity) and isinstance(found.value, float) and found.unit in units:
        value = found.value * units[found.unit]
        return value if 0 <= value <= most else None
    return None
