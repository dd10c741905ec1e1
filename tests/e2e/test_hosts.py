"""An engine on two hosts, with stand-ins for its ranks. Both hosts are this one."""

import fcntl
import os
import re
import shlex
import signal
import socket
from pathlib import Path

import psutil
import pytest

from support.clients import HELLO, http
from support.hangs import lock_ranks
from support.hosts import QUICK, TOKEN, Hosts, wait_until_whole
from support.product import Prefixed, Product, cli
from support.receiver import Receiver
from support.simulator import Simulator
from support.upgrading import Stream, is_gone
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow

HOST = socket.gethostname()
STORY = " ".join(f"Line {number} has {number * 37 % 101} words." for number in range(20))


@pytest.fixture
def hosts():
    with lock_ranks(fcntl.LOCK_SH), Hosts() as made:
        yield made
        print(*(product.log() for product in made.products), sep="\n")


def pages(pager):
    wait_for(lambda: pager.requests and pager.requests[-1].json["status"] == "resolved", 60)
    return [each.json["summary"] for each in pager.requests if each.json["status"] == "firing"]


def health(product):
    return http.get(product.url + "/health", timeout=5).status_code


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGSTOP, 1), (signal.SIGKILL, 1), (signal.SIGKILL, 0)]
)
def test_a_restart_covers_both_hosts_and_the_page_names_the_first_to_fail(hosts, number, rank):
    with Receiver() as pager:
        head, worker = (
            hosts.prefixed(0, "--webhook", pager.url, "--mode", "repair"),
            hosts.prefixed(1),
        )
        wait_until_whole(head)
        reply = {"content": STORY, "piece": 2, "delay": 0.03, "resumes": True}
        Simulator(port=head.port).script(reply)
        stream, old = Stream(head.url, HELLO).begun(), [hosts.rank(0), hosts.rank(1)]
        old[rank].send_signal(number)
        wait_for(lambda: [health(head), health(worker)] != [200, 200] or not stream.is_alive(), 60)
        assert not stream.is_alive() and stream.text()
        [page] = pages(pager)
        assert f"scheduler_TP{rank} on {HOST}" in page and f"TP{1 - rank}" not in page
    assert all(map(is_gone, old)) and head.metric("restarts_total", outcome="recovered") == 1
    report = head.cli("report", head.incidents()[0]["id"]).stdout
    [row] = [line for line in report.splitlines() if re.match(r"\| \W*scheduler\W*_TP1", line)]
    assert HOST in row and (rank == 0 or "running" not in row)


def test_a_restart_waits_for_a_host_that_is_away_and_says_so(hosts):
    with Receiver() as pager:
        head, worker = hosts.prefixed(0, "--webhook", pager.url), hosts.prefixed(1)
        wait_until_whole(head)
        assert "a worker that answers" in head.cli("doctor").stdout
        assert worker.cli("doctor").returncode == worker.cli("status").returncode == 0
        os.kill(serving := worker.pid, signal.SIGSTOP)
        try:
            head.wait_metric("workers_missing", 1)
            done = head.cli("doctor")
            assert done.returncode == 1 and "does not answer" in done.stdout
            hosts.rank(1).suspend()
            wait_for(lambda: head.status()["recovery"]["decision_code"] == "host_away")
            held = Stream(head.url, HELLO)
            assert health(head) == 200 and head.request("GET", "/readyz").status_code == 503
        finally:
            os.kill(serving, signal.SIGCONT)
        assert held.text() and head.metric("workers_missing") == 0
        [page] = pages(pager)
        assert f"The worker on {HOST}, which has scheduler_TP1, does not answer" in page


def test_a_blocked_start_says_by_what_and_is_no_load_time(hosts):
    head = hosts.prefixed(0)
    wait_for(lambda: "node 1 has not joined" in head.status()["reason"])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", head.port))
    stranger = Prefixed(
        ["sh", "-c", "sleep 99", *hosts.command(1)],
        0,
        config={"worker_token": "another", "restart": {"stop_timeout": 0}},
    )
    with stranger:
        wait_for(lambda: "the head has another token" in stranger.cli("status").stdout)
    began = psutil.Process(hosts.prefixed(1).process.pid).create_time()
    waited = began - psutil.Process(head.pid).create_time()
    wait_until_whole(head)
    wait_for(lambda: head.status()["recovery"]["decision_code"] == "nothing_wrong")
    assert (head.status()["recovery"]["load_time"] or 0) < waited


def test_a_worker_ends_the_old_ranks_when_a_new_head_comes(hosts):
    head, worker = hosts.prefixed(0), hosts.prefixed(1)
    wait_until_whole(head)
    (old := hosts.rank(1)).suspend()
    head.kill()
    wait_until_whole(head.start())
    assert is_gone(old) and worker.process.poll() is None


def test_a_stopped_rank_from_before_the_first_contact_is_named_and_replaced(hosts):
    worker = hosts.prefixed(1)
    (old := wait_for(lambda: hosts.rank(1))).suspend()
    head = hosts.prefixed(0)
    wait_for(lambda: f"scheduler_TP1 on {HOST} is stopped" in head.status()["reason"])
    wait_until_whole(head)
    assert is_gone(old) and worker.process.poll() is None


def test_a_worker_that_is_replaced_brings_a_restart_at_once(hosts):
    head, worker = hosts.prefixed(0, "--restart-after", "1h"), hosts.prefixed(1)
    wait_until_whole(head)
    hosts.rank(0).suspend()  # So it stays, as a rank does that waits for a host which has gone.
    assert head.post("/api/pause", json={}).is_success
    worker.kill()
    worker.start()
    Simulator(port=head.port).wedge()
    wait_for(lambda: f"scheduler_TP1 on {HOST} is dead" in head.status()["reason"])
    head.post("/api/resume").raise_for_status()
    head.wait_metric("restarts_total", 1, 60, outcome="recovered")


def test_a_worker_that_is_told_to_stop_is_named_and_waited_for(hosts):
    with Receiver() as pager:
        head, worker = hosts.prefixed(0, "--webhook", pager.url), hosts.prefixed(1)
        wait_until_whole(head)
        worker.process.terminate()
        assert worker.process.wait(30) == 0
        wait_for(lambda: head.status()["recovery"]["decision_code"] == "host_away")
        assert head.status()["recovery"]["restarts_in_window"] == 0
        worker.start()
        head.wait_metric("restarts_total", 1, 60, outcome="recovered")
        [page] = pages(pager)
        assert f"scheduler_TP1 on {HOST}" in page and "scheduler_TP0" not in page
        assert "was told to stop" in page


def test_a_worker_refuses_the_commands_of_its_head(hosts):
    worker = hosts.prefixed(1)
    for command in "restart", "drain", "drain --undo", "pause", "resume", "remedy bypass_cache":
        done = worker.cli(*command.split())
        assert done.returncode == 2 and "give the command to the head" in done.stderr


def test_a_stop_of_both_hosts_lets_an_open_stream_finish(hosts):
    head, worker = hosts.prefixed(0), hosts.prefixed(1)
    wait_until_whole(head)
    Simulator(port=head.port).script({"content": STORY, "piece": 2, "delay": 0.03})
    stream = Stream(head.url, HELLO).begun()
    for product in worker, head:
        product.process.terminate()
    assert stream.text() == STORY and worker.process.wait(30) == head.process.wait(30) == 0


def test_another_program_on_the_engines_port_is_not_taken_for_the_child(tmp_path):
    gate = tmp_path / "exit"
    command = ["sh", "-c", f"until [ -e {gate} ]; do sleep 0.1; done"]
    with Simulator() as other, Product(other.url, command=command, config=QUICK) as product:
        product.wait_state("healthy")
        gate.touch()
        [incident] = wait_for(product.incidents)
        assert "another program answers on its port" in incident["summary"]


def test_an_engine_that_a_script_puts_on_another_port_is_named_and_not_restarted(hosts, tmp_path):
    python, *arguments = hosts.command(0)
    script = tmp_path / "start.sh"
    script.write_text(shlex.join([python, "-X", "sglang.launch_server", *arguments]))
    config = QUICK | {"health": {"startup_limit": "8s"}}
    with Receiver() as pager:
        command, flags = (
            ["sh", script, "--port", str(port := free_port())],
            ["--webhook", pager.url],
        )
        product = hosts.enter_context(Prefixed(command, port, *flags, config=config))
        wait_for(lambda: f"has the port {hosts.ports[0]}" in product.log())
        rank = hosts.rank(0)
        assert "pass its arguments on" in pager.wait_for_page("wedge")["summary"]
        assert product.status()["recovery"]["decision_code"] == "fault_elsewhere"
        assert rank.is_running()


def test_a_launch_that_fails_on_the_other_host_is_named_and_tried_again(hosts, tmp_path):
    head = hosts.prefixed(0)
    worker = hosts.prefixed(1, FAIL_IF=str(broken := tmp_path / "broken"))
    wait_until_whole(head)
    broken.touch()
    head.post("/api/restart").raise_for_status()
    wait_for(lambda: f"On {HOST} it exited with status 3" in str(head.incidents()), 60)
    broken.unlink()
    wait_until_whole(head)
    assert worker.process.poll() is None


def test_both_watchdogs_are_killed_and_upgraded_and_the_ranks_stay(hosts):
    both = head, worker = hosts.prefixed(0), hosts.prefixed(1)
    wait_until_whole(head)
    ranks = [hosts.rank(0), hosts.rank(1)]
    for product in both:
        os.kill(product.pid, signal.SIGKILL)
        wait_for(lambda product=product: "and was replaced" in product.log())
        done = product.cli("upgrade")
        assert done.returncode == 0, done.stderr
    wait_for(lambda: "the old process has ended" in worker.log())
    wait_for(lambda: worker.get("/api/status")["worker"]["joined"])
    assert "num_running_reqs" in http.get(worker.url + "/metrics").text
    assert http.get(worker.url + "/v1/models").status_code == 404
    assert Stream(head.url, HELLO).text() and not any(map(is_gone, ranks))
    ranks[1].suspend()
    head.wait_metric("restarts_total", 1, 60, outcome="recovered")


def test_under_serve_a_worker_sees_and_kills_only_its_own_engines_ranks(hosts, tmp_path):
    other = hosts.enter_context(Hosts())
    hosts.bare(0), hosts.bare(1), other.bare(1), other.bare(0)
    settings = QUICK | {
        "workers": [hosts.worker()],
        "restart": {"command": "true", "kill_first": True},
    }
    url = f"http://127.0.0.1:{hosts.ports[0]}"
    other_url = f"http://127.0.0.1:{other.ports[0]}"
    with (
        Product(url, config=settings, env=TOKEN) as head,
        Product(other_url, config={"workers": settings["workers"]}, env=TOKEN) as other_head,
    ):
        wait_until_whole(head)
        wait_for(lambda: len(other_head.status()["evidence"]["processes"]) == 3)

        def seen():
            return {each["name"]: each["pid"] for each in head.status()["evidence"]["processes"]}

        own, foreign = hosts.rank(1), other.rank(1)
        wait_for(lambda: seen().get("scheduler_TP1") == own.pid)
        foreign.suspend()
        own.suspend()
        wait_for(lambda: is_gone(own), 60, "the worker to kill its rank")
        assert foreign.status() == psutil.STATUS_STOPPED


def test_doctor_reports_a_host_without_a_worker(tmp_path):
    with Simulator("--server-info", '{"tp_size": 2, "nnodes": 2}') as engine:
        assert "No worker is set up for 1 of" in cli("doctor", "--upstream", engine.url).stdout
        settings = Path(tmp_path, "config.yaml")
        settings.write_text(f"upstream: {engine.url}\nworkers: ['127.0.0.1:{free_port()}']")
        done = cli("doctor", "--config", settings, env=TOKEN)
        assert done.returncode == 1 and "does not answer" in done.stdout


def test_several_hosts_without_a_worker_are_counted_and_named_once():
    missing = "No worker is set up for 2 of its hosts."
    with (
        Simulator("--server-info", '{"tp_size": 3, "nnodes": 3}') as engine,
        Product(engine.url, config=QUICK) as product,
    ):
        product.wait_metric("workers_missing", 2)
        assert product.status()["notes"].count(missing) == 1
        engine.wedge()
        [incident] = wait_for(product.incidents)
        assert incident["summary"].count(missing) == 1


def test_a_sidecar_on_a_further_host_is_not_ready_and_restarts_nothing(hosts):
    hosts.bare(0), hosts.bare(1)
    settings = {"health": {"wedged_after": "1s", "startup_limit": "1s"}}
    with Product(f"http://127.0.0.1:{hosts.ports[1]}", config=settings) as sidecar:
        wait_for(lambda: sidecar.status()["reason_code"] == "not_the_head")
        assert sidecar.request("GET", "/readyz").status_code == 503


def test_one_host_needs_no_token_and_health_fails_only_when_no_restart_is_coming():
    engine = Simulator()
    with Prefixed(engine.command, engine.port, config=QUICK) as product:
        assert product.wait_state("healthy")["upstream"] != product.url
        assert Stream(product.url, HELLO).text() and product.wait_metric("responses_total", 1)
        product.post("/api/pause", json={}).raise_for_status()
        engine.wedge()
        product.wait_state("wedged")
        assert health(product) == 503
        product.post("/api/resume").raise_for_status()
        wait_for(lambda: health(product) == 200)
        product.wait_metric("restarts_total", 1, 60, outcome="recovered")
