"""The watchdog process itself: startup, signals, systemd, and a state directory that fails."""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from support.clients import CHAT, HELLO, WITH_TOOLS, http
from support.product import Product, cli
from support.receiver import Receiver
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow


def test_the_demo_catches_everything():
    done = cli("demo", "--once")
    assert done.returncode == 0, done.stdout
    assert "RESOLVED" in done.stdout and "Repaired" in done.stdout
    assert "The stream goes on" in done.stdout


def test_every_metric_series_exists_from_the_start_and_logs_are_json(engine):
    with Product(engine.url, "--name", "main") as product:
        samples = product.samples()
        assert all(sample.name.startswith("sglang_watchdog_") for sample in samples)
        verdicts = {
            s.labels["verdict"] for s in samples if s.name == "sglang_watchdog_responses_total"
        }
        assert verdicts == {"clean", "leak", "degenerate", "broken_call", "swallowed"}
        product.wait_state("healthy")
        for number in range(20):
            http.post(f"{product.url}/invented/{number}")
            http.post(
                product.url + CHAT, json=HELLO | {"model": f"invented{number}", "stream": True}
            )
        assert len(product.samples()) == len(samples)
        assert product.metric("time_to_first_token_seconds_count", engine="main") == 20
        lines = [line for line in product.log().splitlines() if "seen" not in line]
        assert {json.loads(line)["level"] for line in lines} == {"info"}


def test_a_port_in_use_and_a_shared_state_directory_are_refused_in_one_line(engine):
    with Product(engine.url) as product:
        same_port = cli("serve", "--upstream", engine.url, "--listen", product.port)
        same_state = product.cli(
            "serve", "--upstream", engine.url, "--listen", free_port(), "--admin", free_port()
        )
    for done, cause in ((same_port, "already in use"), (same_state, "another watchdog")):
        assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1


def test_sigterm_lets_an_open_stream_finish(engine):
    request = HELLO | {
        "stream": True,
        "simulate": {"content": "One two three four five.", "delay": 0.3},
    }
    with (
        Product(engine.url) as product,
        http.stream("POST", product.url + CHAT, json=request) as response,
    ):
        product.process.terminate()
        assert response.read().endswith(b"data: [DONE]\n\n")
        assert product.process.wait(20) == 0


def test_sighup_reloads_and_a_bad_file_leaves_the_old_settings(engine):
    with Product(engine.url, config={"mode": "observe"}) as product:
        for text, success in (
            ("mode: repair", 1),
            ("mode: [", 0),
            ("mode: repair", 1),
            ("name: other", 0),
        ):
            reloads = product.log().count("reloaded")
            product.config_file.write_text(text)
            product.process.send_signal(signal.SIGHUP)
            wait_for(lambda reloads=reloads: product.log().count("reloaded") > reloads)
            assert product.metric("config_reload_success") == success
            assert (
                "X-Watchdog-Repaired"
                in http.post(product.url + CHAT, json=WITH_TOOLS | {"simulate": "leak"}).headers
            )


def test_systemds_socket_refuses_no_connection_and_it_is_notified(engine, tmp_path):
    product = Product(engine.url)
    with (
        socket.create_server(("127.0.0.1", product.port)) as listener,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        manager.bind(address := f"\0watchdog-test-{os.getpid()}")
        manager.settimeout(60)
        early = socket.create_connection(listener.getsockname(), timeout=60)
        early.sendall(b"GET /v1/models HTTP/1.1\r\nHost: a\r\n\r\n")
        start = (
            "import os, sys; os.dup2(int(sys.argv[1]), 3); os.environ['LISTEN_PID'] = "
            "str(os.getpid()); os.execv(sys.argv[2], sys.argv[2:])"
        )
        variables = {
            "LISTEN_FDS": "1",
            "NOTIFY_SOCKET": f"@{address[1:]}",
            "WATCHDOG_USEC": "300000",
        }
        process = subprocess.Popen(
            [sys.executable, "-c", start, str(listener.fileno()), *product.command],
            pass_fds=[listener.fileno()],
            env=os.environ | variables,
            stderr=subprocess.DEVNULL,
        )
        try:
            assert {manager.recv(100) for _ in range(3)} == {b"READY=1", b"WATCHDOG=1"}
            assert early.recv(100).startswith(b"HTTP/1.1 200")
        finally:
            early.close()
            process.terminate()
            process.wait()


@pytest.mark.parametrize("fault", ["full", "gone"])
def test_a_disk_that_fails_is_reported_and_stops_neither_relay_nor_paging(engine, fault):
    # Under a file size limit, Python would leave truncated bytecode files for later processes.
    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    with Receiver() as pager, Product(engine.url, "--webhook", pager.url, env=env) as product:
        product.wait_state("healthy")
        if fault == "full":
            resource.prlimit(product.pid, resource.RLIMIT_FSIZE, (1, 1))
        else:
            shutil.rmtree(product.state_dir)
            product.state_dir.write_text("a file in its place")
        for _ in range(8):
            assert (
                http.post(product.url + CHAT, json=WITH_TOOLS | {"simulate": "leak"}).status_code
                == 200
            )
        assert pager.wait_for_page("leak_spike")["id"] == product.incidents()[0]["id"]
        wait_for(lambda: product.get("/api/status")["store"]["problem"])
        assert product.metric("store_healthy") == 0
