import os
import sys

import msgspec
import pytest

from sglang_watchdog.engine.gpu_faults import (
    MAX_AGE,
    MAX_FAULTS,
    MAX_READS,
    PROGRAM_INTERVAL,
    GpuFault,
    KernelLog,
    read_card_faults,
)
from sglang_watchdog.forensics.report import outage
from sglang_watchdog.store.records import Evidence, Incident

UUID = "GPU-11111111-2222-3333-4444-555555555555"
XID_79 = "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off"
OFF_THE_BUS = "Xid 79 on PCI 0000:3b:00 (it has fallen off the bus)"
THREE_LINES = (
    "NVRM: The NVIDIA GPU 0000:3b:00.0\nNVRM: (PCI ID: 10de:2330) installed in this system has\n"
    "NVRM: fallen off the bus and is not responding to commands."
)


class Machine:
    """A clock, a file in the format of /dev/kmsg, and a PATH with only our stand-ins on it."""

    def __init__(self, folder):
        self.folder = folder
        self.now = 10_000.0
        self.log = KernelLog(folder / "kmsg", lambda: self.now)

    def write(self, message, ago=0.0):
        escaped = message.replace("\n", "\\x0a")
        with (self.folder / "kmsg").open("a") as file:
            file.write(f"4,7,{int((self.now - ago) * 1e6)},-;{escaped}\n SUBSYSTEM=pci\n")

    def install(self, name, source):
        script = self.folder / name
        count = f"print({name!r}, file=open({str(self.folder / 'runs')!r}, 'a'))"
        script.write_text(f"#!{sys.executable} -S\n{count}\n{source}\n")
        script.chmod(0o755)

    def runs(self):
        return (self.folder / "runs").read_text().split()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    machine = Machine(tmp_path)
    yield machine
    machine.log.close()


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (XID_79, OFF_THE_BUS),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", OFF_THE_BUS),
        (THREE_LINES, OFF_THE_BUS),
        ("NVRM: Xid (0000:01:00): 8, Channel 00000001", "Xid 8 on PCI 0000:01:00"),
        (
            "NVRM: Xid (PCI:0000:01:00 GPU-I:05): 94, pid=7, name=SECRET, Contained: SM (0x1)",
            "Xid 94 on PCI 0000:01:00 (an ECC error that hit one program)",
        ),
        (
            "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress error",
            "SXid 12028 on PCI 0000:05:00 (a non-fatal NVSwitch error)",
        ),
        (
            "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
            "SXid 20034 on PCI 0000:05:00 (a fatal NVSwitch error)",
        ),
    ],
)
def test_a_kernel_message_becomes_a_fault_in_our_own_words(machine, message, text):
    machine.write(message, ago=5)
    assert machine.log.read() == [GpuFault("xid", text, None, 5)]


@pytest.mark.parametrize(
    "message",
    [
        "r8169 0000:02:00.0 eth0: RTL8168h/8111h, XID 541, IRQ 130",
        "NVRM: loading NVIDIA UNIX x86_64 Kernel Module",
        f"audit: comm={XID_79}",
        "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Severity 0 Engine instance 32",
    ],
)
def test_other_messages_are_no_faults(machine, message):
    machine.write(message)
    assert machine.log.read() == []


def test_repeats_are_merged_and_a_fault_is_forgotten_after_an_hour(machine):
    machine.write(f"NVRM: GPU at PCI:0000:3b:00: {UUID}", ago=9000)
    machine.write("NVRM: Xid (PCI:0000:3b:00): 13, Graphics Exception", ago=MAX_AGE + 1)
    machine.write(XID_79, ago=60)
    machine.write(THREE_LINES, ago=50)
    assert machine.log.read() == [GpuFault("xid", OFF_THE_BUS, UUID, 50)]
    machine.now += MAX_AGE - 50
    assert [fault.age for fault in machine.log.read()] == [MAX_AGE]
    machine.now += 1
    assert machine.log.read() == []


def test_only_the_newest_faults_are_kept(machine):
    for code in range(200, 240):
        machine.write(f"NVRM: Xid (PCI:0000:3b:00): {code}, x")
    codes = [int(fault.text.split()[1]) for fault in machine.log.read()]
    assert codes == list(range(239, 239 - MAX_FAULTS, -1))


@pytest.mark.parametrize(("drift", "age"), [(-2 * MAX_AGE, 1), (500, 0)])
def test_a_new_fault_is_new_however_the_logs_clock_has_drifted(machine, drift, age):
    machine.write("Linux version", ago=machine.now)
    assert machine.log.read() == []
    machine.now += 1
    machine.write(XID_79, ago=-drift)
    assert [fault.age for fault in machine.log.read()] == [age]


def test_an_empty_device_does_not_block_and_a_split_record_is_joined(machine):
    os.mkfifo(machine.folder / "kmsg")
    with open(machine.folder / "kmsg", "r+b", buffering=0) as device:
        device.write(b"\xff nonsense\n4,1,10000000000,-;NVRM: Xid (PCI:00")
        assert machine.log.read() == []
        device.write(b"00:3b:00): 79, x\n")
        assert [fault.text for fault in machine.log.read()] == [OFF_THE_BUS]


def test_overruns_are_survived_and_one_call_reads_only_so_much(machine, monkeypatch):
    """Only the kernel can make a read fail in this way."""
    machine.write(XID_79)
    overruns, real_read = [BrokenPipeError()] * (MAX_READS + 1), os.read

    def read(descriptor, size):
        if overruns:
            raise overruns.pop()
        return real_read(descriptor, size)

    with monkeypatch.context() as patch:
        patch.setattr(os, "read", read)
        first, second = machine.log.read(), machine.log.read()
    assert first == [] and [fault.text for fault in second] == [OFF_THE_BUS]


@pytest.mark.parametrize(("program", "lead"), [("journalctl", "host kernel: "), ("dmesg", "")])
@pytest.mark.parametrize("device", ["missing", "unreadable"])
def test_without_the_device_a_program_is_run_now_and_then(machine, program, lead, device):
    if device == "unreadable":
        (machine.folder / "kmsg").mkdir()
    machine.install("journalctl", "print('-- No entries --')")
    message = THREE_LINES.replace("\n", "\n          ")
    output = f"[    0.000000] {lead}Linux version\n[ 9990.000000] {lead}{message}"
    machine.install(program, f"print({output!r})")
    assert machine.log.read() == [GpuFault("xid", OFF_THE_BUS, None, 10)]
    machine.now += PROGRAM_INTERVAL - 1
    assert machine.log.read()[0].age == 39 and machine.runs().count(program) == 1
    machine.now += 1
    assert machine.log.read()[0].age == 40 and machine.runs().count(program) == 2
    assert machine.log.read(urgent=True)[0].age == 40 and machine.runs().count(program) == 3


def test_a_log_that_cannot_be_read_is_tried_again(machine):
    machine.install("dmesg", "raise SystemExit('dmesg: Operation not permitted')")
    assert machine.log.read() == []
    machine.write(XID_79)
    assert machine.log.read(urgent=True)


NVIDIA_SMI = """
import sys
group, cards = {!r}, {!r}
fields = sys.argv[1].partition("=")[2].split(",")
for field in fields:
    if field.startswith("clocks_") and not field.startswith(group + "."):
        print(f'Field "{{field}}" is not a valid field to query.')
        sys.exit(2)
for index, (errors, *active) in enumerate(cards):
    row = {{"uuid": f"GPU-{{index}}", "index": index}}
    row["ecc.errors.uncorrected.volatile.total"] = errors
    row.update((f"{{group}}.{{reason}}", "Active") for reason in active)
    print(", ".join(str(row.get(field, "Not Active")) for field in fields))
"""
CARDS = [
    (0, "gpu_idle", "sw_power_cap"),
    ("[N/A]", "hw_slowdown", "hw_thermal_slowdown"),
    (1, "hw_slowdown", "hw_power_brake_slowdown"),
    (2,),
    (0, "hw_slowdown"),
    (0, "sw_thermal_slowdown"),
]
ECC_FAULTS = [
    GpuFault("ecc", "GPU 2 has 1 uncorrected ECC error", "GPU-2"),
    GpuFault("ecc", "GPU 3 has 2 uncorrected ECC errors", "GPU-3"),
]


@pytest.mark.parametrize("group", ["clocks_event_reasons", "clocks_throttle_reasons"])
def test_ecc_errors_and_harmful_throttling_are_read_from_new_and_old_drivers(machine, group):
    machine.install("nvidia-smi", NVIDIA_SMI.format(group, CARDS))
    assert read_card_faults() == [
        *ECC_FAULTS,
        GpuFault("throttling", "GPU 1 is slowed by heat", "GPU-1"),
        GpuFault("throttling", "GPU 2 is slowed by the power supply's brake", "GPU-2"),
        GpuFault("throttling", "GPU 4 is slowed by its hardware protection", "GPU-4"),
        GpuFault("throttling", "GPU 5 is slowed by heat", "GPU-5"),
    ]


def test_ecc_errors_are_read_from_a_driver_that_knows_neither_name(machine):
    machine.install("nvidia-smi", NVIDIA_SMI.format("clocks_other", CARDS))
    assert read_card_faults() == ECC_FAULTS


def test_a_driver_that_fails_is_asked_once(machine):
    assert read_card_faults() == []
    machine.install("nvidia-smi", "print('It failed, so no GPU, sorry')")
    assert read_card_faults() == [] and machine.runs() == ["nvidia-smi"]


def incident_with(code):
    words = dict.fromkeys(("id", "engine", "summary", "action", "reason"), "A sentence.")
    fields = {"kind": "wedge", "severity": "critical", "began_at": 0, "opened_at": 0}
    return msgspec.convert({**words, **fields, "reason_code": code}, Incident)


def report(*saved):
    """The findings and the likely cause, for evidence that was saved once a minute."""
    incident = incident_with("scheduler_stalled")
    evidence = [
        Evidence(at=60 * minute, details={"evidence": msgspec.to_builtins(seen)})
        for minute, seen in enumerate(saved)
    ]
    return "\n\n".join(outage.findings(evidence)), outage.likely_cause(incident, evidence)


STACK = {"ranks": ["TP0"], "site": "synchronize", "frames": ["synchronize (streams.py:1)"]}


def test_a_report_lists_each_fault_once_and_names_them_in_the_cause():
    first = [GpuFault("xid", OFF_THE_BUS, UUID, 300), ECC_FAULTS[1]]
    later = [GpuFault("xid", "Xid 8 on PCI 0000:01:00", None, 15), ECC_FAULTS[1]]
    findings, cause = report({"gpu_faults": first}, {"gpu_faults": later}, {"gpu_faults": []})
    phrases = [
        f"{OFF_THE_BUS}, logged 5 min before the outage was found",
        "GPU 3 has 2 uncorrected ECC errors",
        "Xid 8 on PCI 0000:01:00, logged 45 s after the outage was found",
    ]
    assert "## GPU faults\n\n- " + "\n- ".join(phrases) + "\n\n" in findings
    assert cause.endswith(f"A GPU fault may be behind it: {'; '.join(phrases)}.")


def test_a_report_says_what_each_group_of_ranks_does():
    findings, _ = report({"stacks": [{**STACK, "activity": "waiting for its GPU"}]})
    assert "**TP0** in `synchronize`, waiting for its GPU\n" in findings


def test_evidence_without_faults_or_activities_is_still_reported():
    findings, cause = report({"stacks": [STACK]})
    assert "**TP0** in `synchronize`\n" in findings and "GPU fault" not in findings + cause


@pytest.mark.parametrize(
    ("code", "words"),
    [("startup_stalled", "No rank worked"), ("proxy_answers", "Something in front of the engine")],
)
def test_the_cause_and_the_title_follow_the_reason_code(code, words):
    assert outage.likely_cause(incident_with(code), []).startswith(words)
    assert outage.title(incident_with(code), []) == f"The engine hangs ({code})"
