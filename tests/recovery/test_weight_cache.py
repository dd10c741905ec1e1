"""A restart leaves SGLang's weight cache daemon alive. Real processes stand in for both."""

import contextlib
import os
import shlex
import signal
from types import SimpleNamespace

import psutil
import pytest

from sglang_watchdog.engine.processes import (
    HOOK_VARIABLE,
    EngineProcess,
    ProcessTree,
    may_be_starting,
    process_tree,
)
from sglang_watchdog.recovery.child import process as child_process
from sglang_watchdog.recovery.child.process import Child
from sglang_watchdog.recovery.policy import Decision, DecisionReason
from sglang_watchdog.recovery.replacement import Replacement
from sglang_watchdog.recovery.settings import RestartSettings
from support.product import Product
from support.recovery_rig import WEDGED
from support.simulator import Simulator
from support.waiting import eventually, wait_for
from support.weight_cache import WeightCache, is_alive

pytestmark = pytest.mark.slow

RANK = "bash -c 'exec -a sglang::scheduler_TP0 sleep 60'"
ENGINE = f"setsid {RANK} & sleep 61 & exec sleep 62"
"""A server with one rank that has left its session, and one helper that has not."""


@pytest.fixture
def cache(tmp_path):
    return WeightCache(tmp_path)


@contextlib.asynccontextmanager
async def started(command):
    child = Child(command, lambda _: None)
    try:
        await child.start()
        yield child
    finally:
        assert await child.kill(10)


async def engine_of(child):
    """The server, the rank and the helper of `ENGINE`, once they all run."""

    def found():
        server = psutil.Process(child.pid)
        with contextlib.suppress(psutil.Error):
            family = filter(is_alive, [server, *server.children()])
            ours = [each for each in family if each.cmdline()[1:] in (["60"], ["61"], ["62"])]
            return ours if len(ours) == 3 else None

    return await eventually(found, 10, "the engine")


@pytest.mark.parametrize("start", ["{} &", "({} &)", "setsid {} &"])
@pytest.mark.parametrize("end", ["killed", "frozen and killed", "crashed"])
async def test_only_the_daemon_outlives_the_engine_until_the_watchdog_stops(cache, start, end):
    async with started(cache.script(ENGINE, start)) as child:
        engine, worker = await engine_of(child), cache.worker()
        for process in engine if end == "frozen and killed" else ():
            process.suspend()
        if end == "crashed":
            engine[0].kill()
            await eventually(lambda: not any(map(is_alive, engine)), 5)
        assert await child.kill_engine(5)
        assert child.status == -signal.SIGKILL and not any(map(is_alive, engine))
        await child.start()
        engine = await engine_of(child)
        assert is_alive(worker) and cache.worker() == worker
    assert not any(map(is_alive, [worker, *engine])) and not cache.ready_file.exists()


async def test_a_daemon_that_ends_later_is_not_taken_for_the_new_engine(cache):
    async with started(cache.script(ENGINE)) as child:
        await engine_of(child)
        first_subreaper = psutil.Process(child.pid).parent()
        await child.kill_engine(5)
        pid = await child.start()
        await engine_of(child)
        cache.worker().terminate()
        # It is reaped only after all that its end causes has been done.
        await eventually(lambda: not first_subreaper.is_running(), 5)
        assert child.pid == pid


async def test_a_daemon_that_does_not_answer_sigterm_is_killed(cache):
    async with started(cache.script(ENGINE)) as child:
        await engine_of(child)
        (worker := cache.worker()).suspend()
    assert not is_alive(worker)


async def test_no_daemon_is_kept_past_the_limit(cache, monkeypatch):
    monkeypatch.setattr(child_process, "MAX_SUBREAPERS", 1)
    async with started(cache.script(ENGINE)) as child:
        await engine_of(child)
        worker = cache.worker()
        assert await child.kill_engine(10) and not is_alive(worker)


async def test_a_shell_that_only_names_the_daemon_is_killed(cache):
    async with started(cache.script(f"(sleep 63; true) & {ENGINE}")) as child:
        await engine_of(child)
        shells = [each for each in psutil.Process(child.pid).children() if each.name() == "sh"]
        assert shells and await child.kill_engine(5) and not any(map(is_alive, shells))


async def test_the_daemon_is_no_rank_so_kill_first_spares_it(cache):
    async with started(cache.script(ENGINE)) as child:
        engine, worker = await engine_of(child), cache.worker()
        processes = process_tree(child.pid).confirmed_processes
        assert [process.name for process in processes] == ["server", "scheduler_TP0"]
        monitor = SimpleNamespace(processes=processes, assessment=WEDGED, has_served=True)
        handles = SimpleNamespace(monitor=monitor, restart=RestartSettings(), upstream="")
        await Replacement(handles, Decision(DecisionReason.WEDGED, "")).kill_old()
        assert not is_alive(engine[0]) and is_alive(worker)


async def test_a_daemon_that_a_hook_left_behind_is_no_engine_that_starts(cache):
    name = f"hooked-{os.getpid()}"
    old = ProcessTree((EngineProcess("server", 1, 0),), True, ("no", "such", "command"))
    async with started(["env", f"{HOOK_VARIABLE}={name}", *cache.script(ENGINE)]) as child:
        await engine_of(child)
        assert may_be_starting(old, "http://127.0.0.1:1", name)
        await child.kill_engine(5)
        assert is_alive(cache.worker()) and not may_be_starting(old, "http://127.0.0.1:1", name)


def test_under_run_the_daemon_goes_only_after_a_failed_launch_or_with_the_watchdog(cache, tmp_path):
    engine, fail_once = Simulator("--load-delay", "1"), tmp_path / "fail"
    script = cache.script(f"rm {fail_once} && exit 1\nexec {shlex.join(engine.command)}", "({} &)")
    config = {"recovery": {"min_interval": 0}}
    with Product(engine.url, command=script, config=config) as product:
        product.wait_state("healthy")
        assert 1 < wait_for(lambda: product.status()["recovery"]["load_time"]) < 30
        worker = cache.worker()
        psutil.Process(engine.state()["pid"]).kill()
        product.wait_metric("outages_total", 1)
        assert is_alive(worker) and "already running" in product.log()
        assert product.wait_metric("outage_seconds_total", 1, phase="loading") < 30

        fail_once.touch()
        psutil.Process(engine.state()["pid"]).kill()
        product.wait_metric("restarts_total", 2, outcome="recovered")
        assert not is_alive(worker)
        worker = cache.worker()

        product.process.kill()
        wait_for(lambda: not is_alive(worker), 10, "the daemon to end")
        assert not cache.ready_file.exists()
