"""What `run --take-port` reads from the engine's command, and what it changes there."""

import os
import socket

import pytest

from sglang_watchdog.checks.health.probes.worker_messages import NodeOrder
from sglang_watchdog.common.address import Address
from sglang_watchdog.common.errors import UserError
from sglang_watchdog.engine.node import Node, with_port
from sglang_watchdog.service.config.sources import Sources
from sglang_watchdog.service.holdings import acquire
from sglang_watchdog.service.worker.agent import must_replace
from support.shared import ROOT
from support.waiting import free_port

LAUNCH = "python -m sglang.launch_server"
SECOND = "--nnodes 2 --node-rank 1 --dist-init-addr head:5000"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def sources(options, **flags):
    return Sources(None, flags, (*LAUNCH.split(), *options.split()), takes_port=True)


@pytest.mark.parametrize(
    ("command", "moved"),
    [
        (["e", "--port", "1", "--grpc-port", "2"], ["e", "--port", "7", "--grpc-port", "2"]),
        (["e", "--port=1", "--port-x=3"], ["e", "--port=7", "--port-x=3"]),
        (["e", "--port", "7"], ["e", "--port", "7"]),
        (["./start.sh"], ["./start.sh", "--port", "7"]),
        (["sh", "-c", "a; e --port $P; b"], ["sh", "-c", "a; e --port 7; b"]),
        (["sh", "-c", 'e --port="${P}" | tee'], ["sh", "-c", "e --port 7 | tee"]),
        (["sh", "-c", "e --port \\\n 1 --tp 2"], ["sh", "-c", "e --port 7 --tp 2"]),
        (["sh", "-c", f"{LAUNCH} --tp 2; b"], ["sh", "-c", f"{LAUNCH} --tp 2 --port 7; b"]),
        (
            ["sh", "-c", f"{LAUNCH} $A >l 2>&1 # x"],
            ["sh", "-c", f"{LAUNCH} $A >l 2>&1 --port 7 # x"],
        ),
        (
            ["sh", "-c", f"x --port 1 &\n{LAUNCH} \\\n\t--port 2\ny --port 3"],
            ["sh", "-c", f"x --port 1 &\n{LAUNCH} \\\n\t--port 7\ny --port 3"],
        ),
    ],
)
def test_only_the_http_port_is_moved(command, moved):
    assert with_port(command, 7) == tuple(moved)


def test_it_listens_where_the_engine_would_and_a_reload_keeps_the_ports():
    given = sources("--host 0.0.0.0 --port 40000")
    config = given.load()
    (engine,), inner = config.engines, int(given.engine_command(config)[-1])
    assert (str(engine.listen), engine.upstream) == ("0.0.0.0:40000", f"http://127.0.0.1:{inner}")
    assert inner < 32768 and "0.0.0.0" in given.engine_command(config)
    with socket.create_server(("127.0.0.1", inner)):
        assert given.load() == config
        del os.environ["SGLANG_WATCHDOG_CHOSEN_ENGINE_PORT"]
        assert given.load().engines[0].upstream != engine.upstream


@pytest.mark.parametrize(
    ("script", "port"),
    [
        (f"{LAUNCH} --model-path m", 30000),
        ("# don't\nx --port 1; sglang serve --port 8000; y --port 2", 8000),
        (f'{LAUNCH} --json \'{{"a": ";"}}\' \\\n\t--port=8000 2>&1 | tee log', 8000),
        (f"exec {LAUNCH} --name $(hostname) $ARGS", 8001),
        ("./start.sh --port 8002; true", 8002),
        ('echo "starting sglang.launch_server"; ./start.sh --port 8003', 8003),
        (f'{LAUNCH} --port 8004 || echo "{LAUNCH} failed"', 8004),
        (f"su engine -c '{LAUNCH} --port 8005'", 8005),
    ],
)
def test_the_port_is_the_one_that_the_shell_would_give_the_engine(script, port):
    os.environ["ARGS"] = "--tp 2 --port 8001"
    assert Sources(None, {}, ("sh", "-c", script), True).load().engines[0].listen.port == port


def test_the_readmes_command_is_taken():
    [line] = [x for x in (ROOT / "README.md").read_text().splitlines() if "run --take-port" in x]
    command = tuple(line.partition(" -- ")[2].split())
    assert str(Sources(None, {}, command, True).load().engines[0].listen) == "127.0.0.1:30000"


def test_an_admin_port_taken_at_the_last_moment_is_replaced_by_none_that_an_engine_needs(tmp_path):
    given = sources(f"--port {free_port()}")
    config = given.load()
    with socket.create_server(("127.0.0.1", 0)) as used:
        vars(config)["admin"] = Address(*used.getsockname())  # As if it were the default.
        held = acquire(config, tmp_path, given.node)
    os.close(held.lock)
    with held.admin, held.relays["sglang"]:
        assert 18000 <= given.load().admin.port == held.admin.getsockname()[1] < 20000


def test_the_place_is_read_from_variables_and_from_the_engines_own_file(tmp_path):
    os.environ.update(INDEX="1", LEADER="pod-0.group")
    script = f"{LAUNCH} --nnodes 2 \\\n --node-rank $INDEX --dist-init-addr ${{LEADER}}:5000"
    assert Sources(None, {}, ("sh", "-c", script), True).node == Node(2, 1, "pod-0.group:5000")
    (file := tmp_path / "engine.yaml").write_text("nnodes: 3\nport: 8000\nnccl-init-addr: a:1")
    given = sources(f"--config {file} --node-rank 2", worker_token="shared")
    assert given.node == Node(3, 2, "a:1") and given.load().engines[0].listen.port == 8000
    os.environ["HOME"] = str(tmp_path)
    assert Sources(None, {}, ("sh", "-c", f"{LAUNCH} --config ~/engine.yaml"), True).node.nodes == 3


@pytest.mark.parametrize(
    ("options", "flags", "said"),
    [
        (SECOND, {}, "set SGLANG_WATCHDOG_WORKER_TOKEN"),
        ("--nnodes 2", {}, "needs --dist-init-addr HOST:PORT"),
        ("--nnodes 2 --dist-init-addr head", {}, "and not 'head'"),
        ("--nnodes 2 --node-rank 2", {}, "--node-rank 2, but --nnodes 2"),
        ("--nnodes 2 --node-rank $UNSET", {}, "is '.UNSET', which is no number"),
        ("--config elsewhere.yaml", {}, "cannot read the engine's --config elsewhere.yaml"),
        ("--port http", {}, "which is no port"),
        ("", {"upstream": "http://a:1"}, "remove listen and upstream"),
    ],
)
def test_a_command_that_cannot_be_placed_is_refused_with_the_cause(options, flags, said):
    with pytest.raises(UserError, match=said):
        sources(options, **flags).load()


@pytest.mark.parametrize(
    ("own", "order", "replaced"),
    [
        (None, NodeOrder("b", ""), False),
        ("a", NodeOrder("a", ""), False),
        ("a", NodeOrder("", ""), False),
        ("a", NodeOrder("b", "", has_served=True), False),
        ("a", NodeOrder("b", ""), True),
        ("", NodeOrder("b", ""), True),
    ],
)
def test_a_worker_ends_its_ranks_only_for_a_new_launch_that_has_not_served(own, order, replaced):
    assert must_replace(own, order) == replaced


@pytest.mark.parametrize(
    ("command", "listen"),
    [
        ("vllm serve m", "0.0.0.0:8000"),
        ("python -m sglang_router.launch_router --service-discovery-port 80", "0.0.0.0:30000"),
        ("/opt/vllm_env/bin/python -m sglang.launch_server", "127.0.0.1:30000"),
    ],
)
def test_the_default_host_and_port_are_those_of_one_engine(command, listen):
    assert str(Sources(None, {}, tuple(command.split()), True).load().engines[0].listen) == listen


@pytest.mark.parametrize(
    ("script", "role"),
    [
        ("python3 -m sglang_router.launch_router --port 8000 | tee log", "router"),
        ("exec smg launch --port 8000", "router"),
        ("/opt/sglang_router/bin/python -m sglang.launch_server --port 8000", "regular"),
    ],
)
def test_a_router_is_known_by_its_command(script, role):
    (engine,) = Sources(None, {}, ("sh", "-c", script), True).load().engines
    assert (engine.role, engine.listen.port) == (role, 8000)
