"""The serving process crashes or is killed, and the engine and the ports stay."""

import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from support.clients import CHAT, HELLO, http
from support.shared import ROOT
from support.simulator import Simulator
from support.upgrading import Stream, Upgradable, is_gone, running
from support.waiting import wait_for

pytestmark = pytest.mark.slow

QUICK = ("--wedged-after", "2s", "--restart-after", "2s")


def kill(product):
    """It gives the status of the next request, which is sent once and at once."""
    serving = psutil.Process(int((product.state_dir / "watchdog.pid").read_text()))
    assert serving.pid == product.pid
    serving.kill()
    wait_for(lambda: is_gone(serving))
    return http.post(product.url + CHAT, json=HELLO, headers={"Connection": "close"}).status_code


def test_the_engine_outlives_each_kill_and_is_still_restarted_and_stopped():
    with running(*QUICK) as (engine, product):
        before = engine.state()["pid"]
        assert [kill(product) for _ in range(3)] == [200] * 3
        assert engine.state()["pid"] == before and product.incidents() == []
        assert product.metric("crashes_total") == 3
        assert product.log().count("was killed by SIGKILL, and was replaced") == 3
        engine.wedge()
        product.wait_metric("restarts_total", 1, 60, outcome="recovered")
        assert product.log().count("fired up and ready") == 2
        server = psutil.Process(engine.state()["pid"])
        assert kill(product) == 200 and engine.state()["pid"] == server.pid != before
    assert product.process.returncode == 0 and is_gone(server)


def test_a_drain_and_reloaded_settings_carry_over_and_unloaded_ones_do_not():
    with running(config={"mode": "observe"}) as (_, product):
        product.config_file.write_text("mode: repair")
        assert kill(product) == 200 and product.get("/api/status")["mode"] == "observe"
        product.process.send_signal(signal.SIGHUP)
        wait_for(lambda: product.get("/api/status")["mode"] == "repair")
        assert product.cli("drain").returncode == 0
        assert kill(product) == 503 and product.get("/api/status")["mode"] == "repair"
        product.config_file.write_text("mode: [")
        assert kill(product) == 503


def test_after_upgrades_the_new_code_comes_back_even_if_a_broken_one_is_installed(tmp_path):
    package = shutil.copytree(ROOT / "watchdog", tmp_path / "sglang_watchdog")
    with running(env={"PYTHONPATH": str(tmp_path)}) as (engine, product):
        before = engine.state()["pid"]
        for build in "first", "second":
            with (package / "service/app.py").open("a") as source:
                source.write(f"RELEASE = '{build}'\n")
            product.upgrade()
            product.wait_until_old_has_ended()
        (package / "service/app.py").write_text("import a_missing_library")
        assert kill(product) == 200 and product.get("/api/status")["version"] == "second"
        assert engine.state()["pid"] == before
        below = psutil.Process(product.process.pid).children(recursive=True)
        assert sum("run" in each.cmdline() for each in below) == 2
    assert product.process.returncode == 0 and all(map(is_gone, below))


def test_a_kill_while_the_new_engine_loads_leaves_it_to_load(tmp_path):
    engine, gate = Simulator(), tmp_path / "may-start"
    gate.touch()
    command = ["sh", "-c", f'until [ -e {gate} ]; do sleep 0.1; done; exec "$@"', "-"]
    with Upgradable(engine.url, *QUICK, command=[*command, *engine.command]) as product:
        product.wait_state("healthy")
        gate.unlink()
        engine.wedge()
        wait_for(lambda: "started it again as pid" in product.log(), 60)
        serving = psutil.Process(product.pid)
        serving.kill()
        wait_for(lambda: is_gone(serving))
        held = Stream(product.url, HELLO)
        wait_for(lambda: "and was replaced" in product.log())
        wait_for(lambda: product.status()["relay"]["held"] == 1)
        gate.touch()
        assert held.text() and f"again as pid {engine.state()['pid']}" in product.log()
        wait_for(lambda: [bool(each["resolved_at"]) for each in product.incidents()] == [True])


def test_a_signal_to_the_whole_group_counts_once():
    engine = Simulator()
    product = Upgradable(engine.url, command=engine.command)
    product.command[:0] = ["setsid"]
    with product:
        product.wait_state("healthy")
        engine.script({"content": "One two three four five.", "delay": 0.3})
        stream = Stream(product.url, HELLO).begun()
        os.killpg(product.process.pid, signal.SIGINT)
        assert stream.text() == "One two three four five." and product.process.wait(30) == 0


def test_a_process_that_fails_before_it_has_served_is_not_replaced():
    product = Upgradable("http://127.0.0.1:9", command=["no-such-engine"])
    done = subprocess.run(product.command, capture_output=True, text=True, timeout=60)
    product.__exit__(None)
    assert done.returncode == 2 and done.stderr.count("cannot start no-such-engine") == 1


@pytest.mark.parametrize("replace", [kill, Upgradable.upgrade])
def test_the_fallback_goes_on_serving_for_an_engine_that_is_down(replace):
    with (
        Simulator() as engine,
        Simulator() as other,
        Upgradable(engine.url, "--fallback", other.url) as product,
    ):
        wait_for(lambda: product.status()["relay"]["fallback"]["problem"] is None)
        engine.stop()
        product.wait_state("down")
        replace(product)
        checks = len(other.calls("/health"))
        wait_for(lambda: len(other.calls("/health")) > checks, what="a check of the fallback")
        assert http.post(product.url + CHAT, json=HELLO, timeout=20).status_code == 200
        assert other.requests()


def test_an_engine_that_something_else_starts_after_a_kill_is_left_to_load(tmp_path):
    restarted = tmp_path / "restarted"
    hook, config = ("--restart-command", f"touch {restarted}"), {"recovery": {"down_grace": "1h"}}
    with (
        Simulator("--load-delay", "8") as engine,
        Upgradable(engine.url, *hook, config=config) as product,
    ):
        product.wait_state("healthy")
        wait_for(lambda: product.status()["evidence"]["processes"])
        engine.stop()
        product.wait_state("down")
        serving = psutil.Process(product.pid)
        time.sleep(1)  # For the next checkpoint.
        serving.kill()
        wait_for(lambda: "and was replaced" in product.log())
        product.wait_state("down")
        assert product.status()["notes"] == []
        engine.start(wait=False)
        product.wait_state("starting")
        assert engine.state() is None
        product.wait_state("healthy")
    assert not restarted.exists()
