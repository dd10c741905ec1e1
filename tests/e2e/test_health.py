"""The monitor's own probes, against the simulator and real processes."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from support.clients import CHAT, HELLO, http
from support.hangs import lock_ranks
from support.product import COMMAND, Product
from support.simulator import Simulator
from support.waiting import free_port, wait_for
from support.watching import wait_for_polls

pytestmark = pytest.mark.slow

QUICK = ("--wedged-after", "2s")
"""A calm or paused engine is then polled once a second, so four polls outlast that limit."""


@pytest.mark.parametrize(
    ("flags", "wedge", "reason"),
    [
        ((), "engine", "scheduler_stalled"),
        ((), "output", "output_stuck"),
        ((), "queue", "queue_stalled"),
        ((), "prefill", "decode_stalled"),
        (("--no-loads",), "engine", "scheduler_stalled"),
        (("--no-loads", "--no-metrics"), "engine", "no_progress"),
        (("--disaggregation-mode", "prefill"), "engine", "scheduler_stalled"),
    ],
)
def test_a_hang_behind_a_green_health_is_named_and_its_end_is_seen(flags, wedge, reason):
    config = {"health": {"busy_limits": {"long_prefill": "2s"}}, "api_key": "sesame-key"}
    with (
        Simulator("--api-key", "sesame-key", *flags) as engine,
        Product(engine.url, *QUICK, config=config) as product,
    ):
        product.wait_state("healthy")
        engine.wedge(wedge)
        status = product.wait_state("wedged")
        assert (status["reason_code"], status["proven"]) == (reason, False)
        assert [http.get(f"{url}/health").status_code for url in (engine.url, product.url)] == [
            200,
            503,
        ]
        assert product.request("GET", "/readyz").status_code == 503
        assert sum(canary["ended_at"] is None for canary in engine.canaries()) <= 1
        engine.heal()
        product.wait_state("healthy")
        assert (
            product.metric("responses_total") == product.metric("requests_total", route="chat") == 0
        )
        assert {canary["status"] for canary in engine.canaries()} <= {200, None}


def test_one_dp_rank_is_wedged_while_the_other_keeps_serving():
    with (
        Simulator("--dp-size", "2") as engine,
        Product(engine.url, *QUICK, "--restart-command", "true") as product,
    ):
        product.wait_state("healthy")
        engine.wedge("rank", 1)

        def wedged_under_traffic():
            http.post(product.url + CHAT, json=HELLO | {"routed_dp_rank": 0}).raise_for_status()
            return product.status()["state"] == "wedged"

        wait_for(wedged_under_traffic)
        status = product.status()
        assert status["partial"] and status["reason"].startswith("DP rank 1 of 2")
        assert wedged_under_traffic()


def test_a_wrong_key_is_a_configuration_error():
    with (
        Simulator("--api-key", "right-key") as engine,
        Product(engine.url, *QUICK, config={"api_key": "wrong-key"}) as product,
    ):
        assert product.wait_state("healthy")["reason_code"] == "key_refused"
        wait_for_polls(engine, 4)
        assert "api_key" in product.status()["notes"][0] and product.incidents() == []


def test_a_pause_and_a_slow_answer_are_no_wedge(engine):
    with Product(engine.url, *QUICK) as product:
        product.wait_state("healthy")
        for url in (product.url, engine.url):
            http.post(f"{url}/pause_generation").raise_for_status()
            assert product.wait_state("busy")["reason_code"] == "paused"
            wait_for_polls(engine, 4)
            http.post(f"{url}/continue_generation").raise_for_status()
            product.wait_state("healthy")
        slow = HELLO | {"simulate": {"content": "Slow.", "piece": 5, "delay": 3}}
        http.post(product.url + CHAT, json=slow).raise_for_status()
        assert product.wait_state("healthy") and product.incidents() == []


def test_the_time_that_a_stalled_watchdog_misses_is_not_held_against_the_engine(engine):
    """The engine is silent for longer than `--wedged-after`, but mostly while nobody watches."""
    with Product(engine.url, "--wedged-after", "8s") as product:
        product.wait_state("healthy")
        engine.wedge()
        wait_for(lambda: any(canary["ended_at"] is None for canary in engine.canaries()))
        os.kill(serving := product.pid, signal.SIGSTOP)
        time.sleep(8)
        os.kill(serving, signal.SIGCONT)
        wait_for_polls(engine, 2)
        engine.heal()
        assert product.wait_state("healthy") and product.incidents() == []


def test_an_engine_that_was_wedged_before_the_watchdog_came_is_found(engine):
    http.post(engine.url + CHAT, json=HELLO | {"simulate": {"content": "word " * 100}})
    engine.wedge()
    with Product(engine.url, *QUICK) as product:
        assert product.wait_state("wedged")["reason_code"] == "scheduler_stalled"


def test_a_frozen_server_is_a_proven_wedge_and_one_that_exits_is_down():
    with Simulator() as engine, Product(engine.url) as product:
        wait_for(lambda: product.status()["evidence"]["processes"])
        engine.process.send_signal(signal.SIGSTOP)
        status = product.wait_state("wedged")
        assert status["proven"] and "server is stopped" in status["reason"]
        engine.stop()
        product.wait_state("down")
        engine.start()
        product.wait_state("healthy")
        assert [incident["kind"] for incident in product.incidents()] == ["wedge"]


def test_a_silent_engine_whose_log_shows_a_compile_is_busy(engine, tmp_path):
    log = tmp_path / "engine.log"
    log.touch()
    with Product(engine.url, *QUICK, config={"log_file": str(log)}) as product:
        product.wait_state("healthy")
        engine.wedge()
        log.write_text("[2026-01-01 03:00:00 TP0] Entering DeepGEMM JIT Pre-Compile session.\n")
        assert product.wait_state("busy")["reason_code"] == "compiling"


def test_the_router_says_whether_the_prefill_or_the_decode_server_is_stuck():
    with (
        Simulator("--disaggregation-mode", "prefill") as prefill,
        Simulator("--disaggregation-mode", "decode") as decode,
        Simulator() as router,
    ):
        engines = [
            {"name": "p", "upstream": prefill.url},
            {"name": "d", "upstream": decode.url},
            {"name": "r", "upstream": router.url, "role": "router"},
        ]
        with Product(None, *QUICK, config={"engines": engines}) as product:
            assert [product.wait_state("healthy", name=name)["role"] for name in "pdr"] == [
                "prefill",
                "decode",
                "router",
            ]
            decode.wedge()
            router.wedge()
            wait_for(lambda: "d is wedged" in product.status("r")["reason"])
            assert (
                not product.status("r")["restartable"] and product.status("p")["state"] == "healthy"
            )


RANK = "import time\ndef {0}(): time.sleep(600)\ndef {1}(): {0}()\n{1}()\n"


@pytest.fixture
def no_other_ranks():
    with lock_ranks(fcntl.LOCK_EX):
        yield


def test_a_workers_ranks_are_merged_into_the_proof(tmp_path, no_other_ranks):
    """Two processes with the titles and stacks of scheduler ranks stand in for another host."""
    ranks, port = [], free_port()
    for number, site in enumerate([("broadcast", "recv_requests"), ("all_reduce", "run_batch")]):
        script = tmp_path / f"distributed_{number}.py"
        script.write_text(RANK.format(*site))
        environment = os.environ | {"PYTHONHOME": sys.base_prefix}
        ranks.append(
            subprocess.Popen(
                [f"sglang::scheduler_DP0_TP{number}", script],
                executable=sys.executable,
                env=environment,
            )
        )
    worker = subprocess.Popen(
        [*COMMAND, "worker", "--listen", str(port)],
        env=os.environ | {"SGLANG_WATCHDOG_WORKER_TOKEN": "worker-token"},
    )
    url = f"http://127.0.0.1:{port}"
    try:
        with Simulator("--server-info", '{"tp_size": 2, "nnodes": 2}') as engine:
            with Product(engine.url) as alone:
                assert wait_for(lambda: "2 of 2" in " ".join(alone.status()["notes"]))
            token = {"Authorization": "Bearer worker-token"}
            for route in ("stacks", "gpus"):
                assert http.get(f"{url}/api/{route}").status_code == 401
            assert http.get(f"{url}/api/gpus?faults=1", headers=token).json()["faults"] is not None
            order = {"launch": "", "rendezvous": ""}
            assert (
                len(http.post(f"{url}/api/node", json=order, headers=token).json()["processes"])
                == 2
            )
            stacks = http.get(f"{url}/api/stacks", headers=token).json()["stacks"]
            if any(stack["forbidden"] for stack in stacks):
                pytest.skip("this user may not sample stacks")
            with Product(
                engine.url, config={"workers": [url], "worker_token": "worker-token"}
            ) as product:
                wait_for(lambda: product.status()["evidence"]["processes"])
                engine.wedge()
                status = product.wait_state("wedged")
        assert (
            status["proven"]
            and f"DP0_TP1 on {socket.gethostname()} waits in all_reduce" in status["reason"]
        )
    finally:
        for process in (*ranks, worker):
            process.kill()
            process.wait()
