"""Finds faults of the GPUs: Xid lines in the kernel's log, uncorrected ECC errors and throttling.

They are evidence for a page and a report. A fault's text is built from parsed numbers and our own
words, so nothing that another program wrote to the log can reach a page.
"""

import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Literal

import msgspec

from . import gpu
from .programs import run_program

MAX_FAULTS = 16
MAX_AGE = 3600.0
MAX_READS = 2000
"""The records that one call takes from the device. The next call goes on from there."""
PROGRAM_INTERVAL = 30.0
_MAX_RECORD = 8192
_MAX_PROGRAM_OUTPUT = 1 << 20
_PROGRAMS = (
    ("journalctl", "-k", "--quiet", "--no-pager", "--output=short-monotonic", "--lines=5000"),
    ("dmesg",),
)

# The device gives "level,sequence,microseconds,flags;message", with line breaks escaped.
_DEVICE_RECORD = re.compile(r"\d+,\d+,(\d{1,20}),[^;]*;(.*)")
# The programs give "[seconds] message", and indent the further lines of a message.
_PRINTED_RECORD = re.compile(r"^\[ *(\d{1,12}\.\d+)\] (?:\S+ kernel: )?(.*(?:\n .*)*)", re.M)

_PCI = r"(?P<pci>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})"
_IDENTITY = re.compile(rf"NVRM: GPU at (?:PCI:)?{_PCI}: (?P<uuid>GPU-[0-9a-f-]{{36}})")
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_PCI}[^)]{{0,40}}\): (?P<code>\d{{1,5}})\b")
_SXID = re.compile(
    rf"nvidia-nvswitch\d+: SXid \(PCI:{_PCI}\.\d\): (?P<code>\d{{1,5}}), (?P<harm>Fatal|Non-fatal)"
)
_OFF_THE_BUS = re.compile(
    rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_PCI}.{{0,200}}fallen off the bus", re.S
)
_XID_OFF_THE_BUS = 79
_XID_MEANINGS = {
    13: "a kernel raised an exception",
    31: "a kernel used a bad address",
    43: "a program's fault stopped its work",
    45: "its work was cancelled, after a kill or another fault",
    48: "an uncorrected ECC error",
    62: "its micro-controller has halted",
    63: "bad memory was marked for replacement",
    64: "bad memory could not be replaced",
    74: "an NVLink error",
    _XID_OFF_THE_BUS: "it has fallen off the bus",
    92: "many corrected ECC errors",
    94: "an ECC error that hit one program",
    95: "an ECC error that hit every program",
    109: "a context switch timed out",
    119: "its firmware does not answer",
    120: "its firmware has failed",
    140: "an ECC error that it could not recover from",
    154: "it needs a recovery action, such as a reset",
}

_REASON_GROUPS = ("clocks_event_reasons", "clocks_throttle_reasons")
"""The present name of these fields, and the one that older drivers know."""
_SLOWDOWNS = {
    "hw_thermal_slowdown": "heat",
    "sw_thermal_slowdown": "heat",
    "hw_power_brake_slowdown": "the power supply's brake",
    # This one is also active with hardware's two causes above, so it comes last.
    "hw_slowdown": "its hardware protection",
}


class GpuFault(msgspec.Struct, frozen=True):
    kind: Literal["xid", "ecc", "throttling"]
    text: str
    uuid: str | None = None
    age: float = 0.0
    """The seconds since it was last logged, or 0 for a present condition."""


class KernelLog:
    """Follows the kernel's log. Its calls block, and may come from any thread."""

    def __init__(
        self, path: Path | str = "/dev/kmsg", clock: Callable[[], float] = monotonic
    ) -> None:
        """`clock` gives the seconds since the machine started, as the log's own stamps do."""
        self._path = path
        self._clock = clock
        self._lock = threading.Lock()
        self._device: int | None = None
        self._unfinished = b""
        self._next_attempt = 0.0
        self._newest_stamp = self._known_until = -1.0
        """A program or a newly opened device repeats the faults up to `_known_until`."""
        self._caught_up_at = 0.0
        self._faults: dict[tuple[str, str | None], float] = {}
        """When each text and GPU address was last logged, oldest first."""
        self._uuids: dict[str, str] = {}

    def read(self, urgent: bool = False) -> list[GpuFault]:
        """The faults of the last hour, newest first.

        Without the device a program has to be run, which is done only now and then unless `urgent`.
        """
        with self._lock:
            now = self._clock()
            if self._device is None and (urgent or now >= self._next_attempt):
                self._next_attempt = now + PROGRAM_INTERVAL
                self._known_until = self._newest_stamp
                self._open_device_or_run_program(now)
            if self._device is not None:
                self._read_device(self._device, now)
            return [
                GpuFault("xid", text, self._uuids.get(pci or ""), now - at)
                for (text, pci), at in reversed(self._faults.items())
                if now - at <= MAX_AGE
            ]

    def close(self) -> None:
        # Without a device the lock may be held for seconds, by a call that waits for a program.
        if self._device is not None:
            with self._lock:
                self._close_device()

    def _open_device_or_run_program(self, now: float) -> None:
        try:
            self._device = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            self._read_program(now)

    def _close_device(self) -> None:
        if self._device is not None:
            os.close(self._device)
        self._device, self._unfinished = None, b""

    def _read_device(self, device: int, now: float) -> None:
        for _ in range(MAX_READS):
            try:
                data = os.read(device, _MAX_RECORD)
            except BrokenPipeError:
                continue  # Unread records were overwritten. The next read gives the oldest left.
            except BlockingIOError:
                data = b""
            except OSError:
                self._close_device()
                self._known_until = self._newest_stamp
                self._read_program(now)
                return
            if not data:
                self._caught_up_at = now
                return
            *lines, rest = (self._unfinished + data).split(b"\n")
            self._unfinished = rest[:_MAX_RECORD]
            for line in lines:
                if record := _DEVICE_RECORD.match(line.decode(errors="replace")):
                    self._note(int(record[1]) / 1e6, record[2], now)

    def _read_program(self, now: float) -> None:
        for command in _PROGRAMS:
            done = run_program(command)
            output = done.stdout[-_MAX_PROGRAM_OUTPUT:].decode(errors="replace") if done else ""
            # `journalctl` also succeeds, with no records, for a user who may not see them.
            if records := _PRINTED_RECORD.findall(output):
                for stamp, message in records:
                    self._note(float(stamp), message, now)
                self._caught_up_at = now
                return

    def _note(self, stamp: float, message: str, now: float) -> None:
        if identity := _IDENTITY.match(message):
            if len(self._uuids) < gpu.MAX_GPUS:
                self._uuids[identity["pci"]] = identity["uuid"]
        elif (fault := _fault_in(message)) and stamp > self._known_until:
            self._newest_stamp = max(stamp, self._newest_stamp)
            self._faults.pop(fault, None)
            # The log's clock drifts from ours, but a new record was written since the last look.
            self._faults[fault] = min(max(stamp, self._caught_up_at), now)
            if len(self._faults) > MAX_FAULTS:
                del self._faults[next(iter(self._faults))]


def _fault_in(message: str) -> tuple[str, str | None] | None:
    """The text for a kernel message's fault, and its GPU's address. A switch is no GPU."""
    if found := _SXID.match(message):
        harm = "a fatal" if found["harm"] == "Fatal" else "a non-fatal"
        return f"SXid {int(found['code'])} on PCI {found['pci']} ({harm} NVSwitch error)", None
    if found := _XID.match(message):
        code = int(found["code"])
    elif found := _OFF_THE_BUS.match(message):
        code = _XID_OFF_THE_BUS
    else:
        return None
    meaning = f" ({_XID_MEANINGS[code]})" if code in _XID_MEANINGS else ""
    return f"Xid {code} on PCI {found['pci']}{meaning}", found["pci"]


def read_card_faults() -> list[GpuFault]:
    """The ECC errors since the driver was loaded, and harmful throttling now. This call blocks."""
    cards = _query_cards("ecc.errors.uncorrected.volatile.total")
    if not cards:
        return []  # There is no driver, or it is stuck and each further query would wait too.
    faults = []
    for uuid, index, (cell,) in cards:
        if cell.isdecimal() and (count := int(cell)):
            text = f"GPU {index} has {count} uncorrected ECC error{'' if count == 1 else 's'}"
            faults.append(GpuFault("ecc", text, uuid))
    # One unknown field fails a whole query, so each name is asked for by itself.
    answers = (
        _query_cards(*(f"{group}.{name}" for name in _SLOWDOWNS)) for group in _REASON_GROUPS
    )
    for uuid, index, cells in next(filter(None, answers), []):
        if "Active" in cells:
            cause = list(_SLOWDOWNS.values())[cells.index("Active")]
            faults.append(GpuFault("throttling", f"GPU {index} is slowed by {cause}", uuid))
    return faults


def _query_cards(*fields: str) -> list[tuple[str | None, int, list[str]]]:
    """Each card's UUID, its index, and its values of `fields`."""
    rows = gpu.query(f"--query-gpu=uuid,index,{','.join(fields)}")[: gpu.MAX_GPUS]
    return [
        (uuid if uuid.startswith("GPU-") else None, int(index), cells)
        for uuid, index, *cells in rows
        if index.isdecimal()
    ]
