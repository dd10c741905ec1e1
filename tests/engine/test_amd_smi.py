"""AMD cards, from output that is written after amd-smi's documentation and not taken from one."""

import json
import socket
from random import Random
from subprocess import CompletedProcess

import pytest

from sglang_watchdog.engine import amd_smi
from sglang_watchdog.engine.gpu import MAX_GPUS, Gpu, read_gpus
from support.fuzzing import damaged, misshapen

UUIDS = [f"{n}{n}ff74a1-0000-1000-80aa-0123456789ab" for n in range(2)]
NOBODY = {"process_info": "No running processes detected"}
REFUSAL = {"error": "Parameter '--limit' is invalid.", "code": -2}


def pair(value, unit):
    return {"value": value, "unit": unit}


def metrics(index, use, traffic, power, memory):
    return {
        "gpu": index,
        "usage": {"gfx_activity": use, "umc_activity": traffic, "vcn_activity": ["N/A"]},
        "power": {"socket_power": power, "throttle_status": "N/A"},
        "mem_usage": {"total_vram": pair(196592, "MB"), "used_vram": memory},
    }


def answers(limit=None):
    rank = {"pid": 42, "memory_usage": {"vram_mem": pair(3 << 30, "B")}, "mem_usage": pair(0, "B")}
    other = {"pid": 43, "memory_usage": {"vram_mem": "N/A"}, "mem_usage": pair(1 << 20, "B")}
    limit = limit or {"max_power": pair(750, "W"), "socket_power": pair(700, "W")}
    return {
        "list": [{"gpu": n, "bdf": f"0000:0{n}:00.0", "uuid": UUIDS[n]} for n in range(2)],
        "static": [{"gpu": n, "limit": limit} for n in range(2)],
        "metric": [
            metrics(0, pair(97, "%"), pair(12, "%"), pair(640, "W"), pair(4000, "MB")),
            metrics(1, pair(0, "%"), "N/A", pair(139, "W"), pair(283, "MB")),
        ],
        "process": [
            {"gpu": 0, "process_list": [{"process_info": rank}, {"process_info": other}]},
            {"gpu": 1, "process_list": [NOBODY]},
        ],
    }


CARDS = [
    Gpu(UUIDS[0], "0", 97, 12, 640, 700, 4000, {42: 3072, 43: 1}, "amd"),
    Gpu(UUIDS[1], "1", 0, None, 139, 700, 283, {}, "amd"),
]


@pytest.fixture(autouse=True)
def only_stand_ins(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    amd_smi._ask_once.cache_clear()


@pytest.fixture
def read(tmp_path):
    """Reads the GPUs through a program that prints these documents, and notes its calls."""
    script = tmp_path / "amd-smi"
    script.write_text('#!/bin/sh\necho "$*" >> "$0.calls"\nexec /bin/cat "$0.$1"\n')
    script.chmod(0o755)

    def read(documents, warning=""):
        for name, document in documents.items():
            (tmp_path / f"amd-smi.{name}").write_text(warning + json.dumps(document, indent=4))
        return read_gpus()

    read.calls = lambda: (tmp_path / "amd-smi.calls").read_text().splitlines()
    return read


def test_a_reading_takes_two_calls_once_the_cards_are_known(read):
    assert read(answers()) == read({}) == CARDS
    metric, process = "metric --usage --power --mem-usage --json", "process --json"
    once = ["list --json", "static --limit --json"]
    assert read.calls() == [metric, *once, process, metric, process]


def test_the_forms_of_rocm_7_are_read_after_a_warning(read):
    limits = {"ppt0": {"socket_power_limit": pair(700, "W")}, "ppt1": {"socket_power_limit": "N/A"}}
    documents = answers(limits)
    documents |= {name: {"gpu_data": documents[name]} for name in ("static", "metric")}
    assert read(documents, "WARNING: missing groups\n[render, video]\n") == CARDS


def test_partitions_get_ids_of_their_own_and_no_readings_that_they_lack(read):
    documents = answers()
    assert read(documents) == CARDS
    documents["list"] += [{"gpu": 2, "uuid": UUIDS[1]}, {"gpu": 3, "uuid": "N/A"}]
    documents["metric"] += [
        {"gpu": 2, "usage": "N/A", "power": {"socket_power": "N/A"}, "mem_usage": "N/A"},
        metrics(3, pair(65535, "%"), pair("N/A", "%"), pair(0, "W"), pair(5, "pages")),
    ]
    found, here = read(documents), socket.gethostname()
    assert [gpu.uuid for gpu in found[:2]] == [UUIDS[0], f"{here}/1"]
    assert found[2:] == [Gpu(f"{here}/{n}", str(n), vendor="amd") for n in (2, 3)]


def test_a_virtual_machine_that_gives_no_limit_is_not_asked_again(read):
    assert read(answers() | {"static": REFUSAL})[0].power_limit_watts is None
    assert read({})[0].use_percent == 97 and read.calls().count("static --limit --json") == 1


def test_nothing_more_is_asked_if_there_are_no_metrics(read):
    assert read(answers() | {"metric": REFUSAL}) == [] and len(read.calls()) == 1


def printing(monkeypatch, outputs):
    def run(command):
        output = outputs[command[1]]
        return None if output is None else CompletedProcess(command, 0, output)

    monkeypatch.setattr(amd_smi, "run_program", run)


def encoded(documents):
    return {name: json.dumps(document).encode() for name, document in documents.items()}


def test_a_call_that_timed_out_is_made_again(monkeypatch):
    printing(monkeypatch, encoded(answers()) | {"list": None})
    assert read_gpus() == []
    printing(monkeypatch, encoded(answers()))
    assert read_gpus() == CARDS


def test_the_number_of_cards_is_limited(monkeypatch):
    printing(monkeypatch, encoded(answers() | {"metric": [{"gpu": n} for n in range(200)]}))
    assert len(read_gpus()) == MAX_GPUS


def test_damaged_output_gives_sound_readings_or_none(monkeypatch):
    rng, documents, with_cards = Random(0), answers(), 0
    outputs = encoded(documents)
    monkeypatch.setattr("sglang_watchdog.engine.gpu.query", lambda _: [])
    for _ in range(600):
        name = rng.choice(list(documents))
        changed = json.dumps(misshapen(documents[name], rng)).encode()
        printing(monkeypatch, outputs | {name: rng.choice([changed, damaged(outputs[name], rng)])})
        amd_smi._ask_once.cache_clear()
        found = read_gpus()
        with_cards += bool(found)
        assert len({gpu.uuid for gpu in found}) == len(found)
        for gpu in found:
            assert all(0 <= (n or 0) <= 100 for n in (gpu.use_percent, gpu.memory_traffic_percent))
            assert all(0 <= (n or 0) <= 10_000 for n in (gpu.power_watts, gpu.power_limit_watts))
            assert all(0 < pid < 2**31 and 0 <= mib < 2**25 for pid, mib in gpu.pids.items())
    assert 300 < with_cards < 600
