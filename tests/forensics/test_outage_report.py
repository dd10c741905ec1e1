"""The reports of an engine that hangs, fails or crawls."""

from contextlib import closing

import msgspec
import pytest

from sglang_watchdog.engine.versions import read_versions
from sglang_watchdog.forensics.report.document import write_report
from sglang_watchdog.store import database
from sglang_watchdog.store.reader import Store


def report(folder, kind, reason_code, figures=None, **evidence):
    incident = dict.fromkeys(("engine", "summary", "reason", "action"), "x")
    incident |= {"id": "inc-1", "kind": kind, "severity": "error", "reason_code": reason_code}
    incident |= {"began_at": 1, "opened_at": 2, "figures": figures or {}}
    record, details = (msgspec.json.encode(each) for each in (incident, {"evidence": evidence}))
    with closing(database.open_for_writing(folder)) as connection:
        connection.execute("INSERT INTO incidents VALUES ('inc-1', 2, NULL, ?)", [record])
        connection.execute("INSERT INTO evidence VALUES ('inc-1', 0, 2, ?)", [details])
        return write_report(Store(connection, folder), "inc-1").markdown


@pytest.mark.parametrize(("depth", "said"), [(25, []), (30, ["5"]), (64, ["39 or more"])])
def test_a_wedge_keeps_its_identifiers_and_says_when_a_stack_is_cut(tmp_path, depth, said):
    stack = {"ranks": ["TP0"], "site": "all_reduce (run_batch)", "frames": ["f (a.py:1)"] * depth}
    lines = report(tmp_path, "wedge", "ranks_out_of_step", stacks=[stack]).splitlines()
    assert lines[0] == "# The engine hangs in all_reduce (ranks_out_of_step)"
    assert [line.rpartition(": ")[2] for line in lines if "cut here" in line] == said


def test_the_versions_are_those_that_the_engines_process_sees(tmp_path):
    files = {
        "proc/7/maps": "7f-80 r-xp 0 08:01 9    /my venv/torch/lib/libtorch_cpu.so\n",
        "proc/7/root/my venv/torch/version.py": "__version__ = '2.9.1+cu128'\n"
        "cuda: Optional[str] = '12.8'\nhip: Optional[str] = None\n",
        "proc/7/root/etc/os-release": 'NAME="Ubuntu"\nPRETTY_NAME="Ubuntu 24.04.1 LTS"\n',
        "sys/module/nvidia/version": "570.86.15\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    written = report(tmp_path, "wedge", "scheduler_stalled", versions=read_versions(7, tmp_path))
    assert (
        "| torch | `2.9.1+cu128` |\n| torch's CUDA | `12.8` |\n| NVIDIA driver | `570.86.15` |\n"
        "| OS | `Ubuntu 24.04.1 LTS` |\n| Kernel |"
    ) in written
    assert list(read_versions(8, tmp_path)) == ["NVIDIA driver", "Kernel"]


@pytest.mark.parametrize(
    ("reason", "title"),
    [("errors", "fails many"), ("lost", "loses requests"), ("slow", "is far slower")],
)
def test_a_degraded_engine_has_a_report_of_its_own(tmp_path, reason, title):
    written = report(tmp_path, "degraded", reason, {"slow_dp_ranks": "2"})
    assert written.startswith(f"# The engine {title}")
    assert "| `slow_dp_ranks` | `2` |" in written and "capture" not in written
