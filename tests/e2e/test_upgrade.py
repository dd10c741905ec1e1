"""`upgrade`, with real processes in front of the simulator."""

import http.client as plain
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from sglang_watchdog.store.database import FILE_NAME
from support.clients import CHAT, HELLO, WITH_TOOLS, http
from support.product import Product, cli
from support.receiver import Receiver, Reply
from support.shared import ROOT
from support.simulator import Simulator
from support.upgrading import Stream, Upgradable, arriving, is_gone, running
from support.waiting import wait_for

pytestmark = pytest.mark.slow

QUICK = ("--wedged-after", "2s", "--restart-after", "2s")
SLOW = {"model": "simulated", "messages": [{"role": "user", "content": "Take your time."}]}
STORY = " ".join(f"Line {number} has {number * 37 % 101} words." for number in range(40))


def slow_stream(engine, product, text=STORY):
    """It would take minutes, unless `finished` lets it run."""
    engine.set(slowdown=100)
    reply = {"content": text, "piece": 2, "delay": 0.003, "resumes": True}
    engine.script(reply, match="Take your time")
    return Stream(product.url, SLOW).begun()


def finished(engine, stream):
    assert stream.is_alive()
    engine.set(slowdown=1)
    return stream.text()


def refusal(product):
    done = product.cli("upgrade")
    assert done.returncode == 2, done.stdout
    return done.stderr


@pytest.fixture
def installed(tmp_path):
    """A copy of the package that a test may change, and the variables that make it the one used."""
    package = shutil.copytree(ROOT / "watchdog", tmp_path / "sglang_watchdog")
    return package, {"PYTHONPATH": str(tmp_path)}


def test_streams_requests_connections_and_the_engine_go_on():
    with running(config={"relay": {"shutdown_grace": "1s"}}) as (engine, product):
        server = psutil.Process(engine.state()["pid"])
        with closing(plain.HTTPConnection("127.0.0.1", product.port)) as idle:
            idle.request("GET", "/v1/models")
            idle.getresponse().read()
            leak = slow_stream(engine, product, STORY + "\n\n<｜DSML｜tool_calls>\n")
            with arriving(product.url, HELLO, 0.01) as outcomes:
                assert product.upgrade()["open_requests"] >= 1
                assert product.get("/api/status")["old_pids"] == [product.replaced[0].pid]
                assert product.status()["ready"] and leak.is_alive()
                assert finished(engine, leak).startswith(STORY)
                product.wait_until_old_has_ended()
            idle.request("GET", "/v1/models")
            assert idle.getresponse().status == 200
        assert set(outcomes) == {200}
        assert engine.state()["pid"] == server.pid and product.incidents() == []

        wait_for(lambda: product.metric("responses_not_inspected_total", reason="upgrade") >= 1)
        assert product.metric("captures_total") == 0
        second = Product(engine.url, state_dir=product.state_dir)
        refused = subprocess.run(second.command, capture_output=True, text=True, timeout=60)
        second.__exit__(None)
        assert f"another watchdog (pid {product.successors[0].pid})" in refused.stderr

        product.process.kill()
        wait_for(lambda: is_gone(server), 10, "the engine to end with the process that was started")


def test_the_engines_output_is_passed_on_once_and_whole():
    engine = Simulator()
    count = '(i=0; while :; do i=$((i+1)); echo "tick $i"; sleep 0.005; done) & exec "$@"'
    with Upgradable(engine.url, command=["sh", "-c", count, "sh", *engine.command]) as product:

        def ticks():
            return [int(x[5:]) for x in product.log().splitlines()[:-1] if x.startswith("tick ")]

        product.wait_state("healthy")
        product.upgrade()
        product.wait_until_old_has_ended()
        before = len(ticks())
        wait_for(lambda: len(ticks()) > before + 20)
        assert (found := sorted(ticks())) == list(range(1, len(found) + 1))


def test_a_wedge_is_paged_and_restarted_once_and_the_old_process_continues_its_stream():
    config = {"relay": {"continue_streams": True}}
    with Receiver() as pager, running(*QUICK, "--webhook", pager.url, config=config) as both:
        engine, product = both
        before, stream = engine.state()["pid"], slow_stream(engine, product)
        product.upgrade()
        engine.wedge()
        product.wait_metric("restarts_total", 1, 60, outcome="recovered")
        assert stream.text() and engine.state()["pid"] != before
        product.wait_until_old_has_ended()
        wait_for(lambda: pager.requests and pager.requests[-1].json["status"] == "resolved")
        assert [each.json["status"] for each in pager.requests] == ["firing", "resolved"]
        assert product.metric("restarts_total") == 1


def test_held_requests_a_pause_and_an_open_incident_carry_over():
    config = {"relay": {"hold_requests": True}}
    with running(*QUICK, config=config) as (engine, product):
        product.post("/api/pause", json={"reason": "looking"}).raise_for_status()
        engine.wedge()
        product.wait_state("wedged")
        held = Stream(product.url, HELLO)
        wait_for(lambda: product.status()["relay"]["held"] == 1)
        product.upgrade()
        assert product.wait_state("wedged")["recovery"]["pause_reason"] == "looking"
        assert held.is_alive() and engine.requests() == []
        product.post("/api/resume").raise_for_status()
        assert held.text()
        assert len(product.incidents()) == 1


def test_a_drain_carries_over_under_serve_and_the_token_is_needed():
    token = {"SGLANG_WATCHDOG_ADMIN_TOKEN": "a-token-for-this-test"}
    with Simulator() as engine, Upgradable(engine.url, env=token) as product:
        product.wait_state("healthy")
        assert product.cli("drain", env=token).returncode == 0
        assert "the admin token is needed" in refusal(product)
        product.upgrade(env=token)
        assert product.status()["recovery"]["drained"]
        assert http.post(product.url + CHAT, json=HELLO).status_code == 503
        assert product.cli("drain", "--undo", env=token).returncode == 0
        assert http.post(product.url + CHAT, json=HELLO).status_code == 200


@pytest.mark.parametrize(
    ("remedy", "key", "value"),
    [("cap_concurrency", "cap", 1), ("bypass_cache", "bypasses_cache", True)],
)
def test_a_remedy_carries_over(remedy, key, value):
    recovery = {"spike_remedies": [remedy], "concurrency_cap": 1}
    with running(config={"recovery": recovery}) as (engine, product):
        engine.set(bad_share=1)
        while not product.status()["quality"]["spiking"]:
            http.post(product.url + CHAT, json=WITH_TOOLS)
        engine.set(bad_share=0)
        wait_for(lambda: product.status()["relay"][key] == value)
        stream = slow_stream(engine, product)
        product.upgrade()
        status = product.status()
        assert status["relay"][key] == value and status["recovery"]["remedies"][0]["in_force"]
        later = Stream(product.url, HELLO)
        wait_for(lambda: product.status()["relay"]["held"] or not later.is_alive())
        assert finished(engine, stream) and later.text()
        last = engine.requests()[-1]
        if remedy == "cap_concurrency":
            assert last["received_at"] >= engine.requests()[-2]["ended_at"]
        else:
            assert last["body"]["cache_salt"]


def test_the_old_one_goes_on_whatever_is_wrong_with_the_new_one(installed):
    package, variables = installed
    with running(*QUICK, config={"mode": "observe"}, env=variables) as (engine, product):
        before, serving = engine.state()["pid"], product.pid
        with arriving(product.url, HELLO, 0.05) as outcomes:
            product.config_file.write_text("mood: repair")
            assert "mood: unknown key; did you mean mode?" in refusal(product)
            product.config_file.write_text("name: other")
            assert "engines can change only with a new start" in refusal(product)
            product.config_file.write_text("mode: observe")

            with (package / "store/database.py").open("a") as source:
                source.write("MIGRATIONS = (*MIGRATIONS, ('CREATE TABLE added (x)', 'NO SQL'))\n")
            assert 'cannot write to the store: near "NO"' in refusal(product)
            with closing(sqlite3.connect(product.state_dir / FILE_NAME)) as store:
                assert not store.execute("PRAGMA table_info(added)").fetchall()

            with (package / "service/handover/messages.py").open("a") as source:
                source.write("VERSION = 0\nclass Offer(Message, frozen=True): renamed: int\n")
            assert "too old for the running watchdog" in refusal(product)

            (package / "recovery/child/subreaper.py").write_text("import a_missing_library")
            assert "No module named 'a_missing_library'" in refusal(product)
        assert set(outcomes) == {200} and engine.state()["pid"] == before
        assert product.pid == serving

        engine.wedge()
        product.wait_metric("restarts_total", 1, 60, outcome="recovered")
        assert len(json.loads(product.cli("incidents", "--json").stdout)) == 1


def test_the_old_one_goes_on_if_its_interpreter_is_gone(tmp_path):
    for name in "lib", "pyvenv.cfg":
        (tmp_path / name).symlink_to(os.path.join(sys.prefix, name))
    (tmp_path / "bin").mkdir()
    (interpreter := tmp_path / "bin/python").symlink_to(sys.executable)
    with Simulator() as engine:
        product = Upgradable(engine.url)
        product.command[0] = interpreter
        with product:
            product.wait_state("healthy")
            interpreter.unlink()
            assert "cannot start: No such file or directory" in refusal(product)
            assert Stream(product.url, HELLO).text()


def test_the_store_is_migrated_and_new_settings_apply(installed):
    package, variables = installed
    with running(config={"mode": "observe"}, env=variables) as (_, product):
        with (package / "store/database.py").open("a") as source:
            source.write("MIGRATIONS = (*MIGRATIONS, ('CREATE TABLE added (x)',))\n")
        product.config_file.write_text("mode: repair")
        product.upgrade()
        with closing(sqlite3.connect(product.state_dir / FILE_NAME)) as store:
            assert store.execute("PRAGMA table_info(added)").fetchall()
        status = product.get("/api/status")
        assert status["mode"] == "repair" and status["store"]["healthy"]


def test_it_is_refused_during_a_restart():
    with running() as (engine, product):
        stream = slow_stream(engine, product)
        product.post("/api/restart").raise_for_status()
        assert "a restart or a remedy of sglang is under way" in refusal(product)
        assert finished(engine, stream) == STORY


def test_a_second_upgrade_is_refused_until_the_old_process_has_ended():
    with running() as (engine, product):
        stream = slow_stream(engine, product)
        product.upgrade()
        assert f"(pid {product.replaced[0].pid}) is still finishing" in refusal(product)
        assert finished(engine, stream) == STORY
        wait_for(lambda: product.get("/api/status")["old_pids"] == [])
        product.upgrade()
        assert http.post(product.url + CHAT, json=HELLO).status_code == 200


def test_a_stop_waits_for_the_old_process_and_ends_the_engine():
    with running() as (engine, product):
        server = psutil.Process(engine.state()["pid"])
        stream = slow_stream(engine, product)
        product.upgrade()
        assert stream.is_alive()
        everything = [server, *product.replaced, *product.successors]
        product.successors[-1].terminate()
        assert finished(engine, stream) == STORY
        assert product.process.wait(30) == 0
        wait_for(lambda: all(map(is_gone, everything)), 20, "all processes to end")


def test_the_old_process_stays_no_longer_than_its_limit():
    with running(config={"relay": {"upgrade_grace": "1s"}}) as (engine, product):
        stream = slow_stream(engine, product)
        product.upgrade()
        product.wait_until_old_has_ended()
        stream.join(5)
        assert any("shutting down" in event for event in stream.events[-2:])
        assert http.post(product.url + CHAT, json=HELLO).status_code == 200


def test_a_signal_to_the_old_process_leaves_the_new_one_and_the_engine_alone():
    with running(config={"relay": {"shutdown_grace": "1s"}}) as (engine, product):
        before, _ = engine.state()["pid"], slow_stream(engine, product)
        product.upgrade()
        for number in signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM:
            product.replaced[0].send_signal(number)
        product.wait_until_old_has_ended()
        assert engine.state()["pid"] == before and product.status()["ready"]


def test_of_two_upgrades_at_once_one_is_refused():
    with running() as (_, product), ThreadPoolExecutor(1) as pool:
        first = pool.submit(product.upgrade)
        wait_for(lambda: "starting the installed version" in product.log())
        assert product.post("/api/upgrade").json() == {"detail": "another upgrade is under way"}
        first.result()


def test_it_works_as_the_first_process_of_a_pid_namespace():
    unshare = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("no PID namespace can be made")
    with Simulator() as engine:
        product = Product(engine.url)
        product.command[:0] = unshare
        with product:
            try:
                product.wait_state("healthy")
                new = json.loads(product.cli("upgrade", "--json").stdout)["new"]["pid"]
                wait_for(lambda: product.pid == new and not product.get("/api/status")["old_pids"])
                assert http.post(product.url + CHAT, json=HELLO).status_code == 200
            finally:
                product.process.kill()


def test_a_release_without_the_route_is_named_as_such():
    with Receiver(Reply(body=b'{"engines": []}'), default=404) as earlier_release:
        done = cli("upgrade", "--admin", earlier_release.url)
    assert done.returncode == 2 and "a release that cannot hand over" in done.stderr


def test_the_answer_of_an_earlier_build_of_the_same_version_is_understood():
    answer = {"old": {"pid": 1, "version": "0.2.0"}, "new": {"pid": 2, "version": "0.2.0"}}
    answer |= {"open_requests": 0, "grace": 3600.0}
    replies = Reply(body=b'{"engines": []}'), Reply(body=json.dumps(answer).encode())
    with Receiver(*replies) as earlier_build:
        done = cli("upgrade", "--admin", earlier_build.url)
    assert done.returncode == 0 and "another build of that version" in done.stdout


def test_an_engine_whose_server_is_frozen_is_still_restarted_afterwards():
    with running(*QUICK) as (engine, product):
        frozen = engine.state()["pid"]
        assert product.cli("pause").returncode == 0
        os.kill(frozen, signal.SIGSTOP)
        product.wait_state("wedged")
        product.upgrade()
        wait_for(lambda: product.cli("resume").returncode == 0)
        product.wait_metric("restarts_total", 1, 60, outcome="recovered")
        assert engine.state()["pid"] != frozen


def test_it_says_whether_the_code_or_only_the_settings_are_new(installed):
    package, variables = installed
    config = {"mode": "observe"}
    with Simulator() as engine, Upgradable(engine.url, config=config, env=variables) as product:
        product.wait_state("healthy")
        said = product.upgrade_in_words()
        assert "Nothing was upgraded" in said and "the same settings" in said
        assert "taken over" not in said
        product.config_file.write_text("mode: repair")
        done = product.upgrade()
        assert (done["upgraded"], done["changed_settings"]) == (False, ["mode"])
        with (package / "api.py").open("a") as source:
            source.write("# Another build.\n")
        assert "It is another build of that version" in product.upgrade_in_words()


def test_an_old_stream_is_not_finished_by_a_fallback_that_nobody_checks_any_longer():
    relay = {"continue_streams": True, "move_after": "1s"}
    with Simulator() as engine, Simulator() as first, Simulator() as second:
        config = {"fallback": first.url, "relay": relay}
        with Upgradable(engine.url, "--wedged-after", "2s", config=config) as product:

            def wait_usable():
                wait_for(lambda: product.status()["relay"]["fallback"]["problem"] is None)

            wait_usable()
            stream = slow_stream(engine, product)
            product.config_file.write_text(json.dumps(config | {"fallback": second.url}))
            product.upgrade()
            wait_usable()
            engine.wedge()
            product.wait_state("wedged")
            assert Stream(product.url, HELLO).text() and second.requests()
            engine.heal()
            product.wait_state("healthy")
            assert first.requests() == [] and finished(engine, stream) == STORY


def test_an_old_stream_is_not_finished_by_another_model_at_the_same_address():
    config = {"relay": {"continue_streams": True, "hold_requests": True}}
    with Simulator() as engine, Upgradable(engine.url, config=config) as product:
        product.wait_state("healthy")
        stream = slow_stream(engine, product)
        product.upgrade()
        product.wait_state("healthy")
        engine.stop()
        product.wait_state("down")
        with Simulator("--served-model-name", "other", port=engine.port) as other:
            stream.join(60)
            assert "other_model" in stream.events[-1] and other.requests() == []
