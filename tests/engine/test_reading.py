import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_watchdog.engine.command import option, url_of
from sglang_watchdog.engine.gpu import Gpu, read_gpus
from sglang_watchdog.engine.layout import Layout
from sglang_watchdog.engine.loads import Load, parse_loads, parse_metrics
from sglang_watchdog.engine.processes import EngineProcess, ProcessTree
from sglang_watchdog.engine.sites import site_of
from sglang_watchdog.engine.stacks import parse_dump
from support.shared import shared


@pytest.mark.parametrize(
    ("dump", "site"),
    [
        ("desync/stack-TP0", "all_reduce (run_batch)"),
        ("desync/stack-TP1", "broadcast (recv_requests)"),
    ],
)
def test_real_stacks_give_their_sites(dump, site):
    found = site_of(parse_dump(shared(f"captures/{dump}.json").read_bytes()).frames)
    assert (found.name, found.in_collective, found.in_compiler) == (site, True, False)


@pytest.mark.parametrize(
    ("frames", "collective", "compiler"),
    [
        (["all_reduce (torch/distributed/distributed_c10d.py:1)"], True, False),
        (["GroupCoordinator.recv_object (distributed/parallel_state.py:1)"], True, False),
        (["Event.synchronize (torch/cuda/streams.py:1)"], False, False),
        (["wait (subprocess.py:1)", "make_cubin (nvidia/compiler.py:2)"], False, True),
        (["simplify (sympy/core/expr.py:1)", "run (torch/_inductor/graph.py:1)"], False, True),
        (["forward (llama.py:1)", "_fn (torch/_dynamo/eval_frame.py:1)"], False, False),
        (["_compile (re/_compiler.py:1)"], False, False),
        (["Socket.send (zmq/sugar/socket.py:1)"], False, False),
        (
            ["forward (llama.py:1)", "all_reduce (torch/distributed/distributed_c10d.py:1)"],
            False,
            False,
        ),
        ([], False, False),
    ],
)
def test_a_site_says_whether_it_is_in_a_collective_or_a_compiler(frames, collective, compiler):
    site = site_of(frames)
    assert (site.in_collective, site.in_compiler) == (collective, compiler)


def test_real_loads_and_metrics_are_read():
    loads = parse_loads(json.loads(shared("captures/desync/loads.json").read_bytes()))
    steps, seconds, age = (344, 589, 74485945, 589), loads[0].prefill_seconds, loads[0].age
    assert loads == {0: Load(1798184126.5376394, 929, 589, 1, 0, 0, steps, 17, False, seconds, age)}
    assert (seconds, age) == pytest.approx((13.21, 8.51), abs=0.01)
    (load,) = parse_metrics(shared("captures/healthy/metrics.txt").read_text()).values()
    assert (load.prefilled, load.decoded, load.running) == (488, 99, 0) and load.heartbeat


def test_vllms_metrics_are_read():
    text = (
        'vllm:generation_tokens_total{engine="0"} 5.0\nvllm:generation_tokens_total{engine="1"} '
        '2e+01\nvllm:num_requests_waiting{engine="0"} 3.0\n'
    )
    assert parse_metrics(text) == {0: Load(decoded=5, waiting=3), 1: Load(decoded=20)}


@given(data=st.binary(max_size=200), text=st.text(max_size=200))
def test_nonsense_is_read_without_a_fault(data, text):
    assert parse_dump(data).frames == () and parse_loads(
        {"loads": [text, {"timestamp": text}]}
    ) == {1: Load()}
    assert site_of([text]).name


@pytest.mark.parametrize("value", ["1e999", "1.2.3", "e", "+"])
def test_a_gauge_that_is_no_count_is_skipped(value):
    text = f"vllm:num_requests_running {value}\nvllm:num_requests_waiting 3"
    assert parse_metrics(text) == {0: Load(waiting=3)}


@pytest.mark.parametrize(
    ("command", "url"),
    [
        ("python -m sglang.launch_server", "http://127.0.0.1:30000"),
        ("python --port=31000 --host 0.0.0.0", "http://127.0.0.1:31000"),
        ("x --host ::1 --port 1 --port 2", "http://[::1]:2"),
        ("vllm serve m", "http://127.0.0.1:8000"),
        ("env A=1 B=2 python -m vllm.entrypoints.openai.api_server", "http://127.0.0.1:8000"),
        ("/opt/vllm/bin/python -m sglang.launch_server", "http://127.0.0.1:30000"),
        ("sglang serve --model-path=/models/vllm", "http://127.0.0.1:30000"),
    ],
)
def test_the_url_is_read_from_the_command(command, url):
    assert url_of(command.split()) == url


@pytest.mark.parametrize("spelling", ["--dist-init-addr", "--nccl-init-addr"])
def test_a_starting_engines_place_is_read_from_its_command(spelling):
    command = f"sglang serve --nnodes 3 --node-rank 2 {spelling} gpu-01:5000".split()
    assert Layout.from_command(command).node == (3, 2, "gpu-01:5000")


def test_options_are_found_inside_a_shell_command():
    assert option(["sh", "-c", "exec python --api-key 'a b'"], "--api-key") == "a b"


def test_gpus_are_read_from_a_stand_in_for_nvidia_smi(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text(
        '#!/bin/sh\ncase $1 in --query-gpu*) echo "GPU-a, 0, 100, 3, 88.5, [N/A], 70000";; *) echo '
        '"GPU-a, 42, 9";; esac\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert read_gpus() == [Gpu("GPU-a", "0", 100, 3, 88.5, None, 70000, {42: 9})]


def test_a_second_look_does_not_forget_a_rank_that_died():
    server, first, second = (EngineProcess(name, pid, 0) for pid, name in enumerate("sab"))
    whole, another_server = ProcessTree((server, first, second)), ProcessTree((first,))
    assert ProcessTree((server, first)).keeping_vanished(whole) == whole
    assert another_server.keeping_vanished(whole) == another_server
